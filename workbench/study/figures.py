"""The plotly figures. Each is built once with all its traces, and then filled from a report, again and again."""

import math
from dataclasses import replace
from html import escape
from typing import Any

import plotly.graph_objects as go

from workbench.measure.findings import Parity
from workbench.study import verdict, views
from workbench.study.palette import colour, symbol
from workbench.study.report import BASELINE, Report, Result
from workbench.units import duration, number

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
    labels = [_label(result, brief=True) for result in rows]
    on_device = [(result.device_ms, place) for place, result in enumerate(rows) if result.device_ms is not None]
    widest = max(ends, default=1.0)
    bars, rounds, device, text = figure.data
    with figure.batch_update():
        bars.update(x=times, y=places, hovertext=list(map(_label, rows)))
        bars.marker.color = [colour(result.name) for result in rows]
        bars.marker.opacity = [1.0 if result.rounds_ms else 0.55 for result in rows]
        bars.marker.pattern.shape = ["" if result.kept_parity else "x" for result in rows]
        bars.error_x.array = [high - time for time, (_, high) in zip(times, spans, strict=True)]
        bars.error_x.arrayminus = [time - low for time, (low, _) in zip(times, spans, strict=True)]
        # A widget forgets the style of a trace that was empty when first drawn, so markers are set with their data.
        rounds.marker, device.marker = {"size": 4, "color": "#6b7280"}, {"symbol": "diamond", "color": "#d55e00"}
        rounds.x = [time for result in rows for time in result.rounds_ms]
        rounds.y = [place + 0.39 for place, result in enumerate(rows) for _ in result.rounds_ms]
        device.update(x=[ms for ms, _ in on_device], y=[place for _, place in on_device])
        device.hovertext = [f"{duration(ms)} between CUDA events" for ms, _ in on_device]
        text.update(x=[end + 0.015 * widest for end in ends], y=places, text=labels)
        # Leave room for each label: on a projector, a character is about a sixtieth of the axis.
        room = [end / max(0.3, 0.98 - len(label) / 60) for end, label in zip(ends, labels, strict=True)]
        figure.layout.xaxis.range = (0, max(room, default=1.0))
        figure.layout.yaxis.update(tickvals=places, ticktext=[f"{plain(result.name)}  " for result in rows])
        figure.layout.yaxis.range = (max(len(rows), 2) - 0.5, -0.5)
        figure.layout.height = 60 + 40 * max(len(rows), 2)


def heat_figure() -> go.Figure:
    trace = go.Heatmap(zmin=LEAST_ERROR, zmax=0, ygap=1, hovertemplate="%{text}<extra></extra>")
    trace.colorbar = {"thickness": 12, "outlinewidth": 0, "ypad": 0}
    xaxis = {**AXIS, "tickmode": "array", "tickangle": -60, "showgrid": False, "tickfont": {"size": 11}}
    yaxis = {**AXIS, "tickmode": "array", "showgrid": False}
    return go.Figure([trace], {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 260})


def fill_heat(figure: go.Figure, parity: Parity, which: int = 0) -> None:
    """Blue is within the tolerance, and orange to red is over it."""
    assert parity.tolerance
    heat = parity.heat_maps[which]
    tokens, errors = [plain(token) for token in heat.tokens], heat.errors
    names = list(map(layer_name, range(len(errors))))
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


def layer_name(row: int) -> str:
    """Of a row in a heat map."""
    return f"layer {row - 1}" if row else "embeddings"


def tradeoff_figure() -> go.Figure:
    trace = go.Scatter(mode="markers+text", hoverinfo="text", cliponaxis=False)
    xaxis = {**AXIS, "gridcolor": GRID, "exponentformat": "e"}
    yaxis = {**AXIS, "title": "Speed-up (higher is faster)", "gridcolor": GRID, "ticksuffix": "× "}
    return go.Figure([trace], {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 270})


def tradeoffs(report: Report) -> list[tuple[Result, float]]:
    """The timed variants, each with its error: for a generator, the word error rate against the original's texts."""
    errors = [(r, r.parity.word_error_rate if r.parity.texts else r.parity.max_rel) for r in report.results[1:]]
    return [(result, error) for result, error in errors if error is not None and result.speedup]


def fill_tradeoff(figure: go.Figure, report: Report) -> None:
    results, errors = zip(*tradeoffs(report), strict=True)
    by_words, speeds = bool(results[0].parity.texts), [result.speedup or 0.0 for result in results]
    places = errors if by_words else [max(error, 10.0**LEAST_ERROR) for error in errors]
    spans = [result.speedup_interval or (speed, speed) for result, speed in zip(results, speeds, strict=True)]
    line = {"type": "line", "line": {"color": "#8c939d", "width": 1, "dash": "dash"}}
    guides = [line | {"xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1, "label": _guide("transformers", "start")}]
    if tolerance := results[0].parity.tolerance:
        guides += [
            line
            | {"yref": "paper", "x0": tolerance, "x1": tolerance, "y0": 0, "y1": 1, "label": _guide("tolerance", "end")}
        ]
    sides = ["middle right", "middle left"]  # neighbours in speed take turns, so that their names do not meet
    with figure.batch_update():
        figure.data[0].update(
            x=places,
            y=speeds,
            text=[f" {plain(result.name)} {views.MARKS[result.status]} " for result in results],
            textposition=[sides[sorted(speeds).index(speed) % 2] for speed in speeds],
            hovertext=[
                f"{plain(r.name)} · {verdict.speed(r)} · error {e:.2g}" for r, e in zip(results, errors, strict=True)
            ],
            marker={
                "size": 12,
                "color": [colour(r.name) for r in results],
                "symbol": [symbol(r.name) for r in results],
            },
            error_y={
                "array": [high - speed for speed, (_, high) in zip(speeds, spans, strict=True)],
                "arrayminus": [speed - low for speed, (low, _) in zip(speeds, spans, strict=True)],
                "color": "#8c939d",
                "thickness": 1,
            },
        )
        figure.layout.shapes = guides
        figure.layout.yaxis.range = (0, 1.15 * max(1.0, *(min(high, 2 * max(speeds)) for _, high in spans)))
        if by_words:
            reach = max(0.05, *errors)
            figure.layout.xaxis.update(type="linear", range=(-0.25 * reach, 1.25 * reach), tickformat=".0%", dtick=None)
        else:
            figure.layout.xaxis.update(
                type="log", range=(LEAST_ERROR - 1, max(0, math.log10(max(places))) + 1), tickformat="", dtick=1
            )
        figure.layout.xaxis.title = "Word error rate against the original" if by_words else "Largest relative error"


def overlay_figure() -> go.Figure:
    traces = [go.Bar(orientation="h", hoverinfo="text", textposition="outside", cliponaxis=False) for _ in "AB"]
    xaxis = {**AXIS, "title": "Inputs a second (longer is faster)", "gridcolor": GRID}
    yaxis = {**AXIS, "showgrid": False, "tickmode": "array"}
    return go.Figure(traces, {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 260})


def fill_overlay(figure: go.Figure, first: Report, second: Report) -> None:
    """In inputs a second, which runs at two batch sizes share. The second run's bars are striped."""
    runs = [
        {r.name: _with_throughput(run, r) for r in views.timed_rows(run) if r.latency_ms} for run in (first, second)
    ]
    names = list(runs[0] | runs[1])
    with figure.batch_update():
        for trace, letter, run in zip(figure.data, "AB", runs, strict=True):
            texts = [f"{letter}: {number(r.throughput or 0)}/s · {_label(r)}" for r in run.values()]
            places = [names.index(name) + (0.2 if letter == "B" else -0.2) for name in run]
            trace.update(x=[r.throughput for r in run.values()], y=places, width=0.36, text=texts, hovertext=texts)
            trace.marker = {"color": list(map(colour, run)), "pattern": {"shape": "/" if letter == "B" else ""}}
        most = max((result.throughput or 0 for run in runs for result in run.values()), default=1.0)
        figure.layout.update(barmode="overlay", height=70 + 52 * max(len(names), 2))
        figure.layout.xaxis.range = (0, 1.7 * most)
        figure.layout.yaxis.update(tickvals=list(range(len(names))), ticktext=[f"{plain(name)}  " for name in names])
        figure.layout.yaxis.range = (max(len(names), 2) - 0.5, -0.5)


def _with_throughput(report: Report, result: Result) -> Result:
    """A report may have been saved without it."""
    rows = report.inputs.count / report.inputs.batches
    return replace(result, throughput=result.throughput or 1e3 * rows / (result.latency_ms or math.inf))


def _guide(text: str, end: str) -> dict[str, Any]:
    place = {"textposition": end, "textangle": 0, "xanchor": "left", "yanchor": "top" if end == "end" else "bottom"}
    return {"text": f" {text} ", **place, "font": {"color": "#8c939d", "size": 11}}


def _label(result: Result, brief: bool = False) -> str:
    """A brief one leaves the interval to the table."""
    parts = [duration(result.latency_ms)]
    if result.name != BASELINE:
        parts.append(verdict.speed(result).partition(" (")[0] if brief else verdict.speed(result))
    if result.status != "match":
        parts.append(f"{views.MARKS[result.status]} {result.status}")
    return " · ".join(part for part in parts if part)


def _power(error: float | None) -> float:
    return 0.0 if error is None else round(math.log10(min(1.0, max(error, 10.0**LEAST_ERROR))), 2)


def plain(text: str) -> str:
    """plotly reads labels as HTML, and as TeX between dollar signs."""
    return escape(text, quote=False).replace("$", "&#36;")
