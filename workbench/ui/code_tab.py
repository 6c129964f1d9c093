"""The Code tab: for any run, the lines that apply its winner and those that repeat it."""

import ipywidgets as widgets

from workbench.report import views
from workbench.ui.parts import offer, show, styled
from workbench.ui.run_list import RunList

_NONE_YET = (
    '<p class="wb-muted">After a run, this has the code that applies its winner, and the code that repeats it.</p>'
)


class CodeTab(widgets.VBox):
    def __init__(self, runs: RunList) -> None:
        self._runs, self._code = runs, widgets.HTML()
        self._whose = styled(widgets.Dropdown(description="The code of run"), "wb-field", "wb-wide")
        super().__init__([self._whose, self._code])
        styled(self, "wb-stack", "wb-tab")
        self._whose.observe(lambda _: self._draw(), "value")
        runs.on_change.append(self._follow)
        self._follow()

    def _follow(self) -> None:
        offer(self._whose, [(listed.in_one_line, listed.number) for listed in self._runs.newest_first], newest=True)
        show(self._whose, self._runs.by_number)
        self._draw()

    def _draw(self) -> None:
        listed = self._runs.by_number.get(self._whose.value)
        self._code.value = str(views.html().code(listed.run)) if listed else _NONE_YET
