"""The Compare tab: one model, its variants, and their answers and times as they are measured."""

import ipywidgets as widgets

from workbench.runs.compare import compare
from workbench.ui.results import Results
from workbench.ui.tab import ModelTab, Shared


class CompareTab(ModelTab):
    def __init__(self, shared: Shared) -> None:
        super().__init__(shared, widgets.Box(layout={"display": "none"}), Results(shared.painter))

    def work(self) -> None:
        self.run_with(compare)
