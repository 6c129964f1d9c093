"""The form's fields for a model that generates: beams, lengths, penalties, banned words and Whisper's language."""

from typing import Any

import ipywidgets as widgets
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from workbench.models.generation.words import words_in
from workbench.tasks import Task
from workbench.ui.fields import Number
from workbench.ui.parts import explained, show, styled

_TERMS = {"num_beams": "beam", "max_new_tokens": "token"}
_TERMS |= {"length_penalty": "length penalty", "repetition_penalty": "repetition penalty"}


class SearchControls(widgets.Box):
    """A field that is left empty keeps the checkpoint's own setting."""

    def __init__(self) -> None:
        own = "the model's own"
        self._numbers = {
            "num_beams": Number("Beams", own, "a whole number from 1 to 16", lambda n: n in range(1, 17), "beams"),
            "max_new_tokens": Number(
                "Most new tokens", own, "a whole number from 1 up", lambda n: n >= 1 and not n % 1, "tokens"
            ),
            "length_penalty": Number("Length penalty", own, "a number, such as 1.2"),
            "repetition_penalty": Number("Repetition penalty", own, "a number above 0, such as 1.2", lambda n: n > 0),
        }
        self._numbers["num_beams"].value = "4"
        for name, term in _TERMS.items():
            explained(self._numbers[name], term)
        titles = {"ban_words": "Words to ban", "ban_first_words": "Words to ban as the first token"}
        self._words = {n: widgets.Text(description=x, placeholder="with commas between") for n, x in titles.items()}
        languages = dict(sorted((name.title(), code) for code, name in LANGUAGES.items()))
        self._speech = {
            "language": widgets.Dropdown(options={"Detect": "", **languages}, description="Language"),
            "task": widgets.Dropdown(
                options={"Transcribe": "", "Translate to English": "translate"}, description="Task"
            ),
            "return_timestamps": widgets.Dropdown(
                options={"If over 30 s": "", "Off": False, "On": True}, description="Timestamps"
            ),
        }
        numbers = self._numbers.values()
        speech = [styled(field, "wb-long") for field in self._speech.values()]
        bans = [styled(field, "wb-longer") for field in self._words.values()]
        self.fields = [styled(field, "wb-field") for field in (*numbers, *speech, *bans)]
        super().__init__(self.fields)
        styled(self, "wb-row")

    def adapt(self, task: Task) -> None:
        for field in self._speech.values():
            show(field, task.takes == "audio")

    def settings(self, task: Task) -> dict[str, Any]:
        lists = {name: words_in(field.value) for name, field in self._words.items()}
        speech = {name: field.value for name, field in self._speech.items() if task.takes == "audio"}
        numbers = {name: field.number() for name, field in self._numbers.items()}
        counts = {name: int(count) for name in ("num_beams", "max_new_tokens") if (count := numbers[name])}
        settings = {**numbers, **counts, **speech, **lists}
        return {name: value for name, value in settings.items() if value not in ("", [], None)}
