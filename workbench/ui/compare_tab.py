"""The Compare tab: one model, its optimizations, and parity and timing as they are measured."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.report.api import Report
from workbench.runs.compare import compare
from workbench.ui.results import Results
from workbench.ui.tab import ModelTab, Shared


class CompareTab(ModelTab):
    def __init__(self, shared: Shared, on_report: Callable[[Report], None]) -> None:
        super().__init__(shared, on_report, widgets.Box(layout={"display": "none"}), Results(shared.painter))

    def work(self) -> None:
        self.draw(self.run_with(compare))
