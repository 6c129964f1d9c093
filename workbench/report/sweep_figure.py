"""A sweep's figure: latency and throughput along each axis through one point, and the map of winners."""

from typing import Any

import plotly.graph_objects as go

from workbench.records import AXES, BASELINE, Point, Sweep
from workbench.report.figures import AXIS, LAYOUT, NAME_CHARACTERS, plain, wrapped
from workbench.report.tables import point_cell
from workbench.report.theme import INK
from workbench.report.views import axis_value, colour, shape_name, symbol

_MEASURES = {"latency_ms": "ms per batch", "throughput": "inputs a second"}
_TITLES = ("Batch size", "Length in tokens", "Padding")
_MAP_PANEL = len(_MEASURES) * len(AXES) + 1
_CURVES_PX, _ROW_PX = 400, 40
Values = tuple[Any, ...]  # of some or all of the axes


def sweep_figure(curves: Sweep, through: Values | None = None, other: Sweep | None = None) -> go.Figure:
    """The curves pass through the point `through`, by default that of the largest values. `other`'s are dashed."""
    through = through or max(curves.planned)
    planned: tuple[Values, ...] = curves.planned
    values = [sorted({shape[axis] for shape in planned}) for axis in range(len(AXES))]
    swept = [axis for axis, found in enumerate(values) if len(found) > 1] or [0]
    rows, step = map_rows(curves), 1.05 / len(swept)
    height = _CURVES_PX + 86 + _ROW_PX * len(rows)
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0, "itemclick": False, "itemdoubleclick": False}
    figure = go.Figure(layout={**LAYOUT, "showlegend": True, "legend": legend, "height": height + 30})
    for level, (measure, unit) in enumerate(_MEASURES.items()):
        top = 1 - level * (_CURVES_PX / 2) / height
        for column, axis in enumerate(swept):
            panel = level * len(swept) + column + 1
            for run, is_other in [(curves, False), *([(other, True)] if other else [])]:
                on_line = [p for p in run if all(p.shape[a] == through[a] for a in range(len(AXES)) if a != axis)]
                points, names = sorted(on_line, key=lambda point: point.shape), [BASELINE, *run.variants]
                figure.add_traces([_line(name, points, axis, measure, panel, is_other) for name in names])
            held = ",<br>".join(axis_value(a, x) for a, x in enumerate(through) if a != axis and x is not None)
            title = f"{_TITLES[axis]}{f'<br>at {held}' if held else ''}" if level else ""
            ticks = [f"{100 * value:.3g}%" if axis == 2 else str(value) for value in values[axis]]
            x, y = _add_axes(figure, panel)
            x.domain = column * step, min(1, (column + 1) * step - 0.05)
            x.title = {"text": title, "font": {"size": 12}, "standoff": 6}
            x.update(type="linear" if axis == 2 else "log", tickvals=values[axis], ticktext=ticks)
            y.update(domain=(top - (_CURVES_PX / 2 - 34) / height, top), rangemode="tozero")
            y.title = {"text": "" if column else unit, "font": {"size": 12}, "standoff": 4}
    _add_map(figure, curves, values[0], through, _ROW_PX * len(rows) / height)
    return figure


def map_rows(curves: Sweep) -> list[Values]:
    """The length and padding of each row of the map."""
    return sorted({shape[1:] for shape in curves.planned})


def _line(name: str, points: list[Point], axis: int, measure: str, panel: int, is_other: bool) -> go.Scatter:
    found = [(p, r) for p in points for r in p if r.name == name and r.timing.latency_ms and not r.detoured]
    title = wrapped(f"B: {name}" if is_other else name, NAME_CHARACTERS)
    line = go.Scatter(name=title, mode="lines+markers", hoverinfo="text", showlegend=panel == 1, **_on(panel))
    line.x, line.y = [point.shape[axis] for point, _ in found], [getattr(result, measure) for _, result in found]
    line.hovertext = [f"{title} · {point_cell(result)}" for _, result in found]
    symbols = [symbol(name) if result.kept_parity else "x" for _, result in found] or symbol(name)
    line.line = {"color": colour(name), "width": 2, "dash": "dash" if is_other else "solid"}
    return line.update(marker={"color": colour(name), "size": 6 if is_other else 9, "symbol": symbols})


def _add_map(figure: go.Figure, curves: Sweep, sizes: list[int], through: Values, top: float) -> None:
    rows = map_rows(curves)
    points: dict[Values, Point] = {point.shape: point for point in curves}
    winners = ["", *sorted({point.winner for point in curves if point.winner})]  # the first stands for no result
    grid = [[points.get((size, *row)) for size in sizes] for row in rows]
    bands = [((i + edge) / len(winners), _pale(name)) for i, name in enumerate(winners) for edge in (0, 1)]
    cells = go.Heatmap(showscale=False, xgap=3, ygap=3, hoverinfo="text", texttemplate="%{text}", **_on(_MAP_PANEL))
    cells.z = [[winners.index(point.winner or "") if point else 0 for point in row] for row in grid]
    cells.text = [[_cell(point) if point else "" for point in row] for row in grid]
    cells.hovertext = [["<br>".join(plain(f"{r.name}: {point_cell(r)}") for r in p or ()) for p in row] for row in grid]
    cells.update(colorscale=bands, zmin=-0.5, zmax=len(winners) - 0.5, textfont={"size": 12, "color": INK})
    figure.add_trace(cells)
    x, y = _add_axes(figure, _MAP_PANEL)
    x.update(tickvals=list(range(len(sizes))), ticktext=[axis_value(0, size) for size in sizes], showgrid=False)
    x.update(side="top", range=(-0.5, len(sizes) - 0.5), domain=(0.1, 1), automargin=False)
    y.update(tickvals=list(range(len(rows))), ticktext=[f"{shape_name((None, *row))}  " for row in rows])
    y.update(range=(len(rows) - 0.5, -0.5), domain=(0, top), showgrid=False)
    column, row = sizes.index(through[0]), rows.index(through[1:])
    corners = {"x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
    references = {"xref": f"x{_MAP_PANEL}", "yref": f"y{_MAP_PANEL}"}
    figure.layout.shapes = [{"type": "rect", "line": {"color": "#8c939d", "width": 2}, **corners, **references}]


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
    red, green, blue = bytes.fromhex(colour(name or "baseline")[1:])
    return f"rgba({red}, {green}, {blue}, {0.35 if name else 0.06})"


def _add_axes(figure: go.Figure, panel: int) -> tuple[Any, Any]:
    number = _number(panel)
    for way, other in ("xy", "yx"):
        figure.layout[f"{way}axis{number}"] = {**AXIS, "anchor": f"{other}{number}"}
    return figure.layout[f"xaxis{number}"], figure.layout[f"yaxis{number}"]


def _number(panel: int) -> str:
    return "" if panel == 1 else str(panel)


def _on(panel: int) -> dict[str, str]:
    return {"xaxis": f"x{_number(panel)}", "yaxis": f"y{_number(panel)}"}
