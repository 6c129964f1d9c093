"""The two figures of a feasibility check: every model's time against its quality, and latency against load."""

import math
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from workbench import quality_words
from workbench.capacity_records import CapacityRun
from workbench.records import Comparison, Result, title_of
from workbench.report import capacity_words, tables
from workbench.report.figures import LIMIT_LINE, chart, plain, whiskers
from workbench.report.quality_figures import loss_span
from workbench.report.theme import INK, TEMPLATE
from workbench.report.verdict import finalists
from workbench.report.views import symbol
from workbench.units import duration, limit_text, number, size_text

_COLOURS, _HEIGHT = TEMPLATE.layout.colorway, 400
_THIN = {"thickness": 1, "width": 3}


def frontier(results: Sequence[Result]) -> list[Result]:
    """Those that no other beats in both time and quality, fastest first."""
    found, least = [], math.inf
    for result in sorted(results, key=lambda result: result.timing.latency_ms or 0):
        if result.quality and result.quality.drop < least - 1e-9:
            found.append(result)
            least = result.quality.drop
    return found


def models_figure(report: Comparison) -> go.Figure:
    """A colour for each model, and a shape for each variant."""
    rows = [result for result in report if result.quality and result.timing.latency_ms and result.entry]
    own, size = report.results[0].quality, report.inputs.batch_size
    assert own
    sign = 1 if own.lower_is_better else -1  # the way that a loss goes

    def x(result: Result) -> float:
        return (result.timing.latency_ms or 0) / size

    def y(result: Result) -> float:
        return 100 * result.quality.value if result.quality else 0

    best = frontier(rows)
    line = {"color": INK, "width": 1, "dash": "dot", "shape": "hv"}
    traces = [go.Scatter(x=[*map(x, best)], y=[*map(y, best)], mode="lines", line=line, name="best trade-offs")]
    traces[0].hoverinfo = "skip"
    for index, model in enumerate(report.models):
        mine = [(r, r.entry, r.quality) for r in rows if r.entry and r.quality and r.entry.model == model]
        if not mine:
            continue
        trace = go.Scatter(x=[x(r) for r, _, _ in mine], y=[y(r) for r, _, _ in mine], name=plain(mine[0][1].label))
        trace.update(mode="markers", hoverinfo="text", hovertext=[_about(r, size) for r, _, _ in mine])
        trace.marker = {
            "color": _COLOURS[index % len(_COLOURS)],
            "opacity": 1,
            "symbol": [symbol(entry.variant) for _, entry, _ in mine],
            "size": [18 if result is report.winner else 11 for result, _, _ in mine],
        }
        spans = [sorted(100 * (found.baseline + sign * end) for end in loss_span(r)) for r, _, found in mine]
        trace.error_y = {**whiskers(trace.y, spans), **_THIN, "color": trace.marker.color}
        traces.append(trace)
    named = dict.fromkeys(result.name for result in (*best, rows[0], *finalists(report)) if result in rows)
    labels = [
        {
            "text": plain(title_of(entry.variant)),
            "x": math.log10(x(result)),
            "y": y(result),
            "ax": 0,
            "ay": -22 - 14 * (i % 2),
        }
        for i, result in enumerate(sorted((report[name] for name in named), key=x))
        if (entry := result.entry)
    ]
    limit = (report.objective and report.objective.max_drop) or 0
    shapes, said = _limit_line(100 * (own.value + sign * limit), f"quality limit: {limit_text(limit)}" if limit else "")
    xaxis = _log_axis("Milliseconds for each input, from its raw form (left is faster)", [*map(x, rows)])
    yaxis = {"title": plain(" ".join(quality_words.heading(own))), "ticksuffix": "%"}
    yaxis |= {"autorange": "reversed"} if sign > 0 else {}
    labels = [label | {"arrowhead": 0, "arrowwidth": 1, "standoff": 9} for label in labels]
    return chart(traces, xaxis, yaxis, shapes=shapes, annotations=labels + said, showlegend=True, height=_HEIGHT)


def _about(result: Result, size: int) -> str:
    entry, quality = result.entry, result.quality
    assert entry and quality
    lines = [
        f"{entry.label} {title_of(entry.variant)}",
        f"{duration((result.timing.latency_ms or 0) / size)} for each input",
    ]
    lines += [tables.briefly(quality), f"a folder of {size_text(entry.folder_bytes or 0)}"]
    return "<br>".join(map(plain, [*lines, tables.status(result)]))


def load_figure(run: CapacityRun) -> go.Figure:
    """The p95 of each trial. An idle model's stands at a rate of 0."""
    traces, times = [], [run.p95_ms]
    for colour, layout in zip(_COLOURS, run.layouts, strict=False):
        points, name = sorted(layout.points, key=lambda point: point.requests_per_s), capacity_words.layout_name(layout)
        trace = go.Scatter(mode="markers", name=name, hoverinfo="text", cliponaxis=False)
        trace.x = [0, *(point.requests_per_s for point in points)]
        trace.y = [layout.idle_p95_ms, *(point.p95_ms for point in points)]
        shapes = ["circle-open", *("x" if point.overloaded else "circle" for point in points)]
        trace.marker = {"color": colour, "size": 8, "symbol": shapes}
        trace.hovertext = [f"one at a time<br>p95 {duration(layout.idle_p95_ms)}"] + [
            f"{number(p.requests_per_s)} a second<br>p95 {duration(p.p95_ms)}<br>median {duration(p.p50_ms)}"
            for p in points
        ]
        traces.append(trace)
        times += trace.y
        if rate := layout.requests_per_s:
            found = go.Scatter(x=[rate], y=[run.p95_ms], mode="markers", showlegend=False, hoverinfo="text")
            found.marker = {"color": colour, "size": 15, "symbol": "diamond"}
            found.hovertext = f"{number(rate)} requests a second"
            found.error_x = {**whiskers([rate], [layout.interval]), "color": colour, "thickness": 2}
            traces.append(found)
    lines, said = _limit_line(run.p95_ms, f"budget: {run.p95_ms:g} ms")
    said = [label | {"y": math.log10(run.p95_ms), "x": 0, "xanchor": "left"} for label in said]
    xaxis, yaxis = {"title": "Requests a second", "rangemode": "tozero"}, _log_axis("p95 in milliseconds", times)
    return chart(traces, xaxis, yaxis, shapes=lines, annotations=said, showlegend=True, height=_HEIGHT)


def _limit_line(y: float, text: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A dashed line across the plot, and its name. Without a name there is neither."""
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": LIMIT_LINE, "layer": "below"}
    name = {"text": text, "xref": "paper", "x": 1, "y": y, "xanchor": "right", "yanchor": "bottom", "showarrow": False}
    return ([line], [name]) if text else ([], [])


def _log_axis(title: str, values: Sequence[float]) -> dict[str, Any]:
    low, high = math.log10(min(values)) - 0.12, math.log10(max(values)) + 0.12
    ticks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high)) for step in (1, 2, 3, 5)]
    return {"title": title, "type": "log", "range": (low, high), "tickvals": ticks, "ticktext": [*map(number, ticks)]}
