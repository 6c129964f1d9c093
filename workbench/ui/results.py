"""The results of a comparison: the verdict, the charts, the table, the differences and the profiles."""

import ipywidgets as widgets

from workbench.study import figures, views
from workbench.study.report import Report
from workbench.ui.chart import Chart
from workbench.ui.differences import Differences
from workbench.ui.parts import Text, styled
from workbench.ui.worker import Worker


class Results(widgets.VBox):
    """Only `painter` draws."""

    def __init__(self, painter: Worker) -> None:
        self._verdict, self._differences = Text("wb-verdict"), Differences(painter)
        self._table, self._profiles, self._files = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._timing = Chart("wb-timing")
        self._tradeoff = Chart("wb-tradeoff")
        self._timing_title, self._timing_key = Text("wb-heading"), Text("wb-muted")
        self._tradeoff_title, self._profiles_title = Text("wb-heading"), Text("wb-heading")
        super().__init__(
            [
                *(self._verdict, self._timing_title, self._timing_key, self._timing, self._table),
                *(self._differences, self._tradeoff_title, self._tradeoff, self._profiles_title, self._profiles),
                self._files,
            ]
        )
        styled(self, "wb-results")
        self.draw(None)

    def draw(self, report: Report | None) -> None:
        timed = report if report and report.results[0].latency_ms is not None else None
        self._verdict.say(report.verdict if report and len(report.results) > 1 else "")
        self._table.value = str(views.html().results(timed)) if timed else ""
        self._files.value = "".join(views.html().file(result) for result in report or () if result.file)
        on_cpu = timed and timed.device == "cpu"
        diamonds = "" if on_cpu else ", and diamonds the time between CUDA events"
        self._timing_title.say(f"{'CPU' if on_cpu else 'GPU'} time" if timed else "")
        self._timing_key.say(
            f"Bars are medians, whiskers 95% intervals, dots single rounds{diamonds}." if timed else ""
        )
        self._timing.draw(figures.timing_figure(timed) if timed else None)
        self._differences.draw(report)

        has_choice = timed and len(figures.tradeoffs(timed)) > 1
        self._tradeoff_title.say("Speed against error" if has_choice else "")
        self._tradeoff.draw(figures.tradeoff_figure(timed) if timed and has_choice else None)
        profiled = timed and timed.results[0].operators
        self._profiles_title.say("Where the time goes" if profiled else "")
        self._profiles.value = str(views.html().profiles(timed)) if profiled else ""
