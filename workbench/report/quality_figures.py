"""The figures of what speed costs: against quality, against error, and in each of int8's matmuls."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import plotly.graph_objects as go

from workbench import quality_words
from workbench.records import BASELINE, Comparison, Parity, Result
from workbench.report import figures, phrases, tables
from workbench.report.figures import CHARACTER_PX, HEAT, LEAST_ERROR, chart, plain, row_axis, whiskers, wrapped
from workbench.report.theme import INK
from workbench.report.views import colour, symbol

_HEIGHT, _PLOT_PX, _LINE_PX = 320, 250, 17
_MOST_CHARACTERS = 22  # of a name beside its point
_GUIDE = {"type": "line", "layer": "below", "line": {"color": "#8c939d", "width": 1, "dash": "dot"}}
_BASELINE_GUIDE = _GUIDE | {"xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1}


class _Point(NamedTuple):
    result: Result
    x: float
    speed: float

    @property
    def speeds(self) -> tuple[float, float]:
        return self.result.timing.speedup_interval or (self.speed, self.speed)


def has_quality_figure(report: Comparison) -> bool:
    return bool(report.objective or any(result.lossy and result.quality and result.timing.speedup for result in report))


def quality_figure(report: Comparison) -> go.Figure:
    """Speed-up against the quality lost. Before the rounds, a pale point stands at a first estimate."""
    own_ms = report.results[0].timing.latency_ms or 1.0
    qualities = [result.quality for result in report if result.quality]
    points = [
        _Point(r, 100 * r.quality.drop if r.quality else 0.0, r.timing.speedup or own_ms / r.timing.latency_ms)
        for r in report
        if r.timing.latency_ms and (r.quality or r.kept_parity)
    ]
    spans = [tuple(100 * end for end in loss_span(point.result)) for point in points]
    limits = [report.objective.max_drop] if report.objective else [each.max_drop for each in qualities]
    limit = 100 * next(filter(None, limits), 0.0)
    left, right = min(0.0, *(low for low, _ in spans)), max(1.0, limit, *(high for _, high in spans))
    left, right = left - 0.04 * (right - left), right + 0.14 * (right - left)

    trace = _markers(points, report.winner)
    trace.error_x = {**whiskers([point.x for point in points], spans), "thickness": 1, "width": 3}
    trace.hovertext = [_about(point.result) for point in points]
    lossless = [point for point, span in zip(points, spans, strict=True) if span == (0, 0)]
    sides = {point.result.name: "right" if point.x < (left + right) / 2 else "left" for point in points}
    top = _top(points)
    names = _names(lossless, top, dict.fromkeys(sides, "left"), report.winner)
    names += _names([point for point in points if point not in lossless], top, sides, report.winner, lift=15)
    over = {"type": "rect", "x0": limit, "x1": right, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    shapes = [over | {"fillcolor": figures.OVER, "opacity": 0.08, "line": {"width": 0}}, _BASELINE_GUIDE]
    shapes += [over | {"type": "line", "x1": limit, "line": figures.LIMIT_LINE}]
    said = f"quality limit: {limit:g}%" if limit else "no loss is allowed"
    names += [{"text": said, "x": limit, **figures.ABOVE_THE_PLOT}]
    title = "Quality lost"
    if qualities:
        own = qualities[0]
        against = f"Difference from the original{quality_words.by_metric(own)}"
        title = f"Loss in {own.metric} on your labels" if own.labelled else against
    xaxis = {"title": plain(title), "ticksuffix": "%", "range": (left, right)}
    room = 24 + CHARACTER_PX * max(len(_name(point)) for point in lossless or points)
    return _speed_chart(trace, xaxis, top, shapes=shapes, annotations=names, margin_l=room, yaxis_side="right")


def loss_span(result: Result) -> tuple[float, float]:
    """A lossy variant's ends at the loss "at worst", which is what the quality limit is held against."""
    if not (quality := result.quality):
        return 0, 0
    return (quality.interval[0], quality.at_worst) if result.lossy else quality.interval


def tradeoffs(report: Comparison) -> list[tuple[Result, float]]:
    """The timed variants, each with its error: for a generator, the word error rate against the original's texts."""
    errors = [(r, r.parity.word_error_rate if r.parity.texts else r.parity.max_rel) for r in report.results[1:]]
    return [(result, error) for result, error in errors if error is not None and result.timing.speedup]


def tradeoff_figure(report: Comparison) -> go.Figure:
    results, errors = zip(*tradeoffs(report), strict=True)
    by_words = bool(results[0].parity.texts)
    places = errors if by_words else [math.log10(max(error, 10.0**LEAST_ERROR)) for error in errors]
    points = [_Point(result, x, result.speedup or 0.0) for result, x in zip(results, places, strict=True)]
    trace, top, shapes = _markers(points, report.winner), _top(points), [_BASELINE_GUIDE]
    trace.hovertext = [f"{_about(result)}<br>error {error:.2g}" for result, error in tradeoffs(report)]
    xaxis: dict[str, Any]
    if by_words:
        left, right = -0.1 * max(0.05, *errors), 1.1 * max(0.05, *errors)
        xaxis = {"title": "Words that differ from the original's", "tickformat": ".0%"}
    else:
        left, right = LEAST_ERROR - 0.5, max(0, *places) + 0.5
        powers = range(LEAST_ERROR, math.ceil(right))
        xaxis = {"title": "Largest relative error", "tickvals": [*powers], "ticktext": [f"1e{p}" for p in powers]}
    sides = {point.result.name: "right" if point.x < (left + right) / 2 else "left" for point in points}
    names = _names(points, top, sides, report.winner)
    if tolerance := results[0].parity.tolerance:
        x = math.log10(tolerance)
        shapes += [_GUIDE | {"yref": "paper", "x0": x, "x1": x, "y0": 0, "y1": 1}]
        names += [{"text": "tolerance", "x": x, **figures.ABOVE_THE_PLOT}]
    return _speed_chart(trace, xaxis | {"range": (left, right)}, top, shapes=shapes, annotations=names)


def int8_shares(parity: Parity) -> list[dict[str, float]]:
    """Each matmul's share of the error that rounding all of them would give."""
    total = sum(error for layer in parity.int8_errors for error in layer.values())
    return [{name: error / total for name, error in layer.items()} for layer in parity.int8_errors] if total else []


def int8_figure(parity: Parity) -> go.Figure:
    """A cell for each matmul of each layer. Those that were kept in float are outlined."""
    shares = int8_shares(parity)
    matmuls = list(dict.fromkeys(name for layer in shares for name in layer))
    kept = {(row, name) for row, names in enumerate(parity.kept_in_float) for name in names if name in matmuls}

    def text(row: int, name: str) -> str:
        if (share := shares[row].get(name)) is None:
            return ""
        return f"<b>{share:.1%} · in float</b>" if (row, name) in kept else f"{share:.1%}"

    trace = go.Heatmap(showscale=False, zmin=0, xgap=3, ygap=3, texttemplate="%{text}", hoverinfo="skip")
    trace.z = [[layer.get(name) for name in matmuls] for layer in shares]
    trace.text = [[text(row, name) for name in matmuls] for row in range(len(shares))]
    trace.update(colorscale=HEAT, textfont={"size": 12, "color": INK})
    boxes = [(matmuls.index(name), row) for row, name in sorted(kept)]
    shapes = [{"type": "rect", "x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5} for x, y in boxes]
    xaxis: dict[str, Any] = {"tickvals": [*range(len(matmuls))], "ticktext": [wrapped(name, 14) for name in matmuls]}
    xaxis |= {"side": "top", "showgrid": False, "tickangle": 0}
    yaxis = row_axis([figures.layer_name(row + 1) for row in range(len(shares))])
    figure = chart([trace], xaxis, yaxis, shapes=shapes, height=56 + 24 * len(shares))
    return figure.update_shapes(line={"color": INK, "width": 1.5})


def _markers(points: Sequence[_Point], winner: Result | None) -> go.Scatter:
    results, speeds = [point.result for point in points], [point.speed for point in points]
    trace = go.Scatter(x=[point.x for point in points], y=speeds, mode="markers", hoverinfo="text", cliponaxis=False)
    trace.marker = {
        "size": [18 if result is winner else 12 for result in results],
        "color": [colour(result.name) for result in results],
        "symbol": [symbol(result.name) if result.kept_parity else "x" for result in results],
        "opacity": [1.0 if result.timing.speedup else 0.5 for result in results],
        "line": {"width": 0},
    }
    trace.error_y = {**whiskers(speeds, [point.speeds for point in points]), "thickness": 1, "width": 3}
    return trace


def _top(points: Sequence[_Point]) -> float:
    """Of the axis. One very wide interval is cut off, and does not flatten the rest."""
    most = 1.6 * max(point.speed for point in points)
    return 1.15 * max(1.0, *(min(point.speeds[1], most) for point in points))


def _speed_chart(trace: go.Scatter, xaxis: dict[str, Any], top: float, **layout: Any) -> go.Figure:
    yaxis = {"title": "Speed-up (higher is faster)", "ticksuffix": "× ", "tickprefix": " ", "range": (0, top)}
    return chart([trace], xaxis, yaxis, height=_HEIGHT, margin_t=24, **layout)


def _name(point: _Point) -> str:
    name = point.result.title
    name = name if len(name) <= _MOST_CHARACTERS else f"{name[: _MOST_CHARACTERS - 1]}…"
    return (
        name if point.result.name == BASELINE else f"{name} {point.speed:.1f}×{' ✕' * (not point.result.kept_parity)}"
    )


def _names(
    points: Sequence[_Point], top: float, sides: dict[str, str], winner: Result | None, lift: int = 0
) -> list[dict[str, Any]]:
    """Each point's name, `lift` pixels above it. Names that would meet move down, with a line to their point."""
    found, free = [], float(_PLOT_PX)
    for point in sorted(points, key=lambda point: -point.speed):
        height, is_left = _PLOT_PX * point.speed / top, sides[point.result.name] == "left"
        place = min(height + lift, free)
        free, text = place - _LINE_PX, plain(_name(point))
        label = {"text": f"<b>{text}</b>" if point.result is winner else text, "x": point.x, "y": point.speed}
        label |= {"ax": -16 if is_left else 16, "ay": height - place, "xanchor": "right" if is_left else "left"}
        found.append(label | {"arrowhead": 0, "arrowwidth": 1, "arrowcolor": "#8c939d", "standoff": 9})
    return found


def _about(result: Result) -> str:
    quality = result.quality
    lines = [result.title, phrases.speed(result) if result.name != BASELINE else "", tables.status(result)]
    lines += [tables.briefly(quality)] if quality and result.name != BASELINE else []
    return "<br>".join(map(plain, filter(None, lines)))
