"""The Compare tab: one model, its optimizations, and parity and timing as they are measured."""

from functools import partial

import ipywidgets as widgets

from workbench.study.compare import compare
from workbench.study.report import Report
from workbench.study.run import Progress
from workbench.ui.controls import Controls
from workbench.ui.results import Results
from workbench.ui.tab import Tab
from workbench.ui.worker import Worker


class CompareTab(Tab):
    def __init__(self, worker: Worker, controls: Controls) -> None:
        self.report: Report | None = None
        self._controls, self._results = controls, Results(self.enqueue)
        super().__init__(worker, widgets.Box(), self._results)

    def work(self) -> None:
        model, arguments = self._controls.fetch(self.tell, self.stopping), self._controls.arguments()
        self._results.draw(None)
        self.report = compare(model, **arguments, watch=self._watch, stop=self.stopping)
        self._results.draw(self.report)

    def _watch(self, progress: Progress) -> None:
        self.tell(progress.message, progress.fraction)
        if report := progress.report:
            self.report = report
            self.redraw(partial(self._results.draw, report), at_once=not report.results[0].rounds_ms)
