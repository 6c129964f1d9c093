"""What every task says of itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from transformers import PreTrainedConfig

from workbench.errors import BadArgument
from workbench.tasks import metrics, tallies
from workbench.tasks.labels import Listed, bad_label
from workbench.tasks.tallies import Tally
from workbench.tasks.tensors import Batch, Outputs

# What a model's head scores: a whole input, each position, or the vocabulary at each position. None if it has no head.
Head: TypeAlias = Literal["input", "position", "vocabulary"] | None
Answers: TypeAlias = Sequence[Sequence[str]]  # for each input, one for each window that it was split into; or none


@dataclass(frozen=True)
class Rows:
    """What a task's metric may know of a run. An input that repeats an earlier one has no row here."""

    model: str
    config: PreTrainedConfig
    tokenizer: Any
    count: int
    inputs: Sequence[Any] = ()  # each row's text or pair, if it has one
    has_labels: bool = False

    @property
    def queries(self) -> list[str]:
        return [pair[0] for pair in self.inputs] if all(isinstance(item, tuple) for item in self.inputs) else []


class Search(NamedTuple):
    """Rows that compete, with a model's score for each."""

    query: int | None  # its row
    rows: np.ndarray
    scores: np.ndarray
    is_of_pairs: bool = False  # whether each row is the query and a passage


@dataclass(frozen=True)
class Task:
    """A forward pass of no known purpose, and the defaults of all other tasks."""

    name: str
    takes: Literal["text", "pairs", "audio", "images", "tensors"]
    generates: bool = False

    outputs: ClassVar[tuple[str, ...]] = ("logits",)  # their names in transformers
    head: ClassVar[Head] = "position"
    # What a user takes from it. An embedding and a relevance serve searches, and a continuation follows its prompt.
    answer: ClassVar[Literal["tensors", "embedding", "relevance", "entities", "text", "continuation"]] = "tensors"

    @property
    def has_head(self) -> bool:
        return self.head is not None

    @property
    def pools(self) -> bool:
        return self.head == "input"

    @property
    def continues_prompt(self) -> bool:
        """If so, inputs are padded on the left, and new tokens share their length limit."""
        return self.answer == "continuation"

    @property
    def writes_text(self) -> bool:
        return self.answer in ("text", "continuation")

    @property
    def takes_text(self) -> bool:
        return self.takes in ("text", "pairs")

    @property
    def sample(self) -> str | None:
        """The built-in sample, as a pattern of files in data/samples. None for pictures, which are drawn."""
        return {"text": "texts.txt", "pairs": "pairs.tsv", "audio": "*.flac"}.get(self.takes)

    def fits(self, config: PreTrainedConfig) -> bool:
        """Where tasks share a transformers class, whether a config is of this one."""
        return True

    def metric(self, rows: Rows) -> metrics.Metric:
        """How alike two models' outputs are. Generated tokens are compared as they are."""
        return metrics.Cosine()

    def decode(self, outputs: Outputs, batch: Batch, rows: Rows) -> list[str] | None:
        """Each row's answer in words. `rows` has the inputs of this batch alone, where those are known.

        None where the answer is a vector, or needs a tokenizer that is not there.
        """
        return None

    def searches(self, predictions: Any, rows: Rows, labels: list[Any] | None) -> list[Search]:
        """Where a model ranks its inputs. `predictions` are those of this task's `metric`."""
        return []

    def text_quality(self, right: Sequence[str], found: Sequence[str]) -> list[Tally]:
        """Where a task's metric is one of texts, whether the right ones are the original's or a user's."""
        return []

    def read_labels(self, labels: Sequence[Any], rows: Rows) -> list[Any]:
        """A user's right answers, as `labelled_quality` takes them."""
        if not self.writes_text:
            raise BadArgument(f"Labels cannot be scored for {self.name}. Leave out the label column.")
        for label in labels:
            if isinstance(label, Listed) and label.split() != [*label.parts]:
                raise bad_label(label, f"A label for {self.name} is one text, not several, as in {label.parts!r:.80}.")
        return list(labels)

    def labelled_quality(self, labels: list[Any], answers: Answers, predictions: Any, rows: Rows) -> list[Tally]:
        """The first one decides. `predictions` are those of this task's `metric`."""
        if not answers:
            return []
        texts = list(map(" ".join, answers))
        found = self.text_quality(labels, texts)
        return found if found and found[0].unit == "words" else [*found, tallies.word_errors(labels, texts)]
