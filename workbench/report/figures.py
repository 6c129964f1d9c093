"""The plotly figures of a comparison and of the Kernel tab."""

import math
import textwrap
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from workbench.records import BASELINE, Comparison, Parity, Result, title_of
from workbench.report import phrases
from workbench.report.operators import OperatorRun
from workbench.report.tables import BUDGET_ANSWERS, status, timed_rows
from workbench.report.theme import INK, TEMPLATE
from workbench.report.views import colour
from workbench.units import bandwidth_text, duration, number

LEAST_ERROR = -8  # the heat map's floor, as a power of ten
TOKEN_PX, FITTING_TOKENS = 14, 36  # each token of a heat map has its label, so with more it scrolls sideways
NAME_CHARACTERS = 24  # in one line of a row's name
CHARACTER_PX, LEAST_PLOT_PX = 7, 240  # for making room; the second is a plot's width in a narrow window
# From nearly clear, so that the page shows through, and its text colour reads on every cell.
HEAT = [(0, "rgba(230, 120, 0, 0.04)"), (1, "rgba(230, 100, 0, 0.85)")]
LAYOUT = {"template": TEMPLATE, "margin": {"l": 8, "r": 8, "t": 8, "b": 8}, "showlegend": False, "autosize": True}
AXIS = {"automargin": True, "fixedrange": True, "zeroline": False, "exponentformat": "none"}
BARS = {"orientation": "h", "hoverinfo": "text"}
OVER = "#e0524d"
LIMIT_LINE = {"color": OVER, "width": 2, "dash": "dash"}
ABOVE_THE_PLOT = {"yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False}
MOST_STEPS = 400
_OURS, _PEER, _COPY, _PADDING = colour("jagged"), colour(BASELINE), "#d55e00", "rgba(140, 147, 157, 0.3)"


class Label(NamedTuple):
    """Text after the end of a bar."""

    end: float
    row: float
    text: str


def chart(traces: Sequence[Any], xaxis: dict[str, Any], yaxis: dict[str, Any], **layout: Any) -> go.Figure:
    """A figure with one pair of axes, in the look that they all share."""
    return go.Figure(traces, {**LAYOUT, "xaxis": AXIS | xaxis, "yaxis": AXIS | yaxis}).update_layout(layout)


def bar_figure(
    traces: Sequence[Any], names: Sequence[str], title: str, labels: Sequence[Label], row_px: int = 40, reach: float = 0
) -> go.Figure:
    """Horizontal bars, with a row for each name from the top down. The margin holds what a label needs beyond them.

    The axis ends at the farthest label, or at `reach` if that is farther.
    """
    rows, reach = max(len(names), 2), max(reach, *(label.end for label in labels))
    text = go.Scatter(mode="text", textposition="middle right", cliponaxis=False, hoverinfo="skip")
    text.x, text.y = [label.end for label in labels], [label.row for label in labels]
    text.text = [f"  {label.text}" for label in labels]
    beyond = max(CHARACTER_PX * (len(x.text) + 2) - LEAST_PLOT_PX * (1 - x.end / reach) for x in labels)
    xaxis, yaxis = {"title": title, "range": (0, 1.001 * reach)}, row_axis(names)
    row_px = max(row_px, *(18 + 16 * tick.count("<br>") for tick in yaxis["ticktext"]))
    yaxis["range"] = rows - 0.5, -0.5
    return chart([*traces, text], xaxis, yaxis, height=60 + row_px * rows, margin_r=max(8, beyond))


def timing_figure(report: Comparison) -> go.Figure:
    rows = [result for result in timed_rows(report) if result.timing.latency_ms is not None]
    times = [result.timing.latency_ms or 0.0 for result in rows]
    spans = [result.timing.latency_interval_ms or (time, time) for result, time in zip(rows, times, strict=True)]
    labels = [Label(spans[place][1], place, _label(result, brief=True)) for place, result in enumerate(rows)]
    on_device = {place: ms for place, result in enumerate(rows) if (ms := result.timing.device_ms) is not None}
    bars = go.Bar(x=times, y=list(range(len(rows))), width=0.6, hovertext=list(map(_label, rows)), **BARS)
    bars.error_x = {**whiskers(times, spans), "thickness": 1.5}
    bars.marker = {
        "color": [colour(result.name) for result in rows],
        "opacity": [1.0 if result.timing.rounds_ms else 0.55 for result in rows],
        "pattern": {"shape": ["" if result.kept_parity else "x" for result in rows]},
    }
    rounds = go.Scatter(mode="markers", marker={"size": 4, "color": "#8c939d"}, hoverinfo="skip", cliponaxis=False)
    rounds.x = [time for result in rows for time in result.timing.rounds_ms]
    rounds.y = [place + 0.39 for place, result in enumerate(rows) for _ in result.timing.rounds_ms]
    device = go.Scatter(x=list(on_device.values()), y=[place - 0.3 for place in on_device], mode="markers")
    device.update(marker={"symbol": "diamond", "size": 8, "color": INK}, hoverinfo="text", cliponaxis=False)
    device.hovertext = [f"{duration(ms)} between CUDA events" for ms in on_device.values()]
    names, title = [result.title for result in rows], "Milliseconds per batch (shorter is faster)"
    return bar_figure([bars, rounds, device], names, title, labels, reach=max(rounds.x, default=0))


def budget_figure(report: Comparison) -> go.Figure:
    """Each variant's p95, and the budget as a line."""
    budget_ms, rows = report.budget_ms or 0, [(r, r.timing.budget) for r in report if r.timing.budget]
    times = [budget.p95_ms or 0 for _, budget in rows]
    texts = [f"{duration(budget.p95_ms)} · {BUDGET_ANSWERS[budget.answer]}" for _, budget in rows]
    bars = go.Bar(x=times, y=list(range(len(rows))), width=0.6, hovertext=texts, **BARS)
    bars.marker.color = [colour(result.name) for result, _ in rows]
    bars.marker.pattern.shape = ["" if result.kept_parity else "x" for result, _ in rows]
    names, labels = [result.title for result, _ in rows], [*map(Label, times, bars.y, texts)]
    figure = bar_figure([bars], names, "p95 in milliseconds (shorter is faster)", labels, 32, 1.05 * budget_ms)
    figure.add_shape(type="line", x0=budget_ms, x1=budget_ms, yref="paper", y0=0, y1=1, line=LIMIT_LINE)
    side = "left" if budget_ms < max(times) / 2 else "right"
    label = {"text": f"budget: {budget_ms:g} ms", "x": budget_ms, "xanchor": side, **ABOVE_THE_PLOT}
    return figure.update_layout(annotations=[label], margin_t=24, height=figure.layout.height + 16)


def heat_figure(parity: Parity, which: int = 0, lossy: bool = False) -> go.Figure:
    """Blue is within the tolerance, and orange to red is over it. A lossy variant is not held to one."""
    assert parity.tolerance
    heat = parity.heat_maps[which]
    tokens, errors = [plain(token) for token in heat.tokens], heat.errors
    kept = [(), *parity.kept_in_float, *[()] * len(errors)][: len(errors)]
    names = [layer_name(row) + f" ({len(matmuls)} in float)" * bool(matmuls) for row, matmuls in enumerate(kept)]
    notes = [f"<br>in float: {'; '.join(map(plain, matmuls))}" * bool(matmuls) for matmuls in kept]
    trace = go.Heatmap(ygap=1, hovertemplate="%{text}<extra></extra>")
    amounts = [["not finite" if error is None else f"{error:.1e}" for error in layer] for layer in errors]
    trace.text = [
        [f"{token} · {name} · {amount}{note}" for token, amount in zip(tokens, layer, strict=True)]
        for name, note, layer in zip(names, notes, amounts, strict=True)
    ]
    trace.colorbar = {"thickness": 12, "outlinewidth": 0, "ypad": 0}
    if lossy:
        trace.z = [[1.0 if error is None else min(error, 1.0) for error in layer] for layer in errors]
        trace.update(zmin=0, colorscale=HEAT, colorbar_tickformat=".2~%")
    else:
        limit = _power(parity.tolerance)
        edge = min(0.99, 1 - limit / LEAST_ERROR)
        marks: dict[Any, str] = {power: f"1e{power}" for power in (-8, -6, -4, -2) if abs(power - limit) > 0.7}
        marks |= {limit: "tolerance", 0: "1"}
        trace.z = [[_power(error) for error in layer] for layer in errors]
        blues = [(0, "rgba(33, 113, 181, 0.06)"), (edge * 0.35, "rgba(33, 113, 181, 0.28)"), (edge, "#2171b5")]
        trace.update(zmin=LEAST_ERROR, zmax=0, colorscale=[*blues, (edge, "#fdb863"), (1, "#c5161d")])
        trace.colorbar.update(tickvals=[*marks], ticktext=[*marks.values()])
    xaxis = {"tickangle": -60, "showgrid": False, "tickfont": {"size": 11}}
    xaxis |= {"tickvals": list(range(len(tokens))), "ticktext": tokens, "ticklabeloverflow": "allow"}
    width = 240 + TOKEN_PX * len(tokens) if len(tokens) > FITTING_TOKENS else None
    return chart([trace], xaxis, row_axis(names), height=100 + 20 * max(len(names), 7), width=width)


def layer_name(row: int) -> str:
    """Of a row in a heat map."""
    return f"layer {row - 1}" if row else "embeddings"


def overlay_figure(first: Comparison, second: Comparison) -> go.Figure:
    """In inputs a second, which runs at two batch sizes share. The second run's bars are striped."""
    runs = [
        {r.name: _with_throughput(run, r) for r in timed_rows(run) if r.timing.latency_ms} for run in (first, second)
    ]
    names, traces, labels = list(runs[0] | runs[1]), [], list[Label]()
    for letter, run in zip("AB", runs, strict=True):
        texts = [f"{letter}: {number(r.timing.throughput or 0)}/s" + _after_time(r, brief=True) for r in run.values()]
        bars = go.Bar(hovertext=list(map(_label, run.values())), width=0.36, **BARS)
        bars.x = [result.timing.throughput for result in run.values()]
        bars.y = [names.index(name) + (0.2 if letter == "B" else -0.2) for name in run]
        pattern = {"shape": "/" * (letter == "B"), "fillmode": "overlay", "fgcolor": "#fff", "fgopacity": 0.55}
        bars.marker = {"color": list(map(colour, run)), "pattern": pattern}
        traces.append(bars)
        labels += map(Label, bars.x, bars.y, texts)
    figure = bar_figure(traces, [*map(title_of, names)], "Inputs a second (longer is faster)", labels, row_px=50)
    return figure.update_layout(barmode="overlay")


def row_axis(names: Sequence[str]) -> dict[str, Any]:
    ticks = [wrapped(name, NAME_CHARACTERS) for name in names]
    return {"tickvals": list(range(len(names))), "ticktext": ticks, "ticklabelstandoff": 6, "showgrid": False}


def wrapped(text: str, width: int) -> str:
    return "<br>".join(map(plain, textwrap.wrap(text, width)))


def whiskers(values: Sequence[float], spans: Sequence[Sequence[float]]) -> dict[str, list[float]]:
    return {
        "array": [high - value for value, (_, high) in zip(values, spans, strict=True)],
        "arrayminus": [value - low for value, (low, _) in zip(values, spans, strict=True)],
    }


def _with_throughput(report: Comparison, result: Result) -> Result:
    """A report may have been saved without it."""
    rows = report.inputs.count / report.inputs.batches
    return result.updated(throughput=result.timing.throughput or 1e3 * rows / (result.timing.latency_ms or math.inf))


def _label(result: Result, brief: bool = False) -> str:
    return duration(result.timing.latency_ms) + _after_time(result, brief)


def _after_time(result: Result, brief: bool) -> str:
    """A brief one leaves the interval to the table."""
    speed = "" if result.name == BASELINE else phrases.speed(result)
    if brief:
        in_noise = f"{result.timing.speedup or 1:.2f}×, {phrases.IN_NOISE}"
        speed = speed.partition(" (")[0].replace(phrases.NO_DIFFERENCE, in_noise)
    return "".join(f" · {part}" for part in (speed, status(result) * (result.status != "match")) if part)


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
    axis = {"showgrid": False, "tickformat": ","}
    xaxis = {**axis, "title": "Segments, longest first", "range": (0, count)}
    yaxis = {**axis, "title": {"text": "Rows", "standoff": 8}, "ticksuffix": " ", "range": (0, longest)}
    return chart([real, padding], xaxis, yaxis, height=170, hovermode="x")


def bandwidth_figure(report: OperatorRun) -> go.Figure:
    results = [result for result in (*report.results, *report.floors[:1]) if result.timing.latency_ms]
    rates = [report.bandwidth(result) for result in results]
    labels = [
        f"{bandwidth_text(rate)} · {duration(result.timing.latency_ms)}"
        + f" · {status(result)}" * (result.status != "match")
        for result, rate in zip(results, rates, strict=True)
    ]
    bars = go.Bar(x=rates, y=list(range(len(results))), width=0.6, hovertext=labels, **BARS)
    bars.marker.color = [_OURS, *[_PEER] * (len(results) - 2), _COPY]
    bars.marker.pattern.shape = ["" if result.status == "match" else "x" for result in results]
    title = "GB/s of real inputs and outputs (longer is faster)"
    return bar_figure([bars], [result.name for result in results], title, [*map(Label, rates, bars.y, labels)])
