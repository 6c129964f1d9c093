"""A live plotly figure. plotly takes no locks, so only one thread changes each."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from workbench.ui.parts import styled
from workbench.ui.plotly_widget import LightFigure, SharedScript


class Chart(widgets.Box):
    """Holds a figure, which joins the page with its first data: one drawn while hidden keeps a wrong width.

    `source` makes the figure when it is first needed.
    `on_click` gets the `column` and `row` of a click on the last trace, a heat map, which may have changed since.
    """

    def __init__(
        self, source: Callable[[], go.Figure], name: str, on_click: Callable[..., object] | None = None
    ) -> None:
        super().__init__()
        self._source, self._on_click = source, on_click
        styled(self, "wb-chart", name)

    @cached_property
    def figure(self) -> go.FigureWidget:
        figure = LightFigure(self._source())
        figure._config = figure._config | {"displayModeBar": False, "responsive": True}
        if on_click := self._on_click:
            figure.on_msg(lambda _, message, buffers: on_click(**message["cell"]))
        return figure

    def fill(self, fill: Callable[..., None], *data: Any) -> None:
        """Fill the figure and show it; or fold it away, if the first of `data` is None."""
        if data[0] is not None:
            fill(self.figure, *data)
            self.keep()
        self.reveal(data[0] is not None)

    def keep(self) -> None:
        """plotly sends its changes as messages, and records the whole only when shown. A reloaded page needs that."""
        self.figure._repr_mimebundle_()

    def reveal(self, visible: object) -> None:
        if visible:
            self.children = [SharedScript.get(), self.figure]
        (self.remove_class if visible else self.add_class)("wb-folded")
