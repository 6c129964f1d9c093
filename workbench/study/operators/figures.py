"""The Kernel tab's figures."""

import numpy as np
import plotly.graph_objects as go

from workbench.study import views
from workbench.study.figures import AXIS, BARS, LAYOUT, bar_figure, bar_labels
from workbench.study.operators.report import OperatorReport
from workbench.study.palette import colour
from workbench.units import duration

MOST_STEPS = 400
_OURS, _PEER, _COPY, _PADDING = colour("jagged"), colour("baseline"), "#d55e00", "rgba(140, 147, 157, 0.3)"


def lengths_figure(lengths: np.ndarray) -> go.Figure:
    """The padded batch as a rectangle, and under the sorted lengths the part of it that is real."""
    count, longest = len(lengths), int(lengths.max())
    places = np.unique(np.linspace(0, count, MOST_STEPS).astype(int))
    style = {"mode": "lines", "line": {"width": 0, "shape": "hv"}}
    real = go.Scatter(fill="tozeroy", fillcolor=_OURS, hovertemplate="%{y:,} rows<extra></extra>", **style)
    real.x, real.y = places.tolist(), np.sort(lengths)[::-1][places.clip(max=count - 1)].tolist()
    padding = go.Scatter(x=[0, count], y=[longest] * 2, fill="tonexty", fillcolor=_PADDING, hoverinfo="skip", **style)
    axis = {**AXIS, "showgrid": False, "tickformat": ","}
    xaxis = {**axis, "title": "Segments, longest first", "range": (0, count)}
    yaxis = {**axis, "title": {"text": "Rows", "standoff": 8}, "ticksuffix": " ", "range": (0, longest)}
    return go.Figure([real, padding], {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 170, "hovermode": "x"})


def bandwidth_figure(report: OperatorReport) -> go.Figure:
    entries = [entry for entry in (*report.entries, report.copy) if entry.ms]
    rates = [report.bandwidth(entry) or 0.0 for entry in entries]
    labels = [
        f"{rate:,.{0 if rate >= 100 else 1 if rate >= 1 else 2}f} GB/s · {duration(entry.ms)}"
        + ("" if entry.status == "match" else f" · {views.MARKS[entry.status]} {entry.status}")
        for entry, rate in zip(entries, rates, strict=True)
    ]
    bars = go.Bar(x=rates, y=list(range(len(entries))), width=0.6, hovertext=labels, **BARS)
    bars.marker.color = [_OURS, *[_PEER] * (len(entries) - 2), _COPY]
    bars.marker.pattern.shape = ["" if entry.status == "match" else "x" for entry in entries]
    title = "GB/s of real inputs and outputs (longer is faster)"
    return bar_figure([bars, bar_labels(rates, labels)], [entry.name for entry in entries], title, 1.3 * max(rates))
