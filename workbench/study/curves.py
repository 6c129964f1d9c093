"""What a sweep found, as plain data."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from importlib import import_module
from typing import Any

from workbench.study import verdict, views
from workbench.study.report import BASELINE, Result, result_named

AXES = ("batch_size", "length", "padding")


@dataclass(frozen=True)
class Point:
    """`point["jagged"]` is that variant's result on one batch. Images and audio have no length or padding."""

    batch_size: int
    length: int | None
    padding: float | None  # as asked
    real_padding: float | None  # as near to that as whole tokens come
    results: tuple[Result, ...]

    def __getitem__(self, name: str) -> Result:
        return result_named(self.results, name)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    @property
    def shape(self) -> tuple[int, int | None, float | None]:
        return self.batch_size, self.length, self.padding

    @property
    def winner(self) -> str | None:
        """The fastest variant that kept parity and surely beat the baseline; else the baseline, if that ran."""
        best = verdict.winner(self.results)
        return best.name if best else BASELINE if self.results[0].kept_parity else None


@dataclass(frozen=True, repr=False)
class Curves:
    """Iterating gives the points, in the order that they were measured. In a notebook it draws itself."""

    model: str
    dtype: str
    device: str
    hardware: str
    planned: tuple[tuple[int, int | None, float | None], ...]
    points: tuple[Point, ...]
    notes: tuple[str, ...]
    complete: bool

    def __iter__(self) -> Iterator[Point]:
        return iter(self.points)

    def __len__(self) -> int:
        return len(self.points)

    @property
    def verdict(self) -> str:
        return verdict.of_sweep(self)

    def __repr__(self) -> str:
        return views.sweep_as_text(self)

    def _ipython_display_(self) -> None:
        """The table follows the figure, so that something is left where the figure cannot be drawn."""
        display: Any = import_module("IPython.display").display
        figures = import_module("workbench.study.sweep_figure")
        figure = figures.sweep_figure(self)
        display({"application/vnd.plotly.v1+json": figures.for_a_cell(figure), "text/plain": self.verdict}, raw=True)
        display(
            {
                "text/html": f"<p><strong>{escape(self.verdict)}</strong></p>{views.html().sweep(self)}",
                "text/plain": repr(self),
            },
            raw=True,
        )
