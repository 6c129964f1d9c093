"""The Sweep tab: curves over batch size, length and padding, drawn point by point."""

import re
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.errors import BadArgument
from workbench.runs.sweep import BATCH_SIZES, LENGTHS, PADDINGS, sweep
from workbench.ui.parts import explained, row, show, styled
from workbench.ui.results import SweepResults
from workbench.ui.tab import ModelTab, Shared


class SweepTab(ModelTab):
    uses = frozenset({"optimizations", "inputs", "generate", "device", "dtype", "max_drop", "threads"})

    def __init__(self, shared: Shared) -> None:
        def field(description: str, usual: Any) -> widgets.Text:
            return styled(widgets.Text(", ".join(map(str, usual)), description=description), "wb-field")

        self._sizes, self._lengths = field("Batch sizes", BATCH_SIZES), field("Lengths in tokens", LENGTHS)
        self._paddings = field("Padding in %", [round(100 * share) for share in PADDINGS])
        form = row(
            explained(self._sizes, "batch"), explained(self._lengths, "token"), explained(self._paddings, "padding")
        )
        super().__init__(shared, form, SweepResults(shared.painter))
        self.follow(self._sizes, self._lengths, self._paddings)
        shared.controls.on_change.append(self._adapt)
        self._adapt()

    def own_arguments(self) -> dict[str, Any]:
        axes: dict[str, Any] = {"batch_size": _counts(self._sizes)}
        if self.shared.controls.task.takes_text:
            axes |= {"length": _counts(self._lengths), "padding": _shares(self._paddings)}
        return axes

    def work(self) -> None:
        self.run_with(sweep)

    def _adapt(self) -> None:
        for field in (self._lengths, self._paddings):
            show(field, self.shared.controls.task.takes_text)

    def watch(self, curves: Any) -> None:
        """A sweep tells of its `Curves` so far."""
        self.tell(f"Point {len(curves)} of {len(curves.planned)} done", len(curves) / len(curves.planned))
        self.redraw(partial(self.draw, curves))


def _counts(field: widgets.Text) -> list[int] | None:
    return [int(part) for part in _parts(field, r"[1-9]\d{0,8}", "whole numbers from 1 up")] or None


def _shares(field: widgets.Text) -> list[float] | None:
    """Code takes 0.35 for 35%. Here it would be no padding at all, which nobody who types it means."""
    percents = [float(part) for part in _parts(field, r"\d\d?(\.\d+)?|\.\d+", "numbers from 0 to under 100")]
    if small := [percent for percent in percents if 0 < percent < 1]:
        raise BadArgument(
            f"{field.description} takes percentages. For {small[0]:.0%}, type {100 * small[0]:g}, and not {small[0]:g}."
        )
    return [percent / 100 for percent in percents] or None


def _parts(field: widgets.Text, pattern: str, wanted: str) -> list[str]:
    parts = field.value.replace(",", " ").replace("%", " ").split()
    if not all(re.fullmatch(pattern, part) for part in parts):
        raise BadArgument(f"{field.description} must be {wanted}, with commas between, not “{field.value[:80]}”.")
    return parts
