"""A live plotly figure. plotly takes no locks, so only the worker thread changes one."""

import ipywidgets as widgets
import plotly.graph_objects as go

from workbench.ui.parts import styled


class Chart(widgets.Box):
    """Holds a figure, which joins the page with its first data: one drawn while hidden keeps a wrong width."""

    def __init__(self, figure: go.Figure, name: str) -> None:
        super().__init__()
        self.figure = go.FigureWidget(figure)
        self.figure._config = self.figure._config | {"displayModeBar": False, "responsive": True}
        styled(self, "wb-chart", name)

    def keep(self) -> None:
        """plotly sends its changes as messages, and records the whole only when shown. A reloaded page needs that."""
        self.figure._repr_mimebundle_()

    def reveal(self, visible: object) -> None:
        if visible:
            self.children = [self.figure]
        (self.remove_class if visible else self.add_class)("wb-folded")
