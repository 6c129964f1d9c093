"""A report or a sweep as one HTML page that needs no network: plotly's script is inside it."""

from importlib import resources
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from workbench.report import figures, verdict, views
from workbench.report.data import Comparison, Sweep
from workbench.report.sweep_figure import sweep_figure


def as_page(report: Comparison | Sweep) -> str:
    if isinstance(report, Sweep):
        chart = report.points and _chart(sweep_figure(report))
        return _render("sweep_page", report=report, summary=verdict.of_sweep(report), chart=chart)
    charts = {
        "timing": report.results[0].latency_ms is not None and _chart(figures.timing_figure(report)),
        "tradeoff": figures.tradeoffs(report) and _chart(figures.tradeoff_figure(report)),
        "heat": {r.name: _chart(figures.heat_figure(r.parity)) for r in report if r.parity.heat_map},
    }
    return _render("page", report=report, **charts)


def _render(template: str, **values: Any) -> str:
    style, script = Markup(resources.files(__package__).joinpath("results.css").read_text()), Markup(get_plotlyjs())
    return views.templates().get_template(f"{template}.html.j2").render(style=style, script=script, **values)


def _chart(figure: go.Figure) -> Markup:
    settings = {"displayModeBar": False, "responsive": True}
    return Markup(figure.to_html(config=settings, include_plotlyjs=False, full_html=False))
