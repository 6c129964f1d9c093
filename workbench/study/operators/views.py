"""A workload in words, and an operator's report as a table."""

from workbench.models.devices import dtype_name
from workbench.study.operators.report import OperatorReport
from workbench.study.operators.workload import Workload
from workbench.study.views import MARKS, templates
from workbench.units import duration


def padding(load: Workload) -> str:
    if not load.padding:
        return f"{load.rows:,} rows, in segments of one length: there is no padding to save."
    return (
        f"{load.rows:,} real rows, in green. Padded to the longest segment, of {load.length:,}, they would be "
        f"{load.segments * load.length:,}: {load.padding:.0%} padding, in grey."
    )


def table(report: OperatorReport) -> str:
    page = templates().get_template("operators/table.html.j2")
    return page.render(report=report, marks=MARKS, duration=duration, dtype=dtype_name(report.workload.dtype))
