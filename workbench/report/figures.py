"""The plotly figures of a comparison and of the Kernel tab."""

import math
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go

from workbench.report import verdict, views
from workbench.report.data import BASELINE, Comparison, Parity, Result
from workbench.report.operators import OperatorReport
from workbench.report.theme import GRID, TEMPLATE
from workbench.report.views import colour, symbol
from workbench.units import duration, number

LEAST_ERROR = -8  # the heat map's floor, as a power of ten
MOST_TICKS = 56
LAYOUT = {
    "template": TEMPLATE,
    "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
    "showlegend": False,
    "autosize": True,
}
AXIS = {"automargin": True, "fixedrange": True, "zeroline": False}
BARS = {"orientation": "h", "hoverinfo": "text"}
MOST_STEPS = 400
_OURS, _PEER, _COPY, _PADDING = colour("jagged"), colour("baseline"), "#d55e00", "rgba(140, 147, 157, 0.3)"


def bar_figure(traces: Sequence[Any], names: Sequence[str], title: str, reach: float, row_px: int = 40) -> go.Figure:
    """Horizontal bars, with a row for each name from the top down. `reach` is the end of the axis."""
    rows = max(len(names), 2)
    xaxis = {**AXIS, "title": title, "gridcolor": GRID, "range": (0, reach)}
    yaxis = {**AXIS, **_ticks(names), "showgrid": False, "range": (rows - 0.5, -0.5)}
    return go.Figure(traces, {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 60 + row_px * rows})


def bar_labels(ends: Sequence[float], texts: Sequence[str]) -> go.Scatter:
    x, y = [end + 0.015 * max(ends) for end in ends], list(range(len(ends)))
    return go.Scatter(
        x=x, y=y, text=texts, mode="text", textposition="middle right", cliponaxis=False, hoverinfo="skip"
    )


def timing_figure(report: Comparison) -> go.Figure:
    rows = [result for result in views.timed_rows(report) if result.latency_ms is not None]
    times = [result.latency_ms or 0.0 for result in rows]
    spans = [result.latency_interval_ms or (time, time) for result, time in zip(rows, times, strict=True)]
    ends = [max((high, *result.rounds_ms)) for result, (_, high) in zip(rows, spans, strict=True)]
    labels = [_label(result, brief=True) for result in rows]
    on_device = {place: result.device_ms for place, result in enumerate(rows) if result.device_ms is not None}
    bars = go.Bar(x=times, y=list(range(len(rows))), width=0.6, hovertext=list(map(_label, rows)), **BARS)
    bars.error_x = {**_whiskers(times, spans), "thickness": 1.5}
    bars.marker = {
        "color": [colour(result.name) for result in rows],
        "opacity": [1.0 if result.rounds_ms else 0.55 for result in rows],
        "pattern": {"shape": ["" if result.kept_parity else "x" for result in rows]},
    }
    rounds = go.Scatter(mode="markers", marker={"size": 4, "color": "#6b7280"}, hoverinfo="skip")
    rounds.x = [time for result in rows for time in result.rounds_ms]
    rounds.y = [place + 0.39 for place, result in enumerate(rows) for _ in result.rounds_ms]
    device = go.Scatter(x=list(on_device.values()), y=list(on_device), mode="markers", hoverinfo="text")
    device.marker = {"symbol": "diamond", "color": "#d55e00"}
    device.hovertext = [f"{duration(ms)} between CUDA events" for ms in on_device.values()]
    # Leave room for each label: on a projector, a character is about a sixtieth of the axis.
    reach = max(end / max(0.3, 0.98 - len(label) / 60) for end, label in zip(ends, labels, strict=True))
    traces, names = [bars, rounds, device, bar_labels(ends, labels)], [result.name for result in rows]
    return bar_figure(traces, names, "Milliseconds per batch (shorter is faster)", reach)


def heat_figure(parity: Parity, which: int = 0) -> go.Figure:
    """Blue is within the tolerance, and orange to red is over it."""
    assert parity.tolerance
    heat = parity.heat_maps[which]
    tokens, errors = [plain(token) for token in heat.tokens], heat.errors
    kept = [(), *parity.kept_in_float, *[()] * len(errors)][: len(errors)]
    names = [layer_name(row) + f" ({len(products)} in float)" * bool(products) for row, products in enumerate(kept)]
    notes = [f"<br>in float: {'; '.join(map(plain, products))}" * bool(products) for products in kept]
    limit = _power(parity.tolerance)
    edge = min(0.99, 1 - limit / LEAST_ERROR)
    ticks = list(range(0, len(tokens), math.ceil(len(tokens) / MOST_TICKS) or 1))
    marks: dict[Any, str] = {power: f"1e{power}" for power in (-8, -6, -4, -2) if abs(power - limit) > 0.7}
    marks |= {limit: "tolerance", 0: "1"}
    trace = go.Heatmap(zmin=LEAST_ERROR, zmax=0, ygap=1, hovertemplate="%{text}<extra></extra>")
    trace.z = [[_power(error) for error in layer] for layer in errors]
    trace.text = [
        [
            f"{token} · {name} · {'not finite' if e is None else f'{e:.1e}'}{note}"
            for token, e in zip(tokens, layer, strict=True)
        ]
        for name, note, layer in zip(names, notes, errors, strict=True)
    ]
    trace.colorscale = [(0, "#f2f7fc"), (edge * 0.35, "#c6dbef"), (edge, "#2171b5"), (edge, "#fdb863"), (1, "#a50f15")]
    trace.colorbar = {
        "thickness": 12,
        "outlinewidth": 0,
        "ypad": 0,
        "tickvals": [*marks],
        "ticktext": [*marks.values()],
    }
    xaxis = {**AXIS, "tickangle": -60, "showgrid": False, "tickfont": {"size": 11}}
    xaxis |= {"tickvals": ticks, "ticktext": [tokens[index] for index in ticks]}
    yaxis = {**AXIS, **_ticks(names), "showgrid": False}
    return go.Figure([trace], {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 100 + 20 * max(len(names), 7)})


def layer_name(row: int) -> str:
    """Of a row in a heat map."""
    return f"layer {row - 1}" if row else "embeddings"


def tradeoffs(report: Comparison) -> list[tuple[Result, float]]:
    """The timed variants, each with its error: for a generator, the word error rate against the original's texts."""
    errors = [(r, r.parity.word_error_rate if r.parity.texts else r.parity.max_rel) for r in report.results[1:]]
    return [(result, error) for result, error in errors if error is not None and result.speedup]


def tradeoff_figure(report: Comparison) -> go.Figure:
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
    trace = go.Scatter(x=places, y=speeds, mode="markers+text", hoverinfo="text", cliponaxis=False)
    trace.text = [f" {plain(result.name)} {views.MARKS[result.status]} " for result in results]
    trace.textposition = [sides[sorted(speeds).index(speed) % 2] for speed in speeds]
    trace.hovertext = [f"{plain(r.name)} · {verdict.speed(r)} · error {error:.2g}" for r, error in tradeoffs(report)]
    trace.marker = {"size": 12, "color": [colour(r.name) for r in results], "symbol": [symbol(r.name) for r in results]}
    trace.error_y = {**_whiskers(speeds, spans), "color": "#8c939d", "thickness": 1}
    xaxis = {**AXIS, "gridcolor": GRID, "exponentformat": "e"}
    if by_words:
        reach = max(0.05, *errors)
        xaxis |= {"title": "Word error rate against the original", "range": (-0.25 * reach, 1.25 * reach)}
        xaxis |= {"tickformat": ".0%"}
    else:
        xaxis |= {"title": "Largest relative error", "type": "log", "dtick": 1}
        xaxis |= {"range": (LEAST_ERROR - 1, max(0, math.log10(max(places))) + 1)}
    yaxis = {**AXIS, "title": "Speed-up (higher is faster)", "gridcolor": GRID, "ticksuffix": "× "}
    yaxis["range"] = (0, 1.15 * max(1.0, *(min(high, 2 * max(speeds)) for _, high in spans)))
    return go.Figure([trace], {**LAYOUT, "xaxis": xaxis, "yaxis": yaxis, "height": 270, "shapes": guides})


def overlay_figure(first: Comparison, second: Comparison) -> go.Figure:
    """In inputs a second, which runs at two batch sizes share. The second run's bars are striped."""
    runs = [
        {r.name: _with_throughput(run, r) for r in views.timed_rows(run) if r.latency_ms} for run in (first, second)
    ]
    names, traces = list(runs[0] | runs[1]), []
    for letter, run in zip("AB", runs, strict=True):
        texts = [f"{letter}: {number(r.throughput or 0)}/s · {_label(r)}" for r in run.values()]
        bars = go.Bar(text=texts, hovertext=texts, width=0.36, textposition="outside", cliponaxis=False, **BARS)
        bars.x = [result.throughput for result in run.values()]
        bars.y = [names.index(name) + (0.2 if letter == "B" else -0.2) for name in run]
        bars.marker = {"color": list(map(colour, run)), "pattern": {"shape": "/" if letter == "B" else ""}}
        traces.append(bars)
    most = max((result.throughput or 0 for run in runs for result in run.values()), default=1.0)
    figure = bar_figure(traces, names, "Inputs a second (longer is faster)", 1.7 * most, row_px=54)
    return figure.update_layout(barmode="overlay")


def _ticks(names: Sequence[str]) -> dict[str, Any]:
    return {"tickvals": list(range(len(names))), "ticktext": [f"{plain(name)}  " for name in names]}


def _whiskers(values: Sequence[float], spans: Sequence[tuple[float, float]]) -> dict[str, list[float]]:
    return {
        "array": [high - value for value, (_, high) in zip(values, spans, strict=True)],
        "arrayminus": [value - low for value, (low, _) in zip(values, spans, strict=True)],
    }


def _with_throughput(report: Comparison, result: Result) -> Result:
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
    results = [result for result in (*report.results, *report.floors[:1]) if result.latency_ms]
    rates = [report.bandwidth(result) for result in results]
    labels = [
        f"{rate:,.{0 if rate >= 100 else 1 if rate >= 1 else 2}f} GB/s · {duration(result.latency_ms)}"
        + ("" if result.status == "match" else f" · {views.MARKS[result.status]} {result.status}")
        for result, rate in zip(results, rates, strict=True)
    ]
    bars = go.Bar(x=rates, y=list(range(len(results))), width=0.6, hovertext=labels, **BARS)
    bars.marker.color = [_OURS, *[_PEER] * (len(results) - 2), _COPY]
    bars.marker.pattern.shape = ["" if result.status == "match" else "x" for result in results]
    title = "GB/s of real inputs and outputs (longer is faster)"
    return bar_figure([bars, bar_labels(rates, labels)], [result.name for result in results], title, 1.3 * max(rates))
