"""How every chart looks, so that one figure reads on a light page and on a dark one.

Backgrounds are transparent, and text, whiskers, arrows and guides are drawn in `INK`, a grey that reads on both. Where
there is a theme, a style rule swaps exactly that grey for the theme's text colour: results.css has it for the panel and
the saved page, and extensions/launcher for a notebook's cells. So a chart follows a switch of theme with no redrawing.
"""

from typing import Any

import plotly.graph_objects as go

INK = "rgb(121, 128, 139)"
GRID = "rgba(128, 128, 128, 0.2)"
CLEAR = "rgba(0, 0, 0, 0)"

_AXIS = {"automargin": True, "zeroline": False, "gridcolor": GRID, "linecolor": INK, "title": {"standoff": 8}}
_AXIS |= {"minor": {"gridcolor": GRID}}
_WHISKERS = {"error_x": {"color": INK}, "error_y": {"color": INK}}
TEMPLATE = go.layout.Template(
    layout={
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "colorway": ["#2b8cc4", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9"],  # safe for colour-blind readers
        "margin": {"l": 8, "r": 8, "t": 32, "b": 8},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        # Above the plot, which makes room for it, so that it never covers a line.
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "bgcolor": CLEAR},
        "hoverlabel": {"bgcolor": "#30343b", "bordercolor": "#8c939d", "font": {"color": "#fff"}},
        "modebar": {"bgcolor": CLEAR, "color": "#8c939d", "activecolor": "#2b8cc4"},
        "annotationdefaults": {"arrowcolor": INK},
        "shapedefaults": {"line": {"color": INK, "width": 1}},
    },
    data={"bar": [go.Bar(marker_line_width=0, **_WHISKERS)], "scatter": [go.Scatter(**_WHISKERS)]},
)


def figure(*traces: Any, **layout: Any) -> go.Figure:
    """A plotly figure that follows JupyterLab's theme. `layout` is as for `update_layout`."""
    return go.Figure(traces, {"template": TEMPLATE, "height": 360}).update_layout(layout)
