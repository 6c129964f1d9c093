"""A report as one HTML page that needs no network: plotly's script is inside it."""

from importlib import resources

import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from workbench.report import figures, views
from workbench.report.data import Comparison


def as_page(report: Comparison) -> str:
    charts = {
        "timing": report.results[0].latency_ms is not None and _chart(figures.timing_figure(report)),
        "tradeoff": figures.tradeoffs(report) and _chart(figures.tradeoff_figure(report)),
        "heat": {r.name: _chart(figures.heat_figure(r.parity)) for r in report if r.parity.heat_map},
    }
    style, script = Markup(resources.files(__package__).joinpath("results.css").read_text()), Markup(get_plotlyjs())
    return views.templates().get_template("page.html.j2").render(report=report, style=style, script=script, **charts)


def _chart(figure: go.Figure) -> Markup:
    settings = {"displayModeBar": False, "responsive": True}
    return Markup(figure.to_html(config=settings, include_plotlyjs=False, full_html=False))
