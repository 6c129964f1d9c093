"""What every tab of the panel has: a form, Run and Stop, and results. Callbacks only enqueue."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import ipywidgets as widgets

from workbench.measure.environment import wait_for_lock
from workbench.runs.memory import Cached, ModelCache
from workbench.ui.controls import Controls
from workbench.ui.parts import Text, guarded, row, show, styled
from workbench.ui.worker import Worker

REDRAW_S = 1.5
SETTLE_S = 0.4  # after a redraw: the browser may share this CPU, and must finish before the next measurement
T = TypeVar("T")


class Tab(widgets.VBox):
    """A subclass gives `work`. That runs on the worker thread, alone in the process."""

    def __init__(self, worker: Worker, form: widgets.Widget, results: widgets.Widget) -> None:
        self.stopping = threading.Event()
        self._worker, self._last_draw = worker, 0.0
        self._status, self._error = Text("wb-status"), Text("wb-error")
        self._run_button = widgets.Button(description="Run", icon="play", button_style="primary")
        self._stop_button = widgets.Button(description="Stop", icon="stop", disabled=True)
        self._progress = widgets.FloatProgress(max=1)
        show(self._progress, False)
        buttons = row(self._run_button, self._stop_button, self._progress, self._status)
        self._stale, self._has_results = Text("wb-stale"), False
        self._shown = styled(widgets.VBox([self._stale, results]), "wb-stack")
        super().__init__([form, buttons, self._error, self._shown])
        styled(self, "wb-stack", "wb-tab")
        self._run_button.on_click(self._start)
        self._stop_button.on_click(self._stop)

    def work(self) -> None:
        """Measure and draw, and return soon after `stopping` is set. An error is shown as a sentence."""
        raise NotImplementedError

    def enqueue(self, job: Callable[[], object]) -> None:
        self._worker.submit(partial(guarded, job, self._error))

    def mark_fresh(self) -> None:
        self._has_results = True
        self._stale.say("")
        self._shown.remove_class("wb-dimmed")

    def mark_stale(self, _: object = None) -> None:
        if self._has_results:
            self._stale.say("⚠ A setting has changed since these results were measured. Run again to update them.")
            self._shown.add_class("wb-dimmed")

    def tell(self, message: str, fraction: float) -> None:
        self._progress.value = fraction
        if not self.stopping.is_set():
            self._status.say(message)

    def redraw(self, draw: Callable[[], object], at_once: bool = False) -> None:
        """Draw between two measurements, unless the last drawing is still fresh."""
        if at_once or time.perf_counter() - self._last_draw > REDRAW_S:
            draw()
            self.stopping.wait(SETTLE_S)
            self._last_draw = time.perf_counter()

    def _start(self, _: object = None) -> None:
        if self._run_button.disabled:  # a second click was already on its way
            return
        self._run_button.disabled, self._stop_button.disabled = True, False
        self.stopping.clear()
        self._progress.value = 0
        show(self._progress, True)
        self._status.say("Starting")
        self.enqueue(self._run)

    def _stop(self, _: object) -> None:
        if self._run_button.disabled:
            self.stopping.set()
            self._stop_button.disabled = True
            self._status.say("Stopping after this measurement")

    def _run(self) -> None:
        start, ending = time.perf_counter(), ""
        try:
            self._error.say("")
            with wait_for_lock(
                self.stopping, partial(self.tell, "Waiting for another run in this kernel to end", 0.0)
            ) as alone:
                if alone:
                    self.work()
            outcome = "Stopped after" if self.stopping.is_set() else "Finished in"
            ending = f"{outcome} {time.perf_counter() - start:.0f} s"
        finally:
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


class ModelTab(Tab):
    def __init__(self, shared: Shared, form: widgets.Widget, results: widgets.Widget) -> None:
        self.shared = shared
        super().__init__(shared.worker, form, results)
        shared.controls.on_change.append(self.mark_stale)

    def run_with(self, run: Callable[..., T], clear: Callable[[], object]) -> T:
        """Call `run` with the form's model and arguments, once the old results are cleared."""
        controls = self.shared.controls
        model = controls.fetch(self.shared.cache, self.tell, self.stopping)
        arguments: dict[str, Any] = controls.arguments()
        self.mark_fresh()
        self.paint(clear)
        self.tell("Loading the model", 0.0)
        return run(Cached(model, self.shared.cache), **arguments)

    def paint(self, draw: Callable[[], object]) -> None:
        """Wait for the drawing, so that it takes no time from a measurement."""
        self.shared.painter.submit(draw).result()
