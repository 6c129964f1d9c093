"""Choosing a model: its task and size are shown first, and its weights are downloaded when a run needs them."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from workbench.errors import WorkbenchError, explain
from workbench.hub.checkpoints import is_cached, stamp, weights_of
from workbench.hub.download import download
from workbench.hub.reading import hub_id
from workbench.hub.search import SUGGESTIONS, Match, find_nearby, is_path, search_hub
from workbench.models.loading import ModelLike, Subject, load
from workbench.ui.parts import Text, row, styled
from workbench.ui.picked import Picked
from workbench.ui.worker import Worker
from workbench.units import size_text

PAUSE_S = 0.25  # in typing, before a search
_NO_MATCH = "No suggestion or cached model matches; showing them all."


class ModelBox(anywidget.AnyWidget):
    """Lists matching models while a person types. picker.js draws it.

    `value` changes on Enter, on a choice or on leaving the box. Enter on the same value calls `again`.
    """

    _esm = Path(__file__).with_suffix(".js")
    value, label = traitlets.Unicode().tag(sync=True), traitlets.Unicode().tag(sync=True)

    def __init__(self, value: str, again: Callable[[], None], label: str = "Model") -> None:
        super().__init__(value=value, label=label)
        self._again = again
        self._search: threading.Timer | None = None
        styled(self, "wb-model", "wb-field", "wb-wide")
        self.on_msg(self._receive)

    def _receive(self, _: object, message: dict[str, Any], __: object) -> None:
        if "typed" not in message:
            self._again()
            return
        if self._search:
            self._search.cancel()
        self._search = threading.Timer(PAUSE_S, self._look_up, [message["typed"]])
        self._search.name, self._search.daemon = "workbench-search", True
        self._search.start()

    def _look_up(self, query: str) -> None:
        """Each search has its own thread, so a slow one holds up neither the next nor a run."""

        def answer(matches: list[Match], message: str) -> None:
            if threading.current_thread() is self._search:
                self.send({"query": query, "matches": [asdict(match) for match in matches], "message": message})

        with suppress(WorkbenchError):  # Enter says what is wrong with such an address
            if (name := hub_id(query)) != query:
                answer([Match(name, "from this address", is_cached(name))], "Press Enter to read this model.")
                return
        if is_path(query):
            answer([], "Press Enter to read this folder.")
            return
        nearby = find_nearby(query)
        if not query.strip():
            answer(nearby, "Suggestions and cached models. Type to search the Hub.")
            return
        answer(nearby, "Searching the Hub…")
        try:
            found = search_hub(query)
        except WorkbenchError as error:
            shown = "Showing suggestions and cached models." if nearby else _NO_MATCH
            answer(nearby or find_nearby(""), f"{error} {shown}")
            return
        others = [match for match in nearby if all(match.name != hit.name for hit in found)]
        if found:
            then = ", then suggestions and cached models" if others else ""
            answer(found + others, f"From the Hub, most downloaded first{then}.")
        else:
            answer(others, "The Hub lists no such transformers model. Enter tries the name as it is.")


def download_telling(
    name: str, files: dict[str, int], tell: Callable[[str, float], None], stop: threading.Event
) -> None:
    def watch(done: int, total: int) -> None:
        tell(f"Downloading {size_text(done)} of {size_text(total)}", done / max(total, 1))

    download(name, files, watch, stop)


class Picker(widgets.VBox):
    """Configs are read on the worker, between runs. `on_read` gets each model, or None if that fails."""

    def __init__(
        self,
        worker: Worker,
        model: "ModelLike | None",
        on_read: Callable[[Picked | None], None],
        on_change: Callable[[], None],
        beside: widgets.Widget,
    ) -> None:
        self._worker, self._on_read, self._on_change = worker, on_read, on_change
        self._checked: tuple[str, object] | None = None  # a name, and the stamp of its folder
        self._stamps: dict[str, object] = {}  # of each model that could be read, when it last was
        self._kind = ""
        self.loaded: dict[str, Subject] = {}  # a model that came as an object, by the name that the box shows
        if model is None or isinstance(model, str | os.PathLike):
            name = hub_id(os.fspath(model or next(iter(SUGGESTIONS.values()))))
        else:
            subject = load(model)
            name = f"{subject.name} (loaded)"
            self.loaded[name] = subject
        self.box = ModelBox(name, again=self.check_soon)
        self.suggestion = widgets.Dropdown(options={"Choose…": "", **SUGGESTIONS}, description="Suggestions by task")
        self.facts = Text("wb-facts")
        super().__init__([styled(row(styled(self.suggestion, "wb-field"), self.box, beside), "wb-bottom"), self.facts])
        self._match_suggestion()
        self.suggestion.observe(self._take_suggestion, "value")
        self.box.observe(self._picked, "value")

    @property
    def state(self) -> object:
        return self.box.value, self._stamps.get(self.box.value)

    def check_soon(self) -> None:
        self._worker.submit(self.check)  # if that fails, the line of facts gives the cause

    def check(self) -> str:
        """Read the config of the model in the box, unless it is known and its folder is as it was. Returns its name."""
        name = self.box.value
        try:
            if (state := (name, stamp(name))) == self._checked:
                return name
            self._checked = None
            self._say(name, "Reading its config…")
            self._on_read(model := Picked.read(name, self.loaded.get(name)))
        except Exception as error:
            self._checked = None
            self._stamps.pop(name, None)
            self._on_read(None)
            self._on_change()
            self._say(name, f"✗ {explain(error)}", "failed")
            raise
        self._stamps[name] = state[1]
        self._on_change()
        self._kind = f"{model.config.model_type} · {model.task.name} · takes {model.task.takes}"
        self._weigh(name)
        self._checked = state if name == self.box.value else None
        return name

    def fetch(self, name: str, tell: Callable[[str, float], None], stop: threading.Event) -> ModelLike:
        """The model that `check` named, with its weights on this machine."""
        if missing := self._weigh(name):
            try:
                download_telling(name, missing, tell, stop)
            finally:
                self._weigh(name)
        return self.loaded.get(name, name)

    def _weigh(self, name: str) -> dict[str, int]:
        """Show the model's size, and return the files that are still to download."""
        if subject := self.loaded.get(name):
            size = sum(parameter.nbytes for parameter in subject.model.parameters())
            self._say(name, f"{self._kind} · {size_text(size)}, in memory")
            return {}
        try:
            weights = weights_of(name)
        except WorkbenchError as error:  # transformers may still find a way, and says why if it does not
            self._say(name, f"{self._kind}. {error}")
            return {}
        self._say(name, f"{self._kind} · {weights}")
        return weights.missing

    def _say(self, name: str, text: str, tone: str = "muted") -> None:
        if name == self.box.value:
            self.facts.say(text, tone)

    def _picked(self, _: object) -> None:
        with suppress(WorkbenchError):  # `check` says what is wrong with such an address
            if (name := hub_id(self.box.value)) != self.box.value:
                self.box.value = name
                return
        self._checked = None
        self._match_suggestion()
        self.facts.say("Its config is read as soon as the panel is idle.", "muted")
        self._on_change()
        self.check_soon()

    def _take_suggestion(self, change: Any) -> None:
        if change.new:
            self.box.value = change.new

    def _match_suggestion(self) -> None:
        self.suggestion.value = self.box.value if self.box.value in SUGGESTIONS.values() else ""
