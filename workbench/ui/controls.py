"""The form: what to run, and on what."""

import threading
from collections.abc import Callable, Collection
from typing import Any

import ipywidgets as widgets

from workbench.models.devices import choose_device, device_names, dtype_name
from workbench.models.loading import ModelLike
from workbench.runs.catalog import resolve
from workbench.runs.memory import ModelCache, placement, plan_memory
from workbench.tasks import Task
from workbench.ui.cards import Cards
from workbench.ui.fields import Number, Threads, Tick
from workbench.ui.more_models import MoreModels
from workbench.ui.own_inputs import OwnInputs
from workbench.ui.parts import Keys, explained, row, show, styled, stylesheet
from workbench.ui.picked import Picked
from workbench.ui.picker import Picker
from workbench.ui.search_controls import SearchControls
from workbench.ui.worker import Worker
from workbench.variants import FLOATS

# Under the names of `compare`'s arguments; and "labels", which come with the inputs. Find the best also has "models".
FIELDS = frozenset({"optimizations", "inputs", "labels", "sample", "generate", "chat_template", "device", "dtype"})
FIELDS |= {"batch_size", "sort", "budget_ms", "max_drop", "threads"}
_TERMS = {
    "batch_size": "batch",
    "dtype": "precision",
    "threads": "thread",
    "budget_ms": "budget",
    "max_drop": "quality limit",
}


class Controls(widgets.VBox):
    """Shared by the tabs that run a model. `on_change` lists functions to call when any setting changes.

    Each tab says which of `FIELDS` it `uses`. A field that it does not use, or that does not apply to the model, is
    hidden, and is neither checked nor passed on.
    """

    def __init__(self, worker: Worker, model: "ModelLike | None") -> None:
        self.on_change: list[Callable[[], None]] = []
        self.task = Task("forward-pass", "text")
        self._model: Picked | None = None
        self._uses: Collection[str] = FIELDS
        self.more_models = MoreModels(self._changed)
        self.picker = Picker(worker, model, self._adapt, self._changed, beside=self.more_models.button)
        self.own, self.search, self.cards = OwnInputs(self._changed), SearchControls(), Cards(self._changed)
        self.device = widgets.Dropdown(options=device_names(), description="Device")
        self.dtype = widgets.Dropdown(options=["auto", *FLOATS], description="Precision")
        self.batch_size = widgets.BoundedIntText(32, min=1, max=4096, description="Batch size")
        self.budget = Number("Latency budget (ms)", "none", "a number above 0, such as 12.5", lambda n: n > 0, "ms")
        self.max_drop = Number(
            "Quality limit (%)", "", "a number from 0 to 100, such as 1.5", lambda n: 0 <= n <= 100, "%"
        )
        self.threads = Threads()
        self.sort, self.chat_template = (
            Tick("Sort by length, as an offline job can"),
            Tick("Use the chat template", True),
        )
        self.check_all = Tick("Check every input, not a sample")
        for subject in self.picker.loaded.values():
            self.device.value = str(subject.device)

        boxes = {"batch_size": self.batch_size, "device": self.device, "dtype": self.dtype}
        boxes |= {"threads": self.threads, "budget_ms": self.budget, "max_drop": self.max_drop}
        for name, term in _TERMS.items():
            explained(boxes[name], term)
        ticks = {"sort": self.sort, "chat_template": self.chat_template, "sample": self.check_all}
        self._fields = boxes | ticks
        self._ticks = styled(row(*ticks.values()), "wb-ticks")
        fields = row(*(styled(field, "wb-field") for field in (styled(self.own.source, "wb-long"), *boxes.values())))
        parts = [self.picker, self.more_models, fields, self.own, self._ticks, self.search, self.cards]
        super().__init__([stylesheet("form.css"), Keys(), *parts])
        styled(self, "wb-stack", "wb-form")
        for field in (self.device, self.dtype):
            field.observe(lambda _: self._offer_precisions(), "value")
        for field in (*self._fields.values(), *self.search.fields):
            field.observe(lambda _: self._changed(), "value")
        self.search.adapt(self.task)
        self._lay_out()
        self.picker.check_soon()

    def use(self, uses: Collection[str]) -> None:
        """Show the fields of the tab that is open. If it uses none, there is no form."""
        show(self, uses)
        if uses:
            self._uses = uses
            self.own.use_labels("labels" in uses)
            self._lay_out()

    def arguments(self, uses: Collection[str] = FIELDS) -> dict[str, Any]:
        """The fields as arguments of `compare`, less those that are left empty. Raises at the first mistake."""
        readers: dict[str, Callable[[], Any]] = {
            "inputs": lambda: self.own.inputs("labels" in uses),
            "budget_ms": self.budget.number,
            "max_drop": lambda: (percent := self.max_drop.number()) and round(percent / 100, 12),
            "threads": self.threads.count,
            "sample": lambda: "all" if self.check_all.value else None,
            "generate": lambda: self.search.settings(self.task),
            "optimizations": self.cards.chosen,
        }
        applying = self._applying(uses)
        found = {name: field.value for name, field in self._fields.items() if name in applying}
        found |= {name: read() for name, read in readers.items() if name in applying}
        filled = {name: value for name, value in found.items() if value is not None}
        return {name: None for name in ("inputs", "generate") if name in uses} | filled

    def state(self, uses: Collection[str] = FIELDS) -> object:
        """Equal for as long as these fields ask for the same run. It checks nothing."""
        values = {name: field.value for name, field in self._fields.items()}
        values |= {"optimizations": self.cards.ticked, "generate": [field.value for field in self.search.fields]}
        values |= {"inputs": self.own.state("labels" in uses), "models": self.more_models.names}
        return self.picker.state, {name: values.get(name) for name in self._applying(uses)}

    def fetch(
        self,
        name: str,
        arguments: dict[str, Any],
        cache: ModelCache,
        tell: Callable[[str, float], None],
        stop: threading.Event,
    ) -> ModelLike:
        """The model that `picker.check` named, downloaded, unless it is too large for a run with these arguments."""
        wanted = self.picker.loaded.get(name, name), arguments["device"], arguments["dtype"]
        if not cache.get(*wanted):
            plan_memory(*wanted, resolve(arguments.get("optimizations", ())))
        return self.picker.fetch(name, tell, stop)

    def _applying(self, uses: Collection[str]) -> set[str]:
        applies = {
            "generate": self.task.generates,
            "chat_template": self._model and self._model.has_chat_template,
            "sort": self.task.takes != "images",
            "sample": self.own.source.value,
            "threads": choose_device(self.device.value).type == "cpu",
            "max_drop": "optimizations" not in uses or self.cards.may_lose_quality,
        }
        return {name for name in uses if applies.get(name, True)}

    def _lay_out(self) -> None:
        applying = self._applying(self._uses)
        for name, part in (self._fields | {"generate": self.search, "optimizations": self.cards}).items():
            show(part, name in applying)
        for part in (self.more_models, self.more_models.button):
            show(part, "models" in applying)
        show(self._ticks, applying & {"sort", "chat_template", "sample"})
        self.max_drop.placeholder = "usual for the task" if "optimizations" in applying else "0: allow no loss"

    def _adapt(self, model: Picked | None) -> None:
        """Show the fields that this model's task has."""
        self._model = model
        self.cards.adapt(model)
        self._offer_precisions()
        if model:
            self.task = model.task
            self.search.adapt(self.task)
            self.own.adapt(model)

    def _offer_precisions(self) -> None:
        name = self.picker.box.value
        device, dtype = placement(self.picker.loaded.get(name, name), self.device.value, self.dtype.value)
        self.cards.offer_precisions(device.type, dtype_name(dtype))

    def _changed(self) -> None:
        self._lay_out()
        for listener in self.on_change:
            listener()
