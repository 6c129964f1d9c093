"""What the form knows of a model before its weights are read, and whether it can take a person's inputs."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedConfig

from workbench.data.chat import has_template, is_conversation
from workbench.data.readers import Inputs
from workbench.errors import BadArgument
from workbench.hub.reading import Checkpoint
from workbench.measure.quality.labels import as_searches
from workbench.models.loading import Subject, config_of, read_processor
from workbench.tasks import Task
from workbench.tasks.base import Rows
from workbench.tasks.definitions import Classification, TokenClassification


@dataclass(frozen=True)
class Picked:
    name: str
    config: PreTrainedConfig
    task: Task
    has_chat_template: bool
    loaded: Subject | None = None

    @classmethod
    def read(cls, name: str, loaded: Subject | None) -> "Picked":
        config, task = config_of(loaded or name)
        if loaded:
            return cls(loaded.name, config, task, has_template(loaded), loaded)
        name = os.path.expanduser(name)  # noqa: PTH111  (Path would rewrite the slash of a Hub id on Windows)
        return cls(name, config, task, task.generates and task.takes_text and Checkpoint(name).has_chat_template())

    @property
    def scores_labels(self) -> bool:
        try:
            self.task.read_labels([], self._rows([]))
        except BadArgument:
            return False
        return True

    @property
    def classes(self) -> list[str]:
        """The names that a label may have. Every config has some, but only a classifier's mean anything."""
        return (
            list(self.config.id2label.values()) if isinstance(self.task, Classification | TokenClassification) else []
        )

    def check(self, inputs: Inputs) -> None:
        """Raises what a run would, for their form or their labels."""
        if not self.has_chat_template and any(map(is_conversation, inputs)):
            raise BadArgument(f"These are lists of messages, and {self.name} has no chat template. Give plain texts.")
        if any(is_conversation(x) and not all("role" in message for message in x) for x in inputs):
            raise BadArgument("Each message of a conversation needs a role and a content.")
        try:
            if inputs.labels and self.task.answer == "embedding":
                as_searches(self.name, inputs, inputs.labels, len(inputs))
            elif inputs.labels:
                self.task.read_labels(inputs.labels, self._rows(inputs))
        except BadArgument as error:
            advice = "" if "label column" in str(error) else " To run without labels, set Label column to None."
            raise BadArgument(f"{error}{advice}") from error

    def _rows(self, inputs: list[Any]) -> Rows:
        tokenizer = self._tokenizer if isinstance(self.task, TokenClassification) else None  # tags go by its offsets
        return Rows(self.name, self.config, tokenizer, len(inputs), inputs, has_labels=True)

    @cached_property
    def _tokenizer(self) -> Any:
        return self.loaded.tokenizer if self.loaded else read_processor(self.name, self.task)
