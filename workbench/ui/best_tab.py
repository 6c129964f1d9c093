"""The "Find the best" tab: `optimize` for a goal and a quality limit, then its winner's folder and capacity."""

from contextlib import suppress
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.errors import BadArgument, WorkbenchError
from workbench.hub.checkpoints import weights_of
from workbench.report import sections
from workbench.report.api import Capacity, Curves, Report
from workbench.runs.capacity import capacity
from workbench.runs.model_choice import check_alike
from workbench.runs.optimize import optimize
from workbench.runs.optimized import Optimized
from workbench.runs.work import Progress
from workbench.ui.fields import Number
from workbench.ui.parts import Reveal, Text, explained, row, show, styled
from workbench.ui.picker import download_telling
from workbench.ui.results import Results, Sections
from workbench.ui.saving import SaveWinner
from workbench.ui.tab import ModelTab, Shared

_GOALS = {"Throughput: many inputs at once": "throughput", "Latency: one input at a time": "latency"}
_ABOUT = "This tries every variant that suits this machine, and picks the fastest within the quality limit."
_ABOUT_LOAD = "Runs the winner's folder under random requests, drawn from these inputs, for about a minute and a half"


class BestTab(ModelTab):
    """`best` stays until another search has reached its end, so a stopped one never costs an unsaved winner."""

    uses = frozenset({"inputs", "labels", "sample", "generate", "chat_template", "device", "dtype", "max_drop"})
    uses |= {"models", "threads"}
    keeps_until_complete = True

    def __init__(self, shared: Shared) -> None:
        self.best: Optimized | None = None
        self._inputs: Any = None  # that `best` was found on
        self._capacity: Capacity | None = None
        self._goal = styled(widgets.Dropdown(options=_GOALS, description="Goal"), "wb-field", "wb-wide")
        form = styled(row(self._goal, Text("wb-muted", "wb-wide", text=_ABOUT, explains=True)), "wb-bottom")
        self._saving, self._load = SaveWinner(shared.worker), Sections()
        self._budget = Number("p95 budget (ms)", "", "a number above 0, such as 50", lambda n: n > 0, "ms")
        self._budget.value = "50"
        ask = widgets.Button(description="How many requests a second?", icon="tachometer", tooltip=_ABOUT_LOAD)
        self._reveal_load = Reveal()
        asking = row(explained(self._budget, "p95"), styled(ask, "wb-fitted"), self._reveal_load)
        self._asking = styled(asking, "wb-bottom", "wb-capacity")
        self._actions = styled(widgets.VBox([self._saving, self._asking, self._load]), "wb-stack", "wb-actions")
        super().__init__(shared, form, Results(shared.painter, self._actions))
        ask.on_click(lambda _: self.start(self._measure_capacity))
        styled(self, "wb-best")
        self.follow(self._goal)
        show(self._actions, False)

    def own_arguments(self) -> dict[str, Any]:
        picker, others = self.shared.controls.picker, self.shared.controls.more_models.names
        if others:  # so that a model of another task is refused before any download
            check_alike([picker.loaded.get(picker.box.value, picker.box.value), *others], has_labels=True)
        return {"goal": self._goal.value, "others": others}

    def work(self) -> None:
        self.run_with(self._optimize)

    def draw(self, result: Report | Curves | None) -> None:
        super().draw(result)
        show(self._actions, self.best and result is self.best.report and result.complete)

    def forget(self) -> None:
        """Let go of the winner's model."""
        self.best = self._inputs = None
        self._saving.offer(None)
        show(self._asking, False)

    def _optimize(self, first: Any, others: list[str], **arguments: Any) -> Report:
        for name in others:
            with suppress(WorkbenchError):  # the run tries again, and gives the cause in that model's row
                if missing := weights_of(name).missing:
                    download_telling(name, missing, self.tell, self.stopping)
        best = optimize([first, *others], **arguments)
        if best.report.complete or not self.best:
            self.best, self._inputs, self._capacity = best, arguments["inputs"], None
            self._saving.offer(best)
            self._draw_capacity(None)
            show(self._asking, True)
        return best.report

    def _measure_capacity(self) -> None:
        def watch(progress: Progress) -> None:
            self.tell(progress.message, progress.fraction)
            if progress.capacity:
                self.redraw(partial(self._draw_capacity, progress.capacity))

        if not (budget := self._budget.number()):
            raise BadArgument("Type a p95 budget: the milliseconds within which 95% of requests must be answered.")
        if not self.best:
            return
        self._reveal_load.send("now")
        try:
            found = capacity(self.best, self._inputs, p95_ms=budget, watch=watch, stop=self.stopping)
            if found.complete or found.failure or found.requests_per_s:
                self._capacity = found
                self.add_to_runs(found)
        finally:
            self._draw_capacity(self._capacity)

    def _draw_capacity(self, found: Capacity | None) -> None:
        self.paint(partial(self._load.draw, sections.main(found) if found else []))
