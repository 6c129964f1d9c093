"""The form: what to run, and on what."""

import math
import threading
from collections.abc import Callable
from importlib import resources
from typing import Any

import ipywidgets as widgets
from transformers import PreTrainedConfig
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from workbench.errors import BadArgument
from workbench.models.devices import device_names
from workbench.models.loading import ModelLike
from workbench.optimizations.base import Support
from workbench.report import views
from workbench.runs import catalog
from workbench.runs.catalog import resolve
from workbench.runs.memory import ModelCache, plan_memory
from workbench.tasks import Task
from workbench.ui.own_inputs import OwnInputs
from workbench.ui.parts import Keys, Text, row, show, styled
from workbench.ui.picker import Picker
from workbench.ui.worker import Worker

TITLES = {
    "bettertransformer": "BetterTransformer",
    "jagged": "Jagged kernels",
    "onnx": "ONNX",
    "compile": "torch.compile",
}
ONNX_FILES = {"onnx": "same precision", "onnx:fp32": "fp32", "onnx:fp16": "fp16", "onnx:int8": "int8 (lossy)"}


class Card(widgets.Box):
    """A tick that an unsupported model took away comes back with the next model."""

    def __init__(self, name: str, *more: widgets.Widget) -> None:
        self._wanted = name in catalog.DEFAULT
        self.chosen = widgets.Checkbox(self._wanted, description=TITLES.get(name, name), indent=False)
        self.support = Text()
        accent = styled(widgets.HTML(f'<i style="background: {views.colour(name)}"></i>'), "wb-accent")
        super().__init__([accent, self.chosen, self.support, *more])
        styled(self, "wb-card")
        self.tell(None)

    def tell(self, support: Support | None) -> None:
        refused = support is not None and not support.ok
        if refused != self.chosen.disabled:
            if refused:
                self._wanted = self.chosen.value
            self.chosen.disabled, self.chosen.value = refused, self._wanted and not refused
        if support is None:
            self.support.say("Waiting for the model's config.", "muted")
        else:
            self.support.say(f"{'– Unsupported' if refused else '✓ Supported'}. {support.reason}", "muted")


class Cards(widgets.VBox):
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.files = {
            name: widgets.Checkbox(name == "onnx", description=title, indent=False)
            for name, title in ONNX_FILES.items()
        }
        files = styled(row(Text(text="ONNX file"), *self.files.values()), "wb-ticks")
        self.by_name = {
            name: Card(name, files) if name == "onnx" else Card(name) for name in (*TITLES, *catalog.plugins())
        }
        super().__init__(list(self.by_name.values()))
        styled(self, "wb-cards")
        self.by_name["onnx"].chosen.observe(lambda change: show(files, change.new), "value")
        for tick in (*self.files.values(), *(card.chosen for card in self.by_name.values())):
            tick.observe(lambda _: on_change(), "value")

    def adapt(self, model: tuple[PreTrainedConfig, Task] | None) -> None:
        """None while no model can be read."""
        offered = catalog.resolve(TITLES) | catalog.plugins()
        gone = Support(False, "It is no longer installed.")
        for name, card in self.by_name.items():
            card.tell(model and (offered[name].support(*model) if name in offered else gone))

    def chosen(self) -> list[str]:
        files = [name for name, tick in self.files.items() if tick.value]
        ticked = [name for name, card in self.by_name.items() if card.chosen.value]
        if not ticked:
            usable = any(not card.chosen.disabled for card in self.by_name.values())
            raise BadArgument("Tick at least one optimization." if usable else "No optimization supports this model.")
        if "onnx" in ticked and not files:
            raise BadArgument("Tick a precision for the ONNX file, or untick ONNX.")
        return [variant for name in ticked for variant in (files if name == "onnx" else [name])]


class SearchControls(widgets.Box):
    """A field that is left empty keeps the checkpoint's own setting."""

    def __init__(self) -> None:
        def number(description: str) -> widgets.Text:
            return widgets.Text(description=description, placeholder="the model's own")

        def words(description: str) -> widgets.Text:
            return widgets.Text(description=description, placeholder="separated by commas")

        self._beams = widgets.BoundedIntText(4, min=1, max=16, description="Beams")
        self._numbers = {
            "max_new_tokens": (int, number("Most new tokens")),
            "length_penalty": (float, number("Length penalty")),
            "repetition_penalty": (float, number("Repetition penalty")),
        }
        self._words = {"ban_words": words("Words to ban"), "ban_first_words": words("Words to ban as the first token")}
        languages = dict(sorted((name.title(), code) for code, name in LANGUAGES.items()))
        self._speech = {
            "language": widgets.Dropdown(options={"Detect": "", **languages}, description="Language"),
            "task": widgets.Dropdown(
                options={"Transcribe": "", "Translate to English": "translate"}, description="Task"
            ),
            "return_timestamps": widgets.Dropdown(options={"Off": False, "On": True}, description="Timestamps"),
        }
        numbers = [styled(field, "wb-long") for _, field in self._numbers.values()]
        speech = [styled(field, "wb-long") for field in self._speech.values()]
        bans = [styled(field, "wb-longer") for field in self._words.values()]
        self.fields = [styled(field, "wb-field") for field in (self._beams, *numbers, *speech, *bans)]
        super().__init__(self.fields)
        styled(self, "wb-row")

    def adapt(self, task: Task) -> None:
        show(self, task.generates)
        for field in self._speech.values():
            show(field, task.takes == "audio")

    def settings(self, task: Task) -> dict[str, Any] | None:
        if not task.generates:
            return None
        lists = {name: [w.strip() for w in field.value.split(",") if w.strip()] for name, field in self._words.items()}
        speech = {name: field.value for name, field in self._speech.items() if task.takes == "audio"}
        settings = {name: value for name, value in {"num_beams": self._beams.value, **speech, **lists}.items() if value}
        for name, (kind, field) in self._numbers.items():
            try:
                settings |= {name: kind(field.value)} if field.value.strip() else {}
            except ValueError:
                example = "a whole number" if kind is int else "a number, such as 1.2"
                raise BadArgument(f"{field.description} must be {example}, not “{field.value}”.") from None
        return settings


class Controls(widgets.VBox):
    """Shared by the Compare and Sweep tabs. `on_change` lists functions to call when any setting changes."""

    def __init__(self, worker: Worker, model: "ModelLike | None") -> None:
        self.on_change: list[Callable[[], None]] = []
        self.task = Task("forward-pass", "text")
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

    def fetch(self, cache: ModelCache, tell: Callable[[str, float], None], stop: threading.Event) -> ModelLike:
        """The model in the box, downloaded and ready for `compare`. Only the worker thread calls this."""
        name = self.picker.check()
        arguments = self.arguments()  # a slip in the form, or too large a model, is told before a long download
        wanted = self.picker.loaded.get(name, name), arguments["device"], arguments["dtype"]
        if not cache.get(*wanted):
            plan_memory(*wanted, resolve(arguments["optimizations"]))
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
