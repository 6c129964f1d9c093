"""The form: what to run, and on what."""

import math
import threading
from collections.abc import Callable
from importlib import resources
from typing import Any

import ipywidgets as widgets
from transformers import PreTrainedConfig

from workbench.errors import BadArgument
from workbench.models.devices import device_names
from workbench.models.loading import ModelLike
from workbench.models.tasks import FEATURES, Task
from workbench.study.catalog import resolve
from workbench.study.room import plan
from workbench.study.shelf import Shelf
from workbench.ui.cards import Cards
from workbench.ui.keys import Keys
from workbench.ui.own_inputs import OwnInputs
from workbench.ui.parts import row, styled
from workbench.ui.picker import Picker
from workbench.ui.search import SearchControls
from workbench.ui.worker import Worker


class Controls(widgets.VBox):
    """Shared by the Compare and Sweep tabs. `on_change` lists functions to call when any setting changes."""

    def __init__(self, worker: Worker, model: "ModelLike | None") -> None:
        self.on_change: list[Callable[[], None]] = []
        self.task: Task = FEATURES
        self.picker = Picker(worker, model, self._adapt, self._changed)
        self.own, self.search, self.cards = OwnInputs(self._changed), SearchControls(), Cards(self._changed)
        self.device = widgets.Dropdown(options=device_names(), description="Device")
        self.dtype = widgets.Dropdown(options=["auto", "float32", "float16", "bfloat16"], description="Precision")
        self.batch_size = widgets.BoundedIntText(32, min=1, max=4096, description="Batch size")
        self.budget = styled(widgets.Text(description="Latency budget (ms)", placeholder="none"), "wb-long")
        for subject in self.picker.loaded.values():
            self.device.value = str(subject.device)

        settings = (self.batch_size, self.device, self.dtype, self.budget)
        fields = row(*(styled(field, "wb-field") for field in (styled(self.own.source, "wb-long"), *settings)))
        css = resources.files(__package__).joinpath("form.css").read_text()
        style = styled(widgets.HTML(f"<style>{css}</style>"), "wb-style")
        super().__init__([style, Keys(), self.picker, fields, self.own, self.search, self.cards])
        styled(self, "wb-stack", "wb-form")
        for field in (*settings, *self.search.fields):
            field.observe(lambda _: self._changed(), "value")
        self.search.adapt(self.task)
        self.picker.check_soon()

    def fetch(self, shelf: Shelf, tell: Callable[[str, float], None], stop: threading.Event) -> ModelLike:
        """The model in the box, downloaded and ready for `compare`. Only the worker thread calls this."""
        name = self.picker.check()
        arguments = self.arguments()  # a slip in the form, or too large a model, is told before a long download
        wanted = self.picker.loaded.get(name, name), arguments["device"], arguments["dtype"]
        if not shelf.keep_only(*wanted):
            plan(*wanted, resolve(arguments["optimizations"]))
        return self.picker.fetch(name, tell, stop)

    def arguments(self) -> dict[str, Any]:
        """The form as arguments of `compare`."""
        return {
            "optimizations": self.cards.chosen(),
            "inputs": self.own.inputs(),
            "batch_size": self.batch_size.value,
            "generate": self.search.settings(self.task),
            "device": self.device.value,
            "dtype": self.dtype.value,
            **self._budget(),
            **({"sample": "all"} if self.own.check_all.value else {}),
        }

    def _budget(self) -> dict[str, float]:
        if not (text := self.budget.value.strip()):
            return {}
        try:
            budget = float(text.removesuffix("ms"))
        except ValueError:
            budget = math.nan
        if not 0 < budget < math.inf:
            raise BadArgument(f"The latency budget must be milliseconds above 0, such as 12.5, not “{text}”.")
        return {"budget_ms": budget}

    def _adapt(self, model: tuple[PreTrainedConfig, Task] | None) -> None:
        """Show the fields that this model's task has."""
        self.cards.adapt(model)
        if model:
            _, self.task = model
            self.search.adapt(self.task)
            self.own.adapt(self.task.takes)

    def _changed(self) -> None:
        for listener in self.on_change:
            listener()
