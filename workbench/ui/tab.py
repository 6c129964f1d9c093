"""What every tab of the panel has: a form, Run and Stop, and results. Callbacks only enqueue."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.measure.environment import wait_for_lock
from workbench.report.api import AnyRun, Curves, Report
from workbench.runs.memory import Cached, ModelCache
from workbench.runs.work import Progress
from workbench.ui.controls import FIELDS, Controls
from workbench.ui.fields import Threads
from workbench.ui.parts import Reveal, Text, guarded, row, show, styled, toggle
from workbench.ui.run_list import RunList
from workbench.ui.worker import Worker
from workbench.units import counted

REDRAW_S = 1.5
SETTLE_S = 0.4  # after a redraw: the browser may share this CPU, and must finish before the next measurement
SLIP_S = 2.0  # a run that is stopped so soon was a slip, and never takes the last result's place


class Tab(widgets.VBox):
    """A subclass gives `work`. That runs on the worker thread, alone in the process.

    Results and errors each belong to a `state` of the fields. In any other, the results are dimmed and the error goes.
    """

    keeps_until_complete = False  # whether the last result stays even if a stopped run has findings
    threads: Threads  # for `replacing`: the field that a retry on a busy machine lowers

    def __init__(self, shared: "Shared", form: widgets.Widget, results: widgets.Widget) -> None:
        self.shared, self.stopping, self._last_draw = shared, threading.Event(), 0.0
        self.add_to_runs = shared.listing()
        self._status, self._error = Text("wb-status"), Text("wb-error")
        self._run_button = widgets.Button(description="Run", icon="play", button_style="primary")
        self._stop_button = widgets.Button(description="Stop", icon="stop", disabled=True)
        self._progress = widgets.FloatProgress(max=1)
        show(self._progress, False)
        self._retry = styled(widgets.Button(icon="refresh", button_style="warning"), "wb-fitted")
        show(self._retry, False)
        self._reveal = Reveal()
        buttons = row(self._run_button, self._stop_button, self._retry, self._progress, self._status, self._reveal)
        self._stale = Text("wb-stale")
        self._followed: list[widgets.Widget] = []
        self._measured_on: object = None
        self._failed_on: object = None
        self._replace: Callable[[], None] | None = None  # while a run has nothing to show yet
        self._last: tuple[Any, object] | None = None  # the result that stood at the end of a run, and its state
        self._started, self._is_slip, self._is_put_back = 0.0, False, False
        self._shown = styled(widgets.VBox([self._stale, results]), "wb-stack")
        super().__init__([form, styled(buttons, "wb-run"), self._error, self._shown])
        styled(self, "wb-stack", "wb-tab")
        self._run_button.on_click(lambda _: self.start(self.work))
        self._stop_button.on_click(self._stop)
        self._retry.on_click(self._run_on_fewer_threads)

    def work(self) -> None:
        """Measure and draw, and return soon after `stopping` is set. An error is shown as a sentence."""
        raise NotImplementedError

    def draw(self, result: Any) -> None:
        """For `replacing`: show a result, whole or so far. None shows nothing."""
        raise NotImplementedError

    def has_findings(self, stopped: Any) -> bool:
        """For `replacing`: whether this result of a stopped run is worth keeping."""
        raise NotImplementedError

    def follow(self, *fields: widgets.Widget) -> None:
        """Make the tab's own fields a part of its state."""
        self._followed += fields
        for own in fields:
            own.observe(self.mark_stale, "value")

    def state(self) -> object:
        return [own.value for own in self._followed]

    def enqueue(self, job: Callable[[], object]) -> None:
        """An error, or a call of `sys.exit`, becomes a sentence."""
        self.shared.worker.submit(partial(guarded, job, self._fail))

    def _fail(self, message: str) -> None:
        self._failed_on = self.state()
        self._error.say(message)

    def replacing(self, run: Callable[[], Any], state: object) -> None:
        """Draw what `run` returns, and list it in Runs. The last result stays until `run` first calls `redraw`.

        It comes back if `run` fails, or is stopped at once or before it has found anything.
        """

        def replace() -> None:
            self.draw(None)
            self.mark_fresh(state)

        self._replace = replace
        self.mark_stale()
        try:
            found = run()
            is_worth_it = found.complete or (not self._is_slip and self.has_findings(found))
            may_replace = found.complete if self.keeps_until_complete else is_worth_it
            self._is_put_back = self._last is not None and not may_replace
            if not self._is_put_back:
                self._take_over()
                self._last = found, state
        finally:
            self._replace = None
            if self._last:
                self.draw(self._last[0])
                self.mark_fresh(self._last[1])
                self._retry.description = f"Run again on {counted(self.threads.fewer, 'thread')}"
                show(self._retry, self._last[0].starved)
        if is_worth_it:
            self.add_to_runs(found)

    def mark_fresh(self, state: object) -> None:
        self._measured_on = state
        self.mark_stale()

    def mark_stale(self, _: object = None) -> None:
        state, note = self.state(), ""
        if self._measured_on is not None and self._replace:
            note = "These are the last run's results. They stay until the first new ones arrive."
        elif self._measured_on not in (None, state):
            note = "⚠ A setting has changed since these results were measured. Run again to update them."
        self._stale.say(note)
        toggle(self._shown, "wb-dimmed", note)
        if state != self._failed_on:
            self._error.say("")

    def tell(self, message: str, fraction: float) -> None:
        self._progress.value = fraction
        if not self.stopping.is_set():
            self._status.say(message)

    def redraw(self, draw: Callable[[], object], at_once: bool = False) -> None:
        """Draw between two measurements, unless the last drawing is still fresh."""
        if self._take_over() or at_once or time.perf_counter() - self._last_draw > REDRAW_S:
            draw()
            self.stopping.wait(SETTLE_S)
            self._last_draw = time.perf_counter()

    def _take_over(self) -> bool:
        replace, self._replace = self._replace, None
        if replace:
            replace()
            self.reveal()
        return bool(replace)

    def reveal(self) -> None:
        """Scroll the results into view."""
        styled(self._shown, "wb-filled")  # panel.css gives it the window's height, so there is room to scroll
        self._reveal.send("now")

    def start(self, work: Callable[[], None]) -> None:
        """As Run does: with progress, and until Stop."""
        if self._run_button.disabled:  # a second click was already on its way
            return
        self._run_button.disabled, self._stop_button.disabled = True, False
        self.stopping.clear()
        self.add_to_runs = self.shared.listing()
        self._started, self._is_slip, self._is_put_back = time.perf_counter(), False, False
        self._progress.value = 0
        show(self._progress, True)
        show(self._retry, False)
        self._status.say("Starting")
        self.enqueue(partial(self._run, work))

    def _run_on_fewer_threads(self, _: object) -> None:
        self.threads.value = str(self.threads.fewer)
        self.start(self.work)

    def _stop(self, _: object) -> None:
        if self._run_button.disabled:
            self._is_slip = time.perf_counter() - self._started < SLIP_S
            self.stopping.set()
            self._stop_button.disabled = True
            self._status.say("Stopping after this measurement")

    def _run(self, work: Callable[[], None]) -> None:
        start, ending = time.perf_counter(), ""
        try:
            self._error.say("")
            waiting = partial(self.tell, "Waiting for another run in this kernel to end", 0.0)
            with wait_for_lock(self.stopping, waiting) as alone:
                if alone:
                    work()
            outcome = "Stopped after" if self.stopping.is_set() else "Finished in"
            ending = f"{outcome} {time.perf_counter() - start:.0f} s" + ". The last result stays." * self._is_put_back
        finally:
            self._replace = None
            self.mark_stale()
            self._status.say(ending)
            show(self._progress, False)
            self._run_button.disabled, self._stop_button.disabled = False, True


@dataclass(frozen=True)
class Shared:
    """`worker` measures and `painter` draws, so that a chart answers a click during a run."""

    worker: Worker
    controls: Controls
    painter: Worker = field(default_factory=Worker)
    cache: ModelCache = field(default_factory=ModelCache)
    runs: RunList = field(default_factory=RunList)
    shown: list[AnyRun] = field(default_factory=list)  # at most one: the run in progress, as far as it was drawn

    def __post_init__(self) -> None:
        _NEWEST[:] = [self]

    def listing(self) -> Callable[[AnyRun], None]:
        """Call this as a run starts, and what it returns with the run's result.

        Running the opening cell again hides this panel behind a new one. That one then lists the result too.
        """
        (before,) = _NEWEST

        def add(run: AnyRun) -> None:
            for shared in [self] if _NEWEST[0] is before else [self, *_NEWEST]:
                shared.painter.submit(partial(shared.runs.add, run)).result()

        return add


_NEWEST: list[Shared] = []


class ModelTab(Tab):
    """`uses` names the fields of the shared form that its run takes. The others are hidden while it is open.

    `results` draws each state of the run, on the thread that draws.
    """

    uses: Collection[str] = FIELDS

    def __init__(self, shared: Shared, form: widgets.Widget, results: Any) -> None:
        self._results, self.threads = results, shared.controls.threads
        super().__init__(shared, form, results)
        shared.controls.on_change.append(self.mark_stale)

    def own_arguments(self) -> dict[str, Any]:
        """More arguments for the run, from the tab's own fields. Raises at a mistake in one."""
        return {}

    def state(self) -> object:
        return super().state(), self.shared.controls.state(self.uses)

    def watch(self, progress: Progress) -> None:
        """Told of each step of a comparison or a search."""
        self.tell(progress.message, progress.fraction)
        if report := progress.report:
            self.redraw(partial(self.draw, report), at_once=not report.results[0].timing.rounds_ms)

    def run_with(self, run: Callable[..., Report | Curves]) -> None:
        """Call `run` with the form's model and arguments. Every field is checked before a download."""
        controls, cache = self.shared.controls, self.shared.cache
        name = controls.picker.check()
        arguments, state = controls.arguments(self.uses) | self.own_arguments(), self.state()
        model = controls.fetch(name, arguments, cache, self.tell, self.stopping)
        self.tell("Loading the model", 0.0)
        call = partial(run, Cached(model, cache), **arguments, watch=self.watch, stop=self.stopping)
        try:
            self.replacing(call, state)
        finally:
            self.shared.shown.clear()

    def has_findings(self, stopped: Report | Curves) -> bool:
        return bool(stopped.points if isinstance(stopped, Curves) else stopped.variants)

    def draw(self, result: Report | Curves | None) -> None:
        self.paint(partial(self._results.draw, result))
        self.shared.shown[:] = self.shared.shown if result is None else [result]

    def paint(self, draw: Callable[[], object]) -> None:
        """Wait for the drawing, so that it takes no time from a measurement."""
        self.shared.painter.submit(draw).result()
