"""The model box, which lists matching models while a person types. model_box.js draws it."""

import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from workbench.errors import WorkbenchError
from workbench.models.finding import Match, find_nearby, is_path, search_hub
from workbench.ui.parts import styled

PAUSE_S = 0.25  # in typing, before a search


class ModelBox(anywidget.AnyWidget):
    """`value` changes on Enter, on a choice or on leaving the box. Enter on the same value calls `again`."""

    _esm = Path(__file__).with_suffix(".js")
    value = traitlets.Unicode().tag(sync=True)

    def __init__(self, value: str, again: Callable[[], None]) -> None:
        super().__init__(value=value)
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
            if nearby:
                answer(nearby, f"{error} Showing suggestions and cached models.")
            else:
                answer(find_nearby(""), f"{error} No suggestion or cached model matches; showing them all.")
            return
        others = [match for match in nearby if all(match.name != hit.name for hit in found)]
        if found:
            then = ", then suggestions and cached models" if others else ""
            answer(found + others, f"From the Hub, most downloaded first{then}.")
        else:
            answer(others, "The Hub lists no such transformers model. Enter tries the name as it is.")
