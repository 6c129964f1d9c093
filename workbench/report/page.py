"""A run outside the panel: as one HTML page that needs no network, and as a notebook cell's outputs."""

import json
from collections.abc import Iterator
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from workbench.records import Comparison, Result, Sweep
from workbench.report import sections, sweep_figure, views
from workbench.report.identity import Run
from workbench.report.sections import Section


def as_page(run: Run) -> str:
    """plotly's script is inside it."""
    shown = _sections(run, sections.compared(run) if isinstance(run, Comparison) else [], takes_clicks=True)
    shown += [Section("code", "Code", html=views.html().code(run))] * bool(getattr(run, "code", ""))
    shown += sections.files(run) if isinstance(run, Comparison) else []
    values: dict[str, Any] = {"style": Markup(views.style()), "script": Markup(get_plotlyjs()), "chart": _chart}
    values["curves"] = _all_curves(run) if isinstance(run, Sweep) and run.points else None
    return views.templates().get_template("page.html.j2").render(run=run, sections=shown, **values)


def as_outputs(run: Run) -> Iterator[dict[str, Any]]:
    """MIME bundles. They leave out the differences of a variant that matches, unless it has recordings to show."""
    compared = sections.compared(run) if isinstance(run, Comparison) else []
    html, text = Markup("<style>{}</style>").format(Markup(views.style())), repr(run)
    for section in _sections(run, [result for result in compared if result.status != "match" or result.recordings]):
        html += views.html().heading(section)
        if section.figure:
            yield {"text/html": str(views.html().cell(html)), "text/plain": text}
            # Not "responsive": such a figure takes its box's height, and a cell's box has none after it was hidden.
            figure = json.loads(section.figure.to_json()) | {"config": {"displayModeBar": False}}
            yield {"application/vnd.plotly.v1+json": figure, "text/plain": ""}
            html, text = Markup(), ""
        html += Markup(section.html)
    if html:
        yield {"text/html": str(views.html().cell(html)), "text/plain": text}


def _sections(run: Run, compared: list[Result], takes_clicks: bool = False) -> list[Section]:
    if not isinstance(run, Comparison | Sweep):
        return sections.main(run)
    if isinstance(run, Sweep):
        return sections.verdict(run) + sections.sweep(run, None, takes_clicks)
    found = sections.verdict(run) + sections.overview(run)
    for result in compared:
        found.append(Section("differences", html=views.html("changes").title(result)))
        found += sections.changes(run, result) + sections.heat(result) + sections.worst(result)
    return found + sections.profiles(run)


def _all_curves(curves: Sweep) -> dict[str, Any]:
    """What a click on each cell of the map draws. Many cells share a line or an axis, so each of those stands once."""
    parts: dict[str, int] = {}

    def number(part: Any) -> int:
        return parts.setdefault(json.dumps(part), len(parts))

    def cell(shape: sweep_figure.Values) -> dict[str, Any]:
        lines, axes = sweep_figure.curves_through(curves, shape)
        return {"lines": list(map(number, lines)), "axes": {name: number(axis) for name, axis in axes.items()}}

    return {"cells": [list(map(cell, row)) for row in sweep_figure.map_cells(curves)], "parts": list(parts)}


def _chart(figure: go.Figure) -> Markup:
    settings = {"displayModeBar": False, "responsive": True}
    return Markup(figure.to_html(config=settings, include_plotlyjs=False, full_html=False))
