"""From raw inputs to answers, for each kind of model, over any back end."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from ..audio import MOST_CHANNELS
from ..backends import Backend
from ..chat import is_conversation
from ..errors import BadArgument

Answer: TypeAlias = dict[str, Any]
_BEST = 5  # labels that get their score, as in transformers' pipelines for images and audio
# By the name that bundle.json gives it, each one's module and class. Only the one that is used is imported.
_PIPELINES = {
    "embed": ("text", "Embed"),
    "classify": ("text", "Classify"),
    "rerank": ("text", "Rerank"),
    "fill_mask": ("text", "FillMask"),
    "tag": ("spans", "Tag"),
    "answer_question": ("spans", "AnswerQuestion"),
    "generate": ("generation", "Generate"),
    "transcribe": ("speech", "Transcribe"),
    "transcribe_ctc": ("waveforms", "TranscribeCTC"),
    "classify_audio": ("waveforms", "ClassifyAudio"),
    "classify_image": ("vision", "ClassifyImage"),
    "embed_image": ("vision", "EmbedImage"),
}


def pipeline_for(settings: Mapping[str, Any]) -> type["Pipeline"]:
    module, name = _PIPELINES[settings["pipeline"]]
    return getattr(import_module(f".{module}", __name__), name)


class Pipeline:
    """`settings` are those of a bundle.json, and `tokenizer` is the content of a tokenizer.json, if it needs one."""

    options: tuple[str, ...] = ()  # that a call may give, in the order of `_answers`
    at_once = 4096  # inputs that are read and sorted together

    def __init__(self, settings: Mapping[str, Any], tokenizer: bytes, backend: Backend, threads: int) -> None:
        self.settings, self.backend, self.threads = settings, backend, threads

    def answers(self, inputs: Iterable[Any], *arguments: Any, **options: Any) -> list[Answer]:
        """One for each input, in their order. It starts with the `input`, unless that is an array or a picture."""
        self._check_options(options)
        if self._is_one(inputs):
            inputs = [inputs]
        elif type(inputs) is not list and not _is_a_list(inputs):
            raise BadArgument(f"Give a list of inputs, not {type(inputs).__name__}. Each is {self.settings['takes']}.")
        found, remaining = list[Answer](), iter(inputs)
        while part := list(itertools.islice(remaining, self.at_once)):
            found += map(_with_input, part, self._answers(part, *arguments, **options))
        return found

    def stream(self, given: Any, **options: Any) -> Iterator[str]:
        """The text of one answer, in pieces as it is written."""
        raise BadArgument("Only a model that generates text from text can stream its answer.")

    def _check_options(self, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - self.options:
            taken = ", ".join(self.options) or "no option"
            raise BadArgument(f"This model takes no {min(unknown)}. It takes: {taken}.")

    def _answers(self, inputs: list[Any]) -> list[Answer]:
        raise NotImplementedError

    def _is_one(self, inputs: Any) -> bool:
        """Whether this is a single input, which iterating would take apart."""
        return isinstance(inputs, str | os.PathLike)

    def _unfit(self, given: Any) -> BadArgument:
        return BadArgument(f"This model takes {self.settings['takes']}, and got {given!r:.80}.")


def _is_a_list(inputs: Any) -> bool:
    """Iterating over a table or a dict would give the names of its columns."""
    return isinstance(inputs, Iterable) and not (isinstance(inputs, Mapping | bytes) or hasattr(inputs, "columns"))


def is_one_recording(inputs: Any) -> bool:
    shape: Any = getattr(inputs, "shape", ())
    is_wave = len(shape) == 1 or (len(shape) == 2 and shape[1] <= MOST_CHANNELS)
    has_numbers = any(kind in str(getattr(inputs, "dtype", "")) for kind in ("float", "int"))
    return isinstance(inputs, str | os.PathLike) or (is_wave and has_numbers)


def _with_input(given: Any, answer: Answer) -> Answer:
    if isinstance(given, str):
        return {"input": given, **answer}
    if isinstance(given, os.PathLike):
        return {"input": os.fspath(given), **answer}
    is_plain = isinstance(given, list | tuple) and (isinstance(given[0], str) or is_conversation(given))
    return {"input": list(given), **answer} if is_plain else answer


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def activate(name: str | None, logits: np.ndarray) -> np.ndarray:
    """From a classifier's or a reranker's logits to its scores."""
    if name == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    return softmax(logits) if name == "softmax" else np.tanh(logits) if name == "tanh" else logits


def best_labels(settings: Mapping[str, Any], logits: np.ndarray) -> Answer:
    scores, by_label = activate(settings["activation"], logits), dict[str, float]()
    for number in (-scores).argsort()[:_BEST]:
        by_label.setdefault(settings["labels"][number], scores[number].item())  # two may share a name
    label, score = next(iter(by_label.items()))
    return {"label": label, "score": score, "scores": by_label}
