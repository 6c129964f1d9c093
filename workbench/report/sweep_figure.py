"""A sweep's figures: the map of winners, and latency and throughput along each axis through one point."""

from typing import Any

import plotly.graph_objects as go

from workbench.records import AXES, BASELINE, Point, Sweep, title_of
from workbench.report.figures import AXIS, LAYOUT, NAME_CHARACTERS, chart, plain, wrapped
from workbench.report.tables import point_cell
from workbench.report.theme import INK
from workbench.report.views import axis_value, colour, shape_name, symbol

_MEASURES = {"latency_ms": "ms per batch", "throughput": "inputs a second"}
_TITLES = ("Batch size", "Length in tokens", "Padding")
_CURVES_PX, _ROW_PX = 470, 40
Values = tuple[Any, ...]  # of some or all of the axes


def map_cells(curves: Sweep) -> list[list[Values]]:
    """The shape that each cell of the map stands for, row by row."""
    sizes, rows = sorted({shape[0] for shape in curves.planned}), sorted({shape[1:] for shape in curves.planned})
    return [[(size, *row) for size in sizes] for row in rows]


def map_figure(curves: Sweep, through: Values) -> go.Figure:
    """The cell of the point `through` is outlined."""
    shapes, points = map_cells(curves), dict[Values, Point]((point.shape, point) for point in curves)
    winners = ["", *sorted({point.winner for point in curves if point.winner})]  # the first stands for no result
    grid = [[points.get(shape) for shape in row] for row in shapes]
    bands = [((i + edge) / len(winners), _pale(name)) for i, name in enumerate(winners) for edge in (0, 1)]
    cells = go.Heatmap(showscale=False, xgap=3, ygap=3, hoverinfo="text", texttemplate="%{text}")
    cells.z = [[winners.index(point.winner or "") if point else 0 for point in row] for row in grid]
    cells.text = [[_cell(point) if point else "" for point in row] for row in grid]
    cells.hovertext = [
        ["<br>".join(plain(f"{r.title}: {point_cell(r)}") for r in p or ()) for p in row] for row in grid
    ]
    cells.update(colorscale=bands, zmin=-0.5, zmax=len(winners) - 0.5, textfont={"size": 12, "color": INK})
    sizes, rows = [axis_value(0, shape[0]) for shape in shapes[0]], [shape_name((None, *row[0][1:])) for row in shapes]
    xaxis = {"tickvals": [*range(len(sizes))], "ticktext": sizes, "range": (-0.5, len(sizes) - 0.5), "side": "top"}
    yaxis = {
        "tickvals": [*range(len(rows))],
        "ticktext": rows,
        "range": (len(rows) - 0.5, -0.5),
        "ticklabelstandoff": 6,
    }
    outlines = [
        {"type": "rect", "line": {"color": INK, "width": 2}, "x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
        for y, row in enumerate(shapes)
        for x, shape in enumerate(row)
        if shape == through
    ]
    figure = chart([cells], xaxis, yaxis, shapes=outlines, height=40 + _ROW_PX * len(rows))
    return figure.update_xaxes(showgrid=False).update_yaxes(showgrid=False)


def curves_figure(curves: Sweep, through: Values, other: Sweep | None = None) -> go.Figure:
    """The curves pass through the point `through`. Those of the `other` sweep are dashed."""
    lines, axes = curves_through(curves, through, other)
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0, "itemclick": False, "itemdoubleclick": False}
    return go.Figure(lines, {**LAYOUT, **axes, "showlegend": True, "legend": legend, "height": _CURVES_PX})


def curves_through(curves: Sweep, through: Values, other: Sweep | None = None) -> tuple[list[Any], dict[str, Any]]:
    """The traces and the axes of that figure, as plain data, which a saved page holds for every point."""
    runs = [curves, *([other] if other else [])]
    planned: list[Values] = [shape for run in runs for shape in run.planned]
    values = [sorted({shape[axis] for shape in planned} - {None}) for axis in range(len(AXES))]
    swept = [axis for axis, found in enumerate(values) if len(found) > 1] or [0]
    lines, axes, step = [], {}, 1.05 / len(swept)
    for level, (measure, unit) in enumerate(_MEASURES.items()):
        for column, axis in enumerate(swept):
            panel = str(level * len(swept) + column + 1) if level or column else ""
            for is_other, run in enumerate(runs):
                on_line = [p for p in run if all(p.shape[a] == through[a] for a in range(len(AXES)) if a != axis)]
                points, names = sorted(on_line, key=lambda point: point.shape), [BASELINE, *run.variants]
                lines += [_line(name, points, axis, measure, panel, bool(is_other)) for name in names]
            held = ",<br>".join(axis_value(a, x) for a, x in enumerate(through) if a != axis and x is not None)
            title = f"{_TITLES[axis]}{f'<br>at {held}' if held else ''}" if level else ""
            axes[f"xaxis{panel}"] = AXIS | {
                "anchor": f"y{panel}",
                "domain": (column * step, min(1, (column + 1) * step - 0.05)),
                "title": {"text": title, "font": {"size": 12}, "standoff": 6},
                "type": "linear" if axis == 2 else "log",
                "tickvals": values[axis],
                "ticktext": [f"{100 * value:.3g}%" if axis == 2 else str(value) for value in values[axis]],
            }
            axes[f"yaxis{panel}"] = AXIS | {
                "anchor": f"x{panel}",
                "domain": (0, 0.45) if level else (0.55, 1),
                "title": {"text": "" if column else unit, "font": {"size": 12}, "standoff": 4},
                "rangemode": "tozero",
            }
    return lines, axes


def _line(name: str, points: list[Point], axis: int, measure: str, panel: str, is_other: bool) -> dict[str, Any]:
    found = [(p, r) for p in points for r in p if r.name == name and r.timing.latency_ms and not r.detoured]
    title = wrapped("B: " * is_other + title_of(name), NAME_CHARACTERS)
    symbols = [symbol(name) if result.kept_parity else "x" for _, result in found] or symbol(name)
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": title,
        "showlegend": not panel,
        "xaxis": f"x{panel}",
        "yaxis": f"y{panel}",
        "x": [point.shape[axis] for point, _ in found],
        "y": [getattr(result.timing, measure) for _, result in found],
        "hoverinfo": "text",
        "hovertext": [f"{title} · {point_cell(result)}" for _, result in found],
        "line": {"color": colour(name), "width": 2, "dash": "dash" if is_other else "solid"},
        "marker": {"color": colour(name), "size": 6 if is_other else 9, "symbol": symbols},
    }


def _cell(point: Point) -> str:
    if point.winner is None:
        return "⚠ unreliable" if point.starved else "✕ the model fails"
    best = point[point.winner]
    text = "no sure gain" if best is point.results[0] else f"{best.name} {best.timing.speedup:.2f}×"
    marks = [
        f"{r.name} fell back" if r.kept_parity else f"✕ {r.name}" for r in point if r.detoured or not r.kept_parity
    ]
    return "<br>".join(map(plain, filter(None, [text, " · ".join([*marks, *["⚠ noisy"] * point.noisy])])))


def _pale(name: str) -> str:
    red, green, blue = bytes.fromhex(colour(name or BASELINE)[1:])
    return f"rgba({red}, {green}, {blue}, {0.35 if name else 0.06})"
