"""The results: the verdict, the timing chart, the differences and the table."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.study import figures, views
from workbench.study.report import Report, Result
from workbench.ui.chart import Chart
from workbench.ui.parts import Text, row, show, styled


class Results(widgets.VBox):
    """plotly takes no locks, so only the worker thread draws; `enqueue` hands it a job."""

    def __init__(self, enqueue: Callable[[Callable[[], None]], None]) -> None:
        self._report: Report | None = None
        self._drawn: object = None
        self.verdict, self.table, self.texts = Text("wb-verdict"), widgets.HTML(), widgets.HTML()
        self.files = widgets.HTML()
        self.timing, self.heat = Chart(figures.timing_figure(), "wb-timing"), Chart(figures.heat_figure(), "wb-heat")
        self.variant = styled(widgets.ToggleButtons(), "wb-variants")
        self._timing_title, self._parity_title = Text("wb-heading"), Text("wb-heading")
        self._timing_key, self._parity_key = Text("wb-muted"), Text("wb-muted")
        timing = (self._timing_title, self._timing_key, self.timing)
        parity = (row(self._parity_title, self.variant), self._parity_key, self.heat, self.texts)
        super().__init__([self.verdict, *timing, *parity, self.table, self.files])
        styled(self, "wb-results")
        self.variant.observe(lambda _: enqueue(self._draw_parity), "value")
        self.draw(None)

    def draw(self, report: Report | None) -> None:
        self._report = report
        has_times = report and report.results[0].latency_ms is not None
        self.verdict.say(report.verdict if report and len(report.results) > 1 else "")
        self.table.value = str(views.html().results(report)) if report and has_times else ""
        self.files.value = "".join(views.html().file(result) for result in report or () if result.file)
        if report and has_times:
            figures.fill_timing(self.timing.figure, report)
            self.timing.keep()
            on_cpu = report.device == "cpu"
            self._timing_title.say(f"{'CPU' if on_cpu else 'GPU'} time")
            diamonds = "" if on_cpu else ", and diamonds the time between CUDA events"
            self._timing_key.say(f"Bars are medians, whiskers 95% intervals, dots single rounds{diamonds}.")
        else:
            self._timing_title.say("")
            self._timing_key.say("")
        self.timing.reveal(has_times)

        names = tuple(result.name for result in self._inspectable())
        if names != self.variant.options:
            current = self.variant.value
            self.variant.options = names
            self.variant.value = current if current in names else next(iter(names), None)
        show(self.variant, len(names) > 1)
        self._draw_parity()

    def _inspectable(self) -> list[Result]:
        return [result for result in self._report or () if result.parity.heat_map or result.parity.texts]

    def _draw_parity(self) -> None:
        result = next((result for result in self._inspectable() if result.name == self.variant.value), None)
        parity = result and result.parity
        if parity is self._drawn and parity:
            return
        self._drawn = parity
        self._parity_title.say("Differences from the original" if result else "")
        self.texts.value = str(views.html().texts(result)) if parity and parity.texts else ""
        if result and parity and parity.heat_map:
            figures.fill_heat(self.heat.figure, parity)
            self.heat.keep()
            self._parity_key.say(
                f"Relative error of {result.name} at each token of input {parity.heat_map.row + 1}, its worst, after "
                f"each layer. Blue is within the tolerance of {parity.tolerance:.1e}; orange and red are over it."
            )
        else:
            self._parity_key.say("")
        self.heat.reveal(parity and parity.heat_map)
