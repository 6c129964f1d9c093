"""The Sweep tab: curves over batch size, length and padding, drawn point by point."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.errors import BadArgument
from workbench.report.api import Curves
from workbench.runs.sweep import BATCH_SIZES, LENGTHS, PADDINGS, sweep
from workbench.ui.parts import row, show, styled
from workbench.ui.results import SweepResults
from workbench.ui.tab import ModelTab, Shared


class SweepTab(ModelTab):
    uses = frozenset({"optimizations", "inputs", "generate", "device", "dtype", "max_drop"})

    def __init__(self, shared: Shared, on_curves: Callable[[Curves], None]) -> None:
        def field(description: str, usual: Any) -> widgets.Text:
            return styled(widgets.Text(", ".join(map(str, usual)), description=description), "wb-field")

        self._sizes, self._lengths = field("Batch sizes", BATCH_SIZES), field("Lengths in tokens", LENGTHS)
        self._paddings = field("Padding in %", [round(100 * share) for share in PADDINGS])
        form = row(self._sizes, self._lengths, self._paddings)
        super().__init__(shared, on_curves, form, SweepResults(shared.painter))
        self.follow(self._sizes, self._lengths, self._paddings)
        shared.controls.on_change.append(self._adapt)
        self._adapt()

    def own_arguments(self) -> dict[str, Any]:
        axes: dict[str, Any] = {"batch_size": _counts(self._sizes)}
        if self.shared.controls.task.takes_text:
            shares = _parts(self._paddings, r"\d\d?(\.\d+)?", "numbers from 0 to under 100")
            axes |= {"length": _counts(self._lengths), "padding": [float(share) / 100 for share in shares] or None}
        return axes

    def work(self) -> None:
        self.draw(self.run_with(sweep))

    def _adapt(self) -> None:
        for field in (self._lengths, self._paddings):
            show(field, self.shared.controls.task.takes_text)

    def watch(self, curves: Any) -> None:
        """A sweep tells of its `Curves` so far."""
        self.tell(f"Point {len(curves)} of {len(curves.planned)} done", len(curves) / len(curves.planned))
        self.redraw(partial(self.draw, curves))


def _counts(field: widgets.Text) -> list[int] | None:
    return [int(part) for part in _parts(field, r"[1-9]\d{0,8}", "whole numbers from 1 up")] or None


def _parts(field: widgets.Text, pattern: str, wanted: str) -> list[str]:
    parts = field.value.replace(",", " ").replace("%", " ").split()
    if not all(re.fullmatch(pattern, part) for part in parts):
        raise BadArgument(f"{field.description} must be {wanted}, with commas between, not “{field.value[:80]}”.")
    return parts
