"""The Sweep tab: curves over batch size, length and padding, drawn point by point."""

from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.errors import BadArgument
from workbench.models.loading import ModelLike
from workbench.report import sweep_figure, views
from workbench.report.api import Curves
from workbench.runs.sweep import BATCH_SIZES, LENGTHS, PADDINGS, sweep
from workbench.ui.chart import Chart
from workbench.ui.parts import Text, offer, row, show, styled
from workbench.ui.tab import ModelTab, Shared

_SHARED = ("optimizations", "inputs", "generate", "device", "dtype")


class SweepTab(ModelTab):
    def __init__(self, shared: Shared) -> None:
        self.curves: Curves | None = None
        usual = {"batch_size": BATCH_SIZES, "length": LENGTHS, "padding": [round(100 * share) for share in PADDINGS]}
        titles = ("Batch sizes", "Lengths in tokens", "Padding in %")
        self._axes = {
            name: styled(widgets.Text(", ".join(map(str, values)), description=title), "wb-field")
            for (name, values), title in zip(usual.items(), titles, strict=True)
        }
        self._verdict, self._key, self._table = Text("wb-verdict"), Text("wb-muted"), widgets.HTML()
        self._through = styled(widgets.Dropdown(description="Curves pass through"), "wb-field")
        self._chart = Chart("wb-sweep", lambda **cell: shared.painter.submit(partial(self._pick, **cell)))
        self._head = styled(row(styled(self._key, "wb-wide"), styled(self._through, "wb-wide")), "wb-bottom")
        results = styled(widgets.VBox([self._verdict, self._head, self._chart, self._table]), "wb-stack")
        super().__init__(shared, row(*self._axes.values()), results)
        for field in self._axes.values():
            field.observe(self.mark_stale, "value")
        self._through.observe(lambda _: shared.painter.submit(self._draw_chart), "value")
        self._draw(None)

    def work(self) -> None:
        self.paint(partial(self._draw, self.run_with(self._sweep, partial(self._draw, None))))

    def _sweep(self, model: ModelLike, **arguments: Any) -> Curves:
        has_tokens = self.shared.controls.task.takes_text
        axes = {name: _numbers(field) for name, field in self._axes.items() if has_tokens or name == "batch_size"}
        if axes.get("padding"):
            if max(axes["padding"]) >= 100:
                raise BadArgument("Padding in % must be under 100.")
            axes["padding"] = [share / 100 for share in axes["padding"]]
        self.tell("Building the variants", 0.0)
        shared = {name: arguments[name] for name in _SHARED}
        return sweep(model, **shared, **axes, watch=self._watch, stop=self.stopping)

    def _watch(self, curves: Curves) -> None:
        self.tell(f"Point {len(curves)} of {len(curves.planned)} done", len(curves) / len(curves.planned))
        self.redraw(partial(self.paint, partial(self._draw, curves)), at_once=len(curves) == 1)

    def _draw(self, curves: Curves | None) -> None:
        self.curves = curves
        self._verdict.say("" if curves is None else curves.verdict)
        self._table.value = "" if curves is None else str(views.html().sweep(curves))
        self._key.say("The map names the fastest variant that kept parity, and ✕ marks one that did not. Click a cell.")
        show(self._head, curves)
        shapes = sorted(curves.planned, reverse=True) if curves else []
        offer(self._through, [(views.shape_name(shape), shape) for shape in shapes])
        self._draw_chart()

    def _draw_chart(self) -> None:
        self._chart.draw(sweep_figure.sweep_figure(self.curves, self._through.value) if self.curves else None)

    def _pick(self, column: int, row: int) -> None:
        if curves := self.curves:
            sizes, rows = sorted({shape[0] for shape in curves.planned}), sweep_figure.map_rows(curves)
            if column in range(len(sizes)) and row in range(len(rows)):
                self._through.value = (sizes[column], *rows[row])


def _numbers(field: widgets.Text) -> Any:
    parts = field.value.replace(",", " ").replace("%", " ").split()
    if not all(part.isdecimal() for part in parts):
        raise BadArgument(f"{field.description} must be whole numbers with commas between, not “{field.value}”.")
    return [int(part) for part in parts] or None
