"""The Compare tab: one model, its optimizations, and parity and timing as they are measured."""

from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from workbench.report.api import Report
from workbench.runs.compare import compare
from workbench.runs.work import Progress
from workbench.ui.parts import show
from workbench.ui.results import Results
from workbench.ui.tab import ModelTab, Shared


class ReportTab(ModelTab):
    """A tab whose run makes a report. `on_report` gets each state of that, on the thread that draws."""

    def __init__(
        self, shared: Shared, on_report: Callable[[Report], None], form: widgets.Widget, *actions: widgets.Widget
    ) -> None:
        self._results, self._on_report = Results(shared.painter, *actions), on_report
        super().__init__(shared, form, self._results)

    def clear(self) -> None:
        self._results.draw(None)

    def draw(self, report: Report) -> None:
        self.paint(partial(self._results.draw, report))
        self.paint(partial(self._on_report, report))

    def watch(self, progress: Progress) -> None:
        self.tell(progress.message, progress.fraction)
        if report := progress.report:
            self.redraw(partial(self.draw, report), at_once=not report.results[0].rounds_ms)


class CompareTab(ReportTab):
    def __init__(self, shared: Shared, on_report: Callable[[Report], None]) -> None:
        no_form = widgets.Box()
        show(no_form, False)
        super().__init__(shared, on_report, no_form)

    def work(self) -> None:
        self.draw(self.run_with(partial(compare, watch=self.watch, stop=self.stopping), self.clear))
