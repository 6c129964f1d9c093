"""A run's results as widgets, which draw what report/sections.py lists. Only `painter` draws."""

from collections.abc import Callable, Sequence
from functools import partial
from html import escape

import ipywidgets as widgets

from workbench.records import Result
from workbench.report import figures, sections, sweep_figure, views
from workbench.report.api import Curves, Report
from workbench.report.sections import Section
from workbench.ui.chart import Chart
from workbench.ui.parts import Text, offer, row, show, styled
from workbench.ui.worker import Worker

CONTEXT_TOKENS = 10
_RANKS = "Worst", "Second worst", "Third worst"


class Sections(widgets.VBox):
    """A section keeps its widgets from one drawing to the next.

    `on_click` is told the section's name, and the `column` and `row` of a click on its heat map.
    """

    def __init__(self, on_click: Callable[..., object] | None = None) -> None:
        super().__init__()
        self._on_click, self._charts, self._texts = on_click, dict[str, Chart](), dict[str, widgets.HTML]()

    def draw(self, shown: Sequence[Section]) -> None:
        children: list[widgets.Widget] = []
        for section in shown:
            if section.title or section.key:
                children.append(self._text(f"{section.name} heading", views.html().heading(section)))
            if section.figure:
                if section.name not in self._charts:
                    self._charts[section.name] = Chart(
                        f"wb-{section.name}", self._on_click and partial(self._on_click, section.name)
                    )
                self._charts[section.name].draw(section.figure)
                children.append(self._charts[section.name])
            if section.html:
                children.append(self._text(section.name, section.html))
        self.children = children

    def _text(self, name: str, html: str) -> widgets.HTML:
        if name not in self._texts:
            self._texts[name] = widgets.HTML()
        self._texts[name].value = str(html)
        return self._texts[name]


class Differences(widgets.VBox):
    """Of one variant at a time: the one that most needs a look, until the user picks another."""

    def __init__(self, painter: Worker) -> None:
        self._report: Report | None = None
        self._drawn: tuple[Result | None, int] = None, 0
        self._proposed: str | None = None
        self._variant = styled(widgets.ToggleButtons(), "wb-variants")
        self._input = styled(widgets.Dropdown(description="Input, by the error of its output"), "wb-field", "wb-wide")
        self._layer = styled(widgets.Dropdown(description="After"), "wb-field")
        self._token = styled(widgets.Dropdown(description="Token"), "wb-field")
        self._picks = row(self._input, self._layer, self._token)
        self._changes, self._worst = Sections(), Sections()
        self._heat = Sections(lambda _, **cell: painter.submit(partial(self._pick, **cell)))
        self._cell = styled(widgets.HTML(), "wb-cell")
        title = styled(row(Text("wb-heading", text="Differences from the original"), self._variant), "wb-part")
        super().__init__([title, self._changes, self._heat, self._picks, self._cell, self._worst])
        for field in (self._variant, self._input):
            field.observe(lambda _: painter.submit(self._draw_chosen), "value")
        for field in (self._layer, self._token):
            field.observe(lambda _: painter.submit(self._name_cell), "value")

    def draw(self, report: Report | None) -> None:
        self._report, found = report, sections.compared(report) if report else []
        is_proposed = self._variant.value == self._proposed
        offer(self._variant, [(result.title, result.name) for result in found])
        if report and found and is_proposed:
            winner = report.winner
            telling = max(
                found, key=lambda r: (r.status != "match", r.lossy and r is winner, not r.kept_parity, r is winner)
            )
            self._variant.value = self._proposed = telling.name
        self._proposed = self._proposed if found else None
        show(self, found)
        self._draw_chosen()

    def _draw_chosen(self) -> None:
        report, name = self._report, self._variant.value
        if not (report and name in report):
            self._drawn = None, 0
            for part in (self._changes, self._heat, self._worst):
                part.draw([])
            return
        result, (before, drawn_input) = report[name], self._drawn
        parity, labels = result.parity, {worst.row: worst.label for worst in result.parity.worst}
        names = [
            f"{rank}: input {heat.row + 1}, {labels.get(heat.row, '')[:90]}"
            for rank, heat in zip(_RANKS, parity.heat_maps, strict=False)
        ]
        offer(self._input, [(name, number) for number, name in enumerate(names)])
        which = self._input.value or 0
        if before and parity is before.parity and which == drawn_input:
            return
        self._drawn = result, which
        self._changes.draw(sections.changes(report, result))
        self._heat.draw(sections.heat(result, which))
        self._worst.draw(sections.worst(result))
        show(self._picks, names)
        show(self._cell, names)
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
        (result, which), layer, place = self._drawn, self._layer.value, self._token.value
        if not (result and result.parity.heat_maps) or None in (layer, place):
            return
        heat = result.parity.heat_maps[which]
        error, tokens = heat.errors[layer][place], [escape(token) for token in heat.tokens]
        over = error is None or error > (result.parity.tolerance or 0)
        judged = "" if result.lossy else f", {'✕ over' if over else '✓ within'} the tolerance"
        before, after = tokens[max(0, place - CONTEXT_TOKENS) : place], tokens[place + 1 : place + 1 + CONTEXT_TOKENS]
        amount = "not finite" if error is None else f"{error:.1%}" if result.lossy else f"{error:.1e}"
        self._cell.value = (
            f"Token {heat.first + place + 1} after {figures.layer_name(layer)}: <b>{amount}</b>{judged}. "
            f'<span class="wb-muted">{" ".join(before)}</span> <mark>{tokens[place]}</mark> '
            f'<span class="wb-muted">{" ".join(after)}</span>'
        )


class Results(widgets.VBox):
    """Of a comparison. Any `actions` stand right under its verdict."""

    def __init__(self, painter: Worker, *actions: widgets.Widget) -> None:
        self._verdict, self._overview, self._rest = Sections(), Sections(), Sections()
        self._differences = Differences(painter)
        super().__init__([self._verdict, *actions, self._overview, self._differences, self._rest])
        styled(self, "wb-results")
        self.draw(None)

    def draw(self, report: Report | None) -> None:
        self._verdict.draw(sections.verdict(report) if report else [])
        self._overview.draw(sections.overview(report) if report else [])
        self._differences.draw(report)
        self._rest.draw(sections.profiles(report) + sections.files(report) if report else [])


class SweepResults(widgets.VBox):
    """Of one sweep, or of two overlaid."""

    def __init__(self, painter: Worker) -> None:
        self._sweeps: list[Curves] = []
        self._maps = Sections(lambda name, **cell: painter.submit(partial(self._pick, name, **cell)))
        self._rest = Sections()
        self._through = styled(widgets.Dropdown(description="Curves pass through"), "wb-field")
        self._picks = row(self._through)
        super().__init__([self._maps, self._picks, self._rest])
        self._through.observe(lambda _: painter.submit(self._draw_chosen), "value")
        self.draw(None)

    def draw(self, curves: Curves | None, other: Curves | None = None) -> None:
        self._sweeps = [each for each in (curves, other) if each is not None]
        shapes = dict.fromkeys(shape for each in self._sweeps for shape in sorted(each.planned, reverse=True))
        offer(self._through, [(views.shape_name(shape), shape) for shape in shapes])
        show(self._picks, any(self._sweeps))
        self._draw_chosen()

    def _draw_chosen(self) -> None:
        match self._sweeps:
            case [first, second]:
                shown = sections.overlay(first, second, self._through.value)
            case [curves]:
                shown = sections.verdict(curves) + sections.sweep(curves, self._through.value, takes_clicks=True)
            case _:
                shown = []
        after_maps = [place + 1 for place, section in enumerate(shown) if section.name.endswith("map")]
        split = max(after_maps, default=len(shown))
        self._maps.draw(shown[:split])
        self._rest.draw(shown[split:])

    def _pick(self, name: str, column: int, row: int) -> None:
        cells = sweep_figure.map_cells(self._sweeps[0 if name == "map" else -1]) if self._sweeps else []
        if row in range(len(cells)) and column in range(len(cells[row])):
            self._through.value = cells[row][column]
