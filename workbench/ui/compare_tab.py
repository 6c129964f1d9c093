"""The Compare tab: one model, its optimizations, and parity and timing as they are measured."""

from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from workbench.study.compare import compare
from workbench.study.report import Report
from workbench.study.run import Progress
from workbench.ui.model_tab import Bench, ModelTab
from workbench.ui.parts import show
from workbench.ui.results import Results


class CompareTab(ModelTab):
    def __init__(self, bench: Bench, on_report: Callable[[Report], None]) -> None:
        self.report: Report | None = None
        self._results, self._on_report, no_form = Results(bench.painter), on_report, widgets.Box()
        show(no_form, False)
        super().__init__(bench, no_form, self._results)

    def work(self) -> None:
        run = partial(compare, watch=self._watch, stop=self.stopping)
        self.report = report = self.run_with(run, partial(self._results.draw, None))
        self.paint(partial(self._results.draw, report))
        self.paint(partial(self._on_report, report))

    def _watch(self, progress: Progress) -> None:
        self.tell(progress.message, progress.fraction)
        if report := progress.report:
            self.report = report
            draw = partial(self.paint, partial(self._results.draw, report))
            self.redraw(draw, at_once=not report.results[0].rounds_ms)
