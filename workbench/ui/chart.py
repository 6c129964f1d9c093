"""A live plotly chart, which chart.js draws.

Each change sends the whole figure, and plotly.js works out what to redraw. plotly's own widget sends only the changes:
plotly.js drops some of those, and the chart then stays wrong. That widget also sends its 5 MB script with every figure.
"""

from collections.abc import Callable
from pathlib import Path

import anywidget
import ipywidgets as widgets
import plotly.graph_objects as go
import traitlets
from plotly.offline import get_plotlyjs

from workbench.report import views
from workbench.ui.parts import styled, toggle


class Chart(widgets.Box):
    """`on_click` gets the `column` and `row` of a click on the last trace, a heat map, which may have changed since."""

    def __init__(self, name: str, on_click: Callable[..., object] | None = None) -> None:
        super().__init__()
        self._plot = _Plot()
        if on_click:
            self._plot.on_msg(lambda _, message, buffers: on_click(**message["cell"]))
        styled(self, "wb-chart", name)

    def draw(self, figure: go.Figure | None) -> None:
        """None folds the chart away."""
        if figure is not None:
            self._plot.figure = figure.to_json()
            self.children = [PlotlyScript.shared(), self._plot]
        toggle(self, "wb-folded", figure is None)


class _Plot(anywidget.AnyWidget):
    _esm = views.asset("cell_at.js") + Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    figure = traitlets.Unicode().tag(sync=True)


class PlotlyScript(anywidget.AnyWidget):
    """plotly.js, sent and parsed once for all charts."""

    source = traitlets.Unicode().tag(sync=True)
    _esm = """
    export default {
      initialize({ model }) {
        const file = () => new Blob([model.get("source")], { type: "text/javascript" });
        globalThis.workbenchPlotlyJs ??= import(URL.createObjectURL(file())).then(() => window.Plotly);
      },
    };
    """
    _one: "PlotlyScript | None" = None

    @classmethod
    def shared(cls) -> "PlotlyScript":
        if cls._one is None or cls._one.comm is None:  # the second, if all widgets were closed
            cls._one = cls(source=get_plotlyjs())
        return cls._one
