"""The Compare tab: one model, its optimizations, and parity and timing as they are measured."""

import os
from functools import partial

from workbench.models.loading import ModelLike, config_of, load
from workbench.study.catalog import check
from workbench.study.compare import compare
from workbench.study.report import Report
from workbench.study.run import Progress
from workbench.ui.controls import SUGGESTIONS, Controls
from workbench.ui.results import Results
from workbench.ui.tab import Tab
from workbench.ui.worker import Worker


class CompareTab(Tab):
    def __init__(self, worker: Worker, model: "ModelLike | None") -> None:
        self.report: Report | None = None
        self._loaded: dict[str, ModelLike] = {}  # a model that came as an object, by the name that the box shows
        self._checked: str | None = None
        if model is None or isinstance(model, str | os.PathLike):
            name = os.fspath(model or next(iter(SUGGESTIONS.values())))
        else:
            subject = load(model)
            name = f"{subject.name} (loaded)"
            self._loaded[name] = subject

        self.controls, self._results = Controls(name), Results(self.enqueue)
        if self._loaded:
            self.controls.device.value = str(subject.device)
        super().__init__(worker, self.controls, self._results)
        self.controls.model.observe(lambda _: self.enqueue(self._check), "value")
        self.enqueue(self._check)

    def work(self) -> None:
        model, arguments = self._check(), self.controls.arguments()
        self._results.draw(None)
        self.report = compare(model, **arguments, watch=self._watch, stop=self.stopping)
        self._results.draw(self.report)

    def _check(self) -> ModelLike:
        """Show which optimizations support the model in the box, and return that model."""
        name = self.controls.model.value
        model, cards = self._loaded.get(name, name), self.controls.cards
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
            self.controls.adapt(task)
            self._checked = name
        return model

    def _watch(self, progress: Progress) -> None:
        self.tell(progress.message, progress.fraction)
        if report := progress.report:
            self.report = report
            self.redraw(partial(self._results.draw, report), at_once=not report.results[0].rounds_ms)
