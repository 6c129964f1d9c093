"""Parity, drilled down: a variant, its worst inputs, and one token after one layer."""

from functools import partial
from html import escape

import ipywidgets as widgets

from workbench.study import figures, views
from workbench.study.report import Report, Result
from workbench.ui.chart import Chart
from workbench.ui.parts import Text, offer, row, show, styled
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
