"""The Kernel tab's figures, built once and filled again and again."""

import numpy as np
import plotly.graph_objects as go

from workbench.study import views
from workbench.study.figures import AXIS, GRID, LAYOUT
from workbench.study.operators.report import OperatorReport
from workbench.study.operators.workload import Workload
from workbench.study.palette import colour
from workbench.units import duration

MOST_STEPS = 400
_OURS, _PEER, _COPY = colour("jagged"), colour("baseline"), "#d55e00"


def lengths_figure() -> go.Figure:
    """The padded batch as a rectangle, and under the sorted lengths the part of it that is real."""
    style = {"mode": "lines", "line": {"width": 0, "shape": "hv"}}
    traces = [
        go.Scatter(
            name="real rows", fill="tozeroy", fillcolor=_OURS, hovertemplate="%{y:,} rows<extra></extra>", **style
        ),
        go.Scatter(name="padding", fill="tonexty", fillcolor="rgba(140, 147, 157, 0.3)", hoverinfo="skip", **style),
    ]
    xaxis = {**AXIS, "title": "Segments, longest first", "showgrid": False, "tickformat": ","}
    yaxis = {**AXIS, "title": {"text": "Rows", "standoff": 8}, "showgrid": False, "tickformat": ",", "ticksuffix": " "}
    return go.Figure(traces, {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 170, "hovermode": "x"})


def fill_lengths(figure: go.Figure, workload: Workload) -> None:
    count, longest = workload.segments, workload.length
    places = np.unique(np.linspace(0, count, MOST_STEPS).astype(int))
    lengths = np.sort(workload.lengths)[::-1][places.clip(max=count - 1)]
    with figure.batch_update():
        figure.data[0].update(x=places.tolist(), y=lengths.tolist())
        figure.data[1].update(x=[0, count], y=[longest, longest])
        figure.layout.xaxis.range, figure.layout.yaxis.range = (0, count), (0, longest)


def bandwidth_figure() -> go.Figure:
    traces = [
        go.Bar(name="bandwidth", orientation="h", width=0.6, hoverinfo="text"),
        go.Scatter(name="labels", mode="text", textposition="middle right", hoverinfo="skip", cliponaxis=False),
    ]
    xaxis = {**AXIS, "title": "GB/s of real inputs and outputs (longer is faster)", "gridcolor": GRID}
    yaxis = {**AXIS, "showgrid": False, "tickmode": "array"}
    return go.Figure(traces, {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 260})


def fill_bandwidth(figure: go.Figure, report: OperatorReport) -> None:
    entries = [entry for entry in (*report.entries, report.copy) if entry.ms]
    places, rates = list(range(len(entries))), [report.bandwidth(entry) or 0.0 for entry in entries]
    labels = [
        f"{rate:,.{0 if rate >= 100 else 1 if rate >= 1 else 2}f} GB/s · {duration(entry.ms)}"
        + ("" if entry.status == "match" else f" · {views.MARKS[entry.status]} {entry.status}")
        for entry, rate in zip(entries, rates, strict=True)
    ]
    bars, text = figure.data
    with figure.batch_update():
        bars.update(x=rates, y=places, hovertext=labels)
        bars.marker.color = [_OURS, *[_PEER] * (len(entries) - 2), _COPY]
        bars.marker.pattern.shape = ["" if entry.status == "match" else "x" for entry in entries]
        text.update(x=[rate + 0.015 * max(rates) for rate in rates], y=places, text=labels)
        figure.layout.xaxis.range = (0, 1.3 * max(rates))
        figure.layout.yaxis.update(tickvals=places, ticktext=[f"{entry.name}  " for entry in entries])
        figure.layout.yaxis.range = (len(entries) - 0.5, -0.5)
        figure.layout.height = 60 + 40 * len(entries)
