"""The workbench panel. Its callbacks only enqueue, so the notebook stays usable during a run."""

import os
import threading
import time
from collections.abc import Callable
from importlib import resources

import ipywidgets as widgets
import torch

from workbench.errors import explain
from workbench.measure.environment import hardware
from workbench.models.devices import choose_device
from workbench.models.loading import ModelLike, config_of, load
from workbench.study.catalog import check
from workbench.study.compare import compare
from workbench.study.report import Report
from workbench.study.run import Progress
from workbench.ui.controls import SUGGESTIONS, Controls
from workbench.ui.parts import Text, row, show, styled
from workbench.ui.results import Results
from workbench.ui.worker import Worker

REDRAW_S = 1.5
SETTLE_S = 0.4  # after a redraw: the browser may share this CPU, and must finish before the next measurement


class Workbench(widgets.VBox):
    """Pick a model, run its optimizations, and watch parity and timing fill in. `report` holds the last run's."""

    def __init__(self, model: "ModelLike | None" = None) -> None:
        self.report: Report | None = None
        self._worker, self._stopping = Worker(), threading.Event()
        self._loaded: dict[str, ModelLike] = {}  # a model that came as an object, by the name that the box shows
        self._checked: str | None = None
        self._last_draw = 0.0
        if model is None or isinstance(model, str | os.PathLike):
            name = os.fspath(model or next(iter(SUGGESTIONS.values())))
        else:
            subject = load(model)
            name = f"{subject.name} (loaded)"
            self._loaded[name] = subject

        self._controls, self._results = Controls(name), Results(self._enqueue)
        if self._loaded:
            self._controls.device.value = str(subject.device)
        self._hardware, self._status, self._error = Text("wb-muted"), Text("wb-status"), Text("wb-error")
        self._run_button = widgets.Button(description="Run", icon="play", button_style="primary")
        self._stop_button = widgets.Button(description="Stop", icon="stop", disabled=True)
        self._progress = widgets.FloatProgress(max=1)
        show(self._progress, False)
        css = resources.files(__package__).joinpath("panel.css").read_text()
        super().__init__(
            [
                styled(widgets.HTML(f"<style>{css}</style>"), "wb-style"),
                row(Text("wb-title", text="Optimization workbench"), self._hardware),
                self._controls,
                row(self._run_button, self._stop_button, self._progress, self._status),
                self._error,
                self._results,
            ]
        )
        styled(self, "wb-panel", "wb-stack", "mathjax_ignore", "tex2jax_ignore")

        self._run_button.on_click(self._start)
        self._stop_button.on_click(self._stop)
        self._controls.model.observe(lambda _: self._enqueue(self._check), "value")
        self._controls.device.observe(self._name_hardware, "value")
        self._name_hardware()
        self._enqueue(self._check)

    def __repr__(self) -> str:
        return "Workbench (run this cell in JupyterLab to see the panel)"

    def _name_hardware(self, _: object = None) -> None:
        device = choose_device(self._controls.device.value)
        why = "These" if torch.cuda.is_available() else "No GPU here, so these"
        self._hardware.say(hardware(device) + (f". {why} are CPU times." if device.type == "cpu" else ""))

    def _start(self, _: object) -> None:
        if self._run_button.disabled:  # a second click was already on its way
            return
        self._run_button.disabled, self._stop_button.disabled = True, False
        self._stopping.clear()
        self._progress.value = 0
        show(self._progress, True)
        self._status.say("Starting")
        self._enqueue(self._run)

    def _stop(self, _: object) -> None:
        if self._run_button.disabled:
            self._stopping.set()
            self._stop_button.disabled = True
            self._status.say("Stopping after this measurement")

    def _enqueue(self, job: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                job()
            except Exception as error:
                self._error.say(explain(error))

        self._worker.submit(guarded)

    def _check(self) -> ModelLike:
        """Show which optimizations support the model in the box, and return that model."""
        name = self._controls.model.value
        model, cards = self._loaded.get(name, name), self._controls.cards
        if name != self._checked:
            self._checked = None
            self._error.say("")
            for card in cards.values():
                card.tell("Reading the model's config…")
            try:
                config, task = config_of(model)
            except Exception:
                for card in cards.values():
                    card.tell("Waiting for a model that can be read.")
                raise
            for optimization, support in check(model if name in self._loaded else config).items():
                cards[optimization].tell(support)
            self._controls.adapt(task)
            self._checked = name
        return model

    def _run(self) -> None:
        start, ending = time.perf_counter(), ""
        try:
            self._error.say("")
            model, arguments = self._check(), self._controls.arguments()
            self._results.draw(None)
            self.report = compare(model, **arguments, watch=self._watch, stop=self._stopping)
            self._results.draw(self.report)
            ending = f"{'Finished in' if self.report.complete else 'Stopped after'} {time.perf_counter() - start:.0f} s"
        finally:
            self._status.say(ending)
            show(self._progress, False)
            self._run_button.disabled, self._stop_button.disabled = False, True

    def _watch(self, progress: Progress) -> None:
        self._progress.value = progress.fraction
        if not self._stopping.is_set():
            self._status.say(progress.message)
        if progress.report:
            self.report = progress.report
            timing = progress.report.results[0].rounds_ms
            if not timing or time.perf_counter() - self._last_draw > REDRAW_S:
                self._results.draw(progress.report)
                self._stopping.wait(SETTLE_S)
                self._last_draw = time.perf_counter()
