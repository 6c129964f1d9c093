"""The plotly figures. Each is built once with all its traces, and then filled from a report, again and again."""

import math
from html import escape
from typing import Any

import plotly.graph_objects as go

from workbench.measure.findings import Parity
from workbench.study import verdict, views
from workbench.study.report import Report, Result

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
COLOURS = {
    "baseline": "#8c939d",
    "sorted baseline": "#b9bec6",
    "bettertransformer": "#0072b2",
    "jagged": "#009e73",
    "onnx": "#e69f00",
}
OTHER_COLOUR = "#cc79a7"
LEAST_ERROR = -8  # the heat map's floor, as a power of ten
MOST_TICKS = 56
GRID = "rgba(128, 128, 128, 0.2)"
LAYOUT = {
    "template": "none",
    "paper_bgcolor": "rgba(0, 0, 0, 0)",
    "plot_bgcolor": "rgba(0, 0, 0, 0)",
    "font": {"family": "system-ui, sans-serif", "size": 12},
    "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
    "showlegend": False,
    "autosize": True,
}
AXIS = {"automargin": True, "fixedrange": True, "zeroline": False}


def timing_figure() -> go.Figure:
    traces = [
        go.Bar(name="time", orientation="h", width=0.6, hoverinfo="text", error_x={"color": "#444", "thickness": 1.5}),
        go.Scatter(name="rounds", mode="markers", hoverinfo="skip"),
        go.Scatter(name="device", mode="markers", hoverinfo="text"),
        go.Scatter(name="labels", mode="text", textposition="middle right", hoverinfo="skip", cliponaxis=False),
    ]
    xaxis = {**AXIS, "title": "Milliseconds per batch (shorter is faster)", "gridcolor": GRID}
    yaxis = {**AXIS, "showgrid": False, "tickmode": "array", "ticksuffix": " "}
    return go.Figure(traces, {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 220})


def fill_timing(figure: go.Figure, report: Report) -> None:
    rows = [result for result in views.timed_rows(report) if result.latency_ms is not None]
    places = list(range(len(rows)))
    times = [result.latency_ms or 0.0 for result in rows]
    spans = [result.latency_interval_ms or (time, time) for result, time in zip(rows, times, strict=True)]
    ends = [max((high, *result.rounds_ms)) for result, (_, high) in zip(rows, spans, strict=True)]
    labels = [_label(report, result) for result in rows]
    on_device = [(result.device_ms, place) for place, result in enumerate(rows) if result.device_ms is not None]
    widest = max(ends, default=1.0)
    bars, rounds, device, text = figure.data
    with figure.batch_update():
        bars.update(x=times, y=places, hovertext=labels)
        bars.marker.color = [COLOURS.get(result.name.partition(":")[0], OTHER_COLOUR) for result in rows]
        bars.marker.opacity = [1.0 if result.rounds_ms else 0.55 for result in rows]
        bars.marker.pattern.shape = ["" if result.kept_parity else "x" for result in rows]
        bars.error_x.array = [high - time for time, (_, high) in zip(times, spans, strict=True)]
        bars.error_x.arrayminus = [time - low for time, (low, _) in zip(times, spans, strict=True)]
        # A widget forgets the style of a trace that was empty when first drawn, so markers are set with their data.
        rounds.marker, device.marker = {"size": 4, "color": "#6b7280"}, {"symbol": "diamond", "color": "#d55e00"}
        rounds.x = [time for result in rows for time in result.rounds_ms]
        rounds.y = [place + 0.39 for place, result in enumerate(rows) for _ in result.rounds_ms]
        device.update(x=[ms for ms, _ in on_device], y=[place for _, place in on_device])
        device.hovertext = [f"{views.duration(ms)} between CUDA events" for ms, _ in on_device]
        text.update(x=[end + 0.015 * widest for end in ends], y=places, text=labels)
        # Leave room for each label: on a laptop, a character is about a hundredth of the axis.
        room = [end / max(0.3, 0.96 - len(label) / 125) for end, label in zip(ends, labels, strict=True)]
        figure.layout.xaxis.range = (0, max(room, default=1.0))
        figure.layout.yaxis.update(tickvals=places, ticktext=[f"{_plain(result.name)}  " for result in rows])
        figure.layout.yaxis.range = (max(len(rows), 2) - 0.5, -0.5)
        figure.layout.height = 60 + 40 * max(len(rows), 2)


def heat_figure() -> go.Figure:
    trace = go.Heatmap(zmin=LEAST_ERROR, zmax=0, ygap=1, hovertemplate="%{text}<extra></extra>")
    trace.colorbar = {"thickness": 12, "outlinewidth": 0, "ypad": 0}
    xaxis = {**AXIS, "tickmode": "array", "tickangle": -60, "showgrid": False, "tickfont": {"size": 11}}
    yaxis = {**AXIS, "tickmode": "array", "showgrid": False}
    return go.Figure([trace], {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 260})


def fill_heat(figure: go.Figure, parity: Parity) -> None:
    """Blue is within the tolerance, and orange to red is over it."""
    assert parity.heat_map and parity.tolerance
    tokens, errors = [_plain(token) for token in parity.heat_map.tokens], parity.heat_map.errors
    names = ["embeddings", *(f"layer {index}" for index in range(len(errors) - 1))]
    limit = _power(parity.tolerance)
    edge = min(0.99, 1 - limit / LEAST_ERROR)
    ticks = list(range(0, len(tokens), math.ceil(len(tokens) / MOST_TICKS) or 1))
    marks: dict[Any, str] = {power: f"1e{power}" for power in (-8, -6, -4, -2) if abs(power - limit) > 0.7}
    marks |= {limit: "tolerance", 0: "1"}
    with figure.batch_update():
        figure.data[0].update(
            z=[[_power(error) for error in layer] for layer in errors],
            text=[
                [
                    f"{token} · {name} · {'not finite' if e is None else f'{e:.1e}'}"
                    for token, e in zip(tokens, layer, strict=True)
                ]
                for name, layer in zip(names, errors, strict=True)
            ],
            colorscale=[(0, "#f2f7fc"), (edge * 0.35, "#c6dbef"), (edge, "#2171b5"), (edge, "#fdb863"), (1, "#a50f15")],
            colorbar={"tickvals": list(marks), "ticktext": list(marks.values())},
        )
        figure.layout.xaxis.update(tickvals=ticks, ticktext=[tokens[index] for index in ticks])
        figure.layout.yaxis.update(tickvals=list(range(len(names))), ticktext=[f"{name}  " for name in names])
        figure.layout.height = 100 + 20 * max(len(names), 7)


def _label(report: Report, result: Result) -> str:
    parts = [views.duration(result.latency_ms)]
    if result is not report.results[0]:
        parts.append(verdict.speed(result))
    if result.status != "match":
        parts.append(f"{views.MARKS[result.status]} {result.status}")
    return " · ".join(part for part in parts if part)


def _power(error: float | None) -> float:
    return 0.0 if error is None else round(math.log10(min(1.0, max(error, 10.0**LEAST_ERROR))), 2)


def _plain(text: str) -> str:
    """plotly reads labels as HTML, and as TeX between dollar signs."""
    return escape(text, quote=False).replace("$", "&#36;")
