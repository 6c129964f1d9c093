"""What is shown of a run, and in what order. The panel, the saved page and a notebook's cell all take it from here."""

from typing import NamedTuple

import plotly.graph_objects as go

from workbench.capacity_records import CapacityRun
from workbench.records import Comparison, Result, Sweep
from workbench.report import deployment_figures, figures, identity, quality_figures, tables, views
from workbench.report.components import ComponentRun
from workbench.report.operators import OperatorRun
from workbench.report.sweep_figure import Values, curves_figure, map_figure
from workbench.report.verdict import finalists
from workbench.units import counted

_MAP_KEY = "Each cell is a point, and names the fastest variant that is shown to keep the answers. ✕ marks a wrong one."


class Section(NamedTuple):
    """A heading, a line on how to read it, a figure and HTML. Any may be empty."""

    name: str
    title: str = ""
    key: str = ""
    figure: go.Figure | None = None
    html: str = ""


def verdict(run: identity.Run) -> list[Section]:
    is_early = isinstance(run, Comparison) and not (run.variants or run.complete or run.stopped)
    return [] if is_early else [Section("summary", html=views.html().summary(run))]


def overview(report: Comparison) -> list[Section]:
    """The charts and the table. A search leads with speed against quality."""
    if report.results[0].timing.latency_ms is None:
        return []
    on_cpu = report.device == "cpu"
    key = "A bar is the median time, the line across its end is the 95% interval, and each dot is one round."
    key += " A diamond is the time on the GPU alone." * (not on_cpu)
    timing = Section("timing", f"{'CPU' if on_cpu else 'GPU'} time", key, figures.timing_figure(report))
    found = [timing, Section("figures", html=views.html().results(report))]
    if any(result.timing.budget for result in report):
        key = "A bar is the p95 of one batch, from raw inputs. It should end left of the dashed line."
        found.insert(0, Section("budget", "Time against the budget", key, figures.budget_figure(report)))
    if report.models:
        key = "Each mark is a variant, and the line through it is its 95% interval. Nothing is both faster and better "
        key += "than those on the dotted line. Hover over a mark for its folder's size."
        chart = deployment_figures.models_figure(report) if report.results[0].quality else None
        return [Section("models", "Time against quality", key, chart), found[-1]]
    if quality_figures.has_quality_figure(report):
        key = "Up and to the left is better. The lines through a mark are its 95% intervals, and the shaded side is "
        key += "over the quality limit."
        quality = Section("quality", "Speed against quality", key, quality_figures.quality_figure(report))
        return [quality, *found] if report.objective else [*found, quality]
    if len(quality_figures.tradeoffs(report)) > 1:
        found.append(Section("tradeoff", "Speed against error", figure=quality_figures.tradeoff_figure(report)))
    return found


def compared(report: Comparison) -> list[Result]:
    """The variants that have differences to show. Of several models, only each one's best variant is shown."""
    if report.models:
        return [r for r in finalists(report) if r.parity.changed or r.parity.searches or r.parity.entities]
    return [r for r in report.results[1:] if r.parity.heat_map or r.parity.texts or r.parity.worst]


def changes(report: Comparison, result: Result) -> list[Section]:
    """What a user of the variant would see, and for int8 where that comes from."""
    macros, parity, found = views.html("changes"), result.parity, []
    if result.recordings:
        key = "Each block is a segment. A marked one differs in its times or its words."
        html = macros.recordings(report.results[0], result)
        found.append(Section("recordings", "Segments on a time line", key, html=html))
    if parity.texts:
        found.append(Section("generated", "Texts", html=macros.texts(result)))
    if parity.searches:
        key = f"Each result that moved, with its rank for the original and for {result.title}. The most changed lead."
        found.append(Section("searches", "Queries whose results changed", key, html=macros.searches(result)))
    if parity.entities:
        key = "A marked entity is one that the other side lacks."
        if all(text.same for text in parity.entities):
            key = "None changed. These are the first found."
        found.append(Section("entities", "Entities", key, html=macros.entities(result)))
    elif parity.changed:
        found.append(Section("answers", "Changed answers", html=macros.answers(result)))
    if shares := quality_figures.int8_shares(parity):
        pairs = zip(shares, parity.kept_in_float, strict=False)
        spared = [layer.get(name, 0.0) for layer, names in pairs for name in names]
        key = "Each matmul's share of the error that rounding adds to the output, on the calibration inputs. "
        if spared:
            key += f"Keeping the outlined {counted(len(spared), 'matmul')} in float removes {sum(spared):.0%} of it."
        else:
            key += "None needed to stay in float."
        found.append(Section("int8", "What each layer costs in int8", key, quality_figures.int8_figure(parity)))
    return found


def heat(result: Result, which: int = 0) -> list[Section]:
    parity = result.parity
    if not parity.heat_maps:
        return []
    row = parity.heat_maps[which].row + 1
    key = f"Relative error of {result.title} at each token of input {row}, after each layer."
    if result.lossy:
        key += " A lossy variant is judged by its quality, and not by this."
    else:
        key += f" Blue is within the tolerance of {parity.tolerance:.1e}; orange and red are over it."
    return [Section("heat", "Error at each token", key, figures.heat_figure(parity, which, result.lossy))]


def worst(result: Result) -> list[Section]:
    return [Section("inputs", html=views.html("changes").worst(result))] if result.parity.worst else []


def profiles(report: Comparison) -> list[Section]:
    if not any(result.costs.operators for result in report):
        return []
    key = "Each variant's slowest steps, under PyTorch's or ONNX Runtime's names. addmm and Gemm are matmuls."
    if report.device != "cpu":
        unseen = any(result.costs.file and not result.costs.operators for result in report)
        key = "Kernels, by their time on the GPU." + " ONNX Runtime times only launches, so it is left out." * unseen
    return [Section("operators", "Where the time goes", key, html=views.html().profiles(report))]


def files(report: Comparison) -> list[Section]:
    html = "".join(views.html().file(result) for result in report if result.costs.file)
    return [Section("files", html=html)] if html else []


def sweep(curves: Sweep, through: Values | None = None, takes_clicks: bool = False) -> list[Section]:
    """The curves pass through the point `through`, by default that of the largest values."""
    if not curves.points:
        return []
    through, table = through or max(curves.planned), Section("points", html=views.html().sweep(curves))
    return [_map("map", "", curves, through, takes_clicks), _curves(curves, through), table]


def _map(name: str, whose: str, curves: Sweep, through: Values, takes_clicks: bool) -> Section:
    key = _MAP_KEY + " Click a cell to draw the curves through it." * takes_clicks
    return Section(name, f"Map of the winners{whose}", key, map_figure(curves, through))


def _curves(curves: Sweep, through: Values, other: Sweep | None = None) -> Section:
    key = "Each chart changes one thing about the outlined point." + " Run B's lines are dashed." * (other is not None)
    return Section("sweep", "How the time changes", key, curves_figure(curves, through, other))


def _capacity(run: CapacityRun) -> list[Section]:
    key = "A dot is the p95 of one trial, with the wait in the queue. A ring is one request at a time, and a ✕ is a "
    key += "trial that fell too far behind. A diamond is the rate that was found, with its 95% interval."
    chart = Section("load", "Latency against load", key, deployment_figures.load_figure(run))
    return [chart, Section("trials", html=views.html().capacity(run))] if run.layouts else []


def _component(run: ComponentRun) -> list[Section]:
    key = "A plain copy of as many bytes shows how fast this machine's memory is. No kernel can be much faster."
    table = Section("figures", html=views.html().figures(run))
    if isinstance(run, OperatorRun) and run.floors:
        return [Section("bandwidth", "Bandwidth", key, figures.bandwidth_figure(run)), table]
    return [table]


def main(run: identity.Run) -> list[Section]:
    """The verdict, the first chart and the table. Only a comparison and a sweep have more."""
    if isinstance(run, CapacityRun | ComponentRun):
        shown = _capacity(run) if isinstance(run, CapacityRun) else _component(run)
    else:
        shown = sweep(run) if isinstance(run, Sweep) else overview(run)
    charts, others = ([section for section in shown if bool(section.figure) == is_chart] for is_chart in (True, False))
    return [*verdict(run), *charts[:1], *(section for section in others if section.html)]


def overlay(first: identity.Run, second: identity.Run, through: Values | None = None) -> list[Section]:
    """One chart of both runs, if they are of a kind, and each one's verdict and table."""
    found = [Section("unlike", html=views.html().unlike(first, second))]
    if isinstance(first, Comparison) and isinstance(second, Comparison):
        if any(result.timing.latency_ms for run in (first, second) for result in tables.timed_rows(run)):
            key = "Each speed-up is against its own run's original. Run B's bars are striped."
            found.append(Section("overlay", key=key, figure=figures.overlay_figure(first, second)))
    elif isinstance(first, Sweep) and isinstance(second, Sweep):
        through = through or max(first.planned)
        found += [_map("map", " in run A", first, through, True), _map("other-map", " in run B", second, through, True)]
        if (first.planned[0][1] is None) == (second.planned[0][1] is None):  # both have lengths, or neither
            found.append(_curves(first, through, second))
    return [*found, Section("both", html=views.html().runs([first, second]))]
