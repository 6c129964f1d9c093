"""The Kernel tab: one jagged operator beside its peers, on lengths of your choosing."""

from functools import partial

import ipywidgets as widgets
import torch

from workbench.measure.environment import exclusive
from workbench.models.devices import choose_device, choose_dtype, device_names
from workbench.report import figures, sections
from workbench.report.api import OperatorReport
from workbench.runs.operators.case import DISTRIBUTIONS, LARGEST, OperatorCase
from workbench.runs.operators.compare import compare_operator
from workbench.runs.operators.implementations import OPERATORS, WITH_HEADS
from workbench.ui.chart import Chart
from workbench.ui.fields import Threads
from workbench.ui.parts import Text, explained, row, show, styled
from workbench.ui.results import Sections
from workbench.ui.tab import Shared, Tab
from workbench.variants import FLOATS

BUDGET_S = 12.0
_ABOUT = (
    "A jagged batch is a list of segments of different lengths, with no padding. This times one of our kernels on such "
    "a batch, beside the other ways that PyTorch has to compute the same."
)


class KernelTab(Tab):
    def __init__(self, shared: Shared) -> None:
        number = partial(widgets.BoundedIntText, min=1, max=LARGEST)
        self._fields = fields = {
            "operator": widgets.Dropdown(options=list(OPERATORS), description="Operator"),
            "width": number(128, description="Width"),
            "heads": number(4, description="Heads"),
            "dtype": widgets.Dropdown(options=FLOATS, description="Number format"),
            "device": widgets.Dropdown(options=device_names(), description="Run on"),
            "distribution": widgets.Dropdown(options=list(DISTRIBUTIONS), description="Length distribution"),
            "segments": number(4096 if torch.cuda.is_available() else 256, description="Segments"),
            "mean_length": number(128, description="Mean length"),
        }
        self.threads = explained(Threads(), "thread")
        boxes = [styled(field, "wb-field") for field in (*fields.values(), self.threads)]
        styled(fields["operator"], "wb-wide")
        self._padding, self._lengths = Text("wb-muted"), Chart("wb-lengths")
        about = Text("wb-muted", text=_ABOUT, explains=True)
        form = styled(widgets.VBox([about, row(*boxes[:5]), row(*boxes[5:]), self._padding, self._lengths]), "wb-stack")

        self._results = styled(Sections(), "wb-results")
        super().__init__(shared, form, self._results)
        styled(self, "wb-kernel")

        for name in ("distribution", "segments", "mean_length"):
            fields[name].observe(lambda _: self.enqueue(self._draw_lengths), "value")
        self.follow(*boxes)
        fields["operator"].observe(self._offer_heads, "value")
        self._offer_heads()
        self.enqueue(self._draw_lengths)

    def work(self) -> None:
        with exclusive((case := self._case()).device, self.threads.count()):
            self.replacing(partial(compare_operator, case, self._watch, self.stopping, BUDGET_S), self.state())

    def has_findings(self, stopped: OperatorReport) -> bool:
        return any(map(stopped.lead, stopped.results))

    def _case(self) -> OperatorCase:
        chosen = {name: field.value for name, field in self._fields.items()}
        device = choose_device(chosen.pop("device"))
        return OperatorCase(dtype=choose_dtype(chosen.pop("dtype"), device), device=device, **chosen)

    def _offer_heads(self, _: object = None) -> None:
        show(self._fields["heads"], self._fields["operator"].value in WITH_HEADS)

    def _watch(self, message: str, fraction: float, report: OperatorReport | None) -> None:
        self.tell(message, fraction)
        if report and report.results[0].timing.rounds_ms:
            self.redraw(partial(self.draw, report))

    def _draw_lengths(self) -> None:
        case = self._case()
        self._padding.say(_padding_text(case))
        self._lengths.draw(figures.lengths_figure(case.lengths))

    def draw(self, result: OperatorReport | None) -> None:
        self._results.draw(sections.main(result) if result and result.floors else [])


def _padding_text(case: OperatorCase) -> str:
    if not case.padding:
        return f"{case.rows:,} rows, in segments of one length: there is no padding to save."
    return (
        f"{case.rows:,} real rows, in green. Padded to the longest segment, of {case.length:,}, they would be "
        f"{case.segments * case.length:,}: {case.padding:.0%} padding, in grey."
    )
