"""plotly's widget, with its 5 MB script sent and parsed once for all charts.

As plotly ships it, every figure carries the script. A few figures then make a page too slow to reload, and one that
takes over two seconds to start is given up by anywidget, and never updates.
"""

from pathlib import Path

import anywidget
import plotly.graph_objects as go
import traitlets


class SharedScript(anywidget.AnyWidget):
    source = traitlets.Unicode().tag(sync=True)
    _esm = """
    export default {
      initialize({ model }) {
        const file = () => new Blob([model.get("source")], { type: "text/javascript" });
        globalThis.workbenchPlotly ??= import(URL.createObjectURL(file()));
      },
    };
    """
    _one: "SharedScript | None" = None

    @classmethod
    def get(cls) -> "SharedScript":
        if cls._one is None or cls._one.comm is None:  # the second, if all widgets were closed
            cls._one = cls(source=str(go.FigureWidget._esm))
        return cls._one


class LightFigure(go.FigureWidget):
    """A click on a heat map arrives as the message `{"cell": {"column": ..., "row": ...}}`."""

    _esm = Path(__file__).with_name("light_figure.js").read_text(encoding="utf-8")
