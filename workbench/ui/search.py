"""The form's fields for a model that generates."""

from typing import Any

import ipywidgets as widgets
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from workbench.errors import BadArgument
from workbench.models.tasks import TRANSCRIBE, Task
from workbench.ui.parts import show, styled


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
            show(field, task is TRANSCRIBE)

    def settings(self, task: Task) -> dict[str, Any] | None:
        if not task.generates:
            return None
        lists = {name: [w.strip() for w in field.value.split(",") if w.strip()] for name, field in self._words.items()}
        speech = {name: field.value for name, field in self._speech.items() if task is TRANSCRIBE}
        settings = {name: value for name, value in {"num_beams": self._beams.value, **speech, **lists}.items() if value}
        for name, (kind, field) in self._numbers.items():
            try:
                settings |= {name: kind(field.value)} if field.value.strip() else {}
            except ValueError:
                example = "a whole number" if kind is int else "a number, such as 1.2"
                raise BadArgument(f"{field.description} must be {example}, not “{field.value}”.") from None
        return settings
