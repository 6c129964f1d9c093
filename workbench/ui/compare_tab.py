"""The Compare tab: one model, its optimizations, and parity and timing as they are measured."""

from collections.abc import Callable
from functools import partial
from html import escape

import ipywidgets as widgets

from workbench.report import figures, views
from workbench.report.api import Report
from workbench.report.data import Result
from workbench.runs.compare import Progress, compare
from workbench.ui.chart import Chart
from workbench.ui.parts import Text, offer, row, show, styled
from workbench.ui.tab import ModelTab, Shared
from workbench.ui.worker import Worker

CONTEXT_TOKENS = 10


class Differences(widgets.VBox):
    """Only `painter` draws."""

    def __init__(self, painter: Worker) -> None:
        self._results: dict[str, Result] = {}
        self._drawn: tuple[object, int] = None, 0
        self._title, self._key = Text("wb-heading"), Text("wb-muted")
        self._variant = styled(widgets.ToggleButtons(), "wb-variants")
        self._input = styled(widgets.Dropdown(description="Input, worst first"), "wb-field", "wb-wide")
        self._layer = styled(widgets.Dropdown(description="After"), "wb-field")
        self._token = styled(widgets.Dropdown(description="Token"), "wb-field")
        self._picks = row(self._input, self._layer, self._token)
        self._heat = Chart("wb-heat", lambda **cell: painter.submit(partial(self._pick, **cell)))
        self._cell, self._lists = styled(widgets.HTML(), "wb-cell"), widgets.HTML()
        super().__init__([row(self._title, self._variant), self._key, self._picks, self._heat, self._cell, self._lists])
        for field in (self._variant, self._input):
            field.observe(lambda _: painter.submit(self._draw_chosen), "value")
        for field in (self._layer, self._token):
            field.observe(lambda _: painter.submit(self._name_cell), "value")

    def draw(self, report: Report | None) -> None:
        found = [r for r in report or () if r.parity.heat_map or r.parity.texts or r.parity.worst]
        self._results = {result.name: result for result in found}
        offer(self._variant, [(name, name) for name in self._results])
        show(self._variant, found[1:])
        show(self, found)
        self._draw_chosen()

    def _draw_chosen(self) -> None:
        if not (result := self._results.get(self._variant.value)):
            return
        parity, labels = result.parity, {worst.row: worst.label for worst in result.parity.worst}
        names = [f"{heat.row + 1}: {labels.get(heat.row, '')[:90]}" for heat in parity.heat_maps]
        offer(self._input, [(name, number) for number, name in enumerate(names)])
        which = self._input.value or 0
        if parity is self._drawn[0] and which == self._drawn[1]:
            return
        self._drawn = parity, which
        self._title.say("Differences from the original")
        self._lists.value = str(views.html().texts(result) if parity.texts else views.html().inputs(result))
        show(self._picks, names)
        show(self._cell, names)
        self._key.say(
            f"Relative error of {result.name} at each token, after each layer. Blue is within the tolerance of "
            f"{parity.tolerance:.1e}; orange and red are over it. Click a cell to read it."
            if names
            else ""
        )
        self._heat.draw(figures.heat_figure(parity, which) if names else None)
        if names:
            heat = parity.heat_maps[which]
            offer(self._layer, [(figures.layer_name(i), i) for i in range(len(heat.errors))])
            offer(self._token, [(f"{heat.first + i + 1}: {token}", i) for i, token in enumerate(heat.tokens)])
            cells = [
                (error is None, error or 0, i, j) for i, row in enumerate(heat.errors) for j, error in enumerate(row)
            ]
            if cells:
                self._layer.value, self._token.value = max(cells)[2:]
            self._name_cell()

    def _pick(self, column: int, row: int) -> None:
        if row in range(len(self._layer.options)) and column in range(len(self._token.options)):
            self._layer.value, self._token.value = row, column

    def _name_cell(self) -> None:
        result, layer, place = self._results.get(self._variant.value), self._layer.value, self._token.value
        if not (result and result.parity.heat_maps) or result.parity is not self._drawn[0] or None in (layer, place):
            return
        heat = result.parity.heat_maps[self._drawn[1]]
        error, tokens = heat.errors[layer][place], [escape(token) for token in heat.tokens]
        over = error is None or error > (result.parity.tolerance or 0)
        before, after = tokens[max(0, place - CONTEXT_TOKENS) : place], tokens[place + 1 : place + 1 + CONTEXT_TOKENS]
        amount = "not finite" if error is None else f"{error:.1e}"
        self._cell.value = (
            f"Token {heat.first + place + 1} after {figures.layer_name(layer)}: <b>{amount}</b>, "
            f"{'✕ over' if over else '✓ within'} the tolerance. "
            f'<span class="wb-muted">{" ".join(before)}</span> <mark>{tokens[place]}</mark> '
            f'<span class="wb-muted">{" ".join(after)}</span>'
        )


class Results(widgets.VBox):
    """Only `painter` draws."""

    def __init__(self, painter: Worker) -> None:
        self._verdict, self._differences = Text("wb-verdict"), Differences(painter)
        self._table, self._profiles, self._files = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._timing = Chart("wb-timing")
        self._tradeoff = Chart("wb-tradeoff")
        self._timing_title, self._timing_key = Text("wb-heading"), Text("wb-muted")
        self._tradeoff_title, self._profiles_title = Text("wb-heading"), Text("wb-heading")
        super().__init__(
            [
                *(self._verdict, self._timing_title, self._timing_key, self._timing, self._table),
                *(self._differences, self._tradeoff_title, self._tradeoff, self._profiles_title, self._profiles),
                self._files,
            ]
        )
        styled(self, "wb-results")
        self.draw(None)

    def draw(self, report: Report | None) -> None:
        timed = report if report and report.results[0].latency_ms is not None else None
        self._verdict.say(report.verdict if report and len(report.results) > 1 else "")
        self._table.value = str(views.html().results(timed)) if timed else ""
        self._files.value = "".join(views.html().file(result) for result in report or () if result.file)
        on_cpu = timed and timed.device == "cpu"
        diamonds = "" if on_cpu else ", and diamonds the time between CUDA events"
        self._timing_title.say(f"{'CPU' if on_cpu else 'GPU'} time" if timed else "")
        self._timing_key.say(
            f"Bars are medians, whiskers 95% intervals, dots single rounds{diamonds}." if timed else ""
        )
        self._timing.draw(figures.timing_figure(timed) if timed else None)
        self._differences.draw(report)

        has_choice = timed and len(figures.tradeoffs(timed)) > 1
        self._tradeoff_title.say("Speed against error" if has_choice else "")
        self._tradeoff.draw(figures.tradeoff_figure(timed) if timed and has_choice else None)
        profiled = timed and timed.results[0].operators
        self._profiles_title.say("Where the time goes" if profiled else "")
        self._profiles.value = str(views.html().profiles(timed)) if profiled else ""


class CompareTab(ModelTab):
    def __init__(self, shared: Shared, on_report: Callable[[Report], None]) -> None:
        self.report: Report | None = None
        self._results, self._on_report, no_form = Results(shared.painter), on_report, widgets.Box()
        show(no_form, False)
        super().__init__(shared, no_form, self._results)

    def work(self) -> None:
        run = partial(compare, watch=self._watch, stop=self.stopping)
        self.report = report = self.run_with(run, partial(self._results.draw, None))
        self.paint(partial(self._results.draw, report))
        self.paint(partial(self._on_report, report))

    def _watch(self, progress: Progress) -> None:
        self.tell(progress.message, progress.fraction)
        if report := progress.report:
            self.report = report
            draw = partial(self.paint, partial(self._results.draw, report))
            self.redraw(draw, at_once=not report.results[0].rounds_ms)
