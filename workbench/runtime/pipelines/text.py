"""Texts and pairs: reading them, batching them by length, and the models that take each one whole."""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..backends import Backend, Rows
from ..errors import BadArgument
from ..tokenizing import Text, Tokenizing
from . import Answer, Pipeline, activate, softmax

_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_PAIR = re.compile(rf"\[\s*{_STRING}\s*,\s*{_STRING}\s*\]")
_VOCABULARY_SHARE = 8  # a head that scores the whole vocabulary at each token takes this many times fewer at once
_LIKELIEST = 5  # tokens for a mask, as in transformers' pipeline


class TextPipeline(Pipeline):
    """`pairs`, in the settings, is when two texts are one input: never, only as a list or in json, often, or always."""

    truncates = True

    def __init__(self, settings: Mapping[str, Any], tokenizer: bytes, backend: Backend, threads: int) -> None:
        super().__init__(settings, tokenizer, backend, threads)
        self.tokenizing = Tokenizing(tokenizer, settings, threads, self.truncates)
        self._pairs = settings["pairs"]

    def texts(self, given: Any, prefix: str = "") -> Text:
        """A pair is two texts in a list, or one text: `first | second`, or in JSON `["first", "second"]`."""
        if isinstance(given, str):
            if self._pairs == "never":
                return prefix + given
            if given.startswith("[") and _JSON_PAIR.fullmatch(given):
                given = json.loads(given, strict=False)
            elif self._pairs != "json" and " | " in given:
                given = given.split(" | ", 1)
            elif self._pairs != "always":
                return prefix + given
            else:
                raise BadArgument(f"This model takes a pair, and got {given!r:.60}. Put ' | ' between the two texts.")
        if self._pairs == "never" or not _is_pair(given):
            raise self._unfit(given)
        return prefix + given[0], given[1]

    def encode(self, inputs: list[Any], prefix: str, with_offsets: bool = False) -> tuple[list[Any], list[list[int]]]:
        """Each input's `Encoding`, and its ids."""
        encodings = self.tokenizing.encode([self.texts(given, prefix) for given in inputs], with_offsets)
        ids = [encoding.ids for encoding in encodings]
        if not all(ids):
            raise BadArgument(f"{inputs[ids.index([])]!r:.60} gives the model no token.")
        return encodings, ids

    def batches(self, ids: Rows, most_rows: int = sys.maxsize) -> Iterator[list[int]]:
        """The numbers of the rows, shortest first, in batches that keep to the back end's tokens even when padded."""
        budget = self.backend.batch_tokens // (_VOCABULARY_SHARE if self.settings.get("scores_vocabulary") else 1)
        most_rows, batch = most_rows if self.settings["batched"] else 1, list[int]()
        for row in sorted(range(len(ids)), key=lambda row: len(ids[row])):
            if batch and (len(batch) == most_rows or (len(batch) + 1) * len(ids[row]) > budget):
                yield batch
                batch = []
            batch.append(row)
        if batch:
            yield batch

    def outputs(self, ids: Rows, types: Rows | None) -> Iterator[tuple[int, np.ndarray]]:
        """Each row's number with the model's output for it, batch by batch."""
        for rows in self.batches(ids):
            own_types = types and [types[row] for row in rows]
            found = self.backend.on_tokens(self.settings["output"], [ids[row] for row in rows], own_types)
            yield from zip(rows, found, strict=True)

    def remarks(self, encoding: Any) -> Answer:
        """On how an input was read."""
        found: Answer = {}
        if len(encoding) == self.tokenizing.limit and encoding.overflowing:
            found["truncated_to"] = len(encoding)
        if self._pairs == "often":
            found["read_as"] = "a pair" if encoding.n_sequences > 1 else "one text"
        return found

    def _is_one(self, inputs: Any) -> bool:
        if isinstance(inputs, tuple) and self._pairs == "always" and _is_pair(inputs):
            return not any(" | " in text or _JSON_PAIR.fullmatch(text) for text in inputs)
        return isinstance(inputs, str)


def _is_pair(given: Any) -> bool:
    return isinstance(given, list | tuple | np.ndarray) and len(given) == 2 and all(isinstance(x, str) for x in given)


class _WholeText(TextPipeline):
    """One row for each input, cut at the model's limit."""

    def _answers(self, inputs: list[Any]) -> list[Answer]:
        return self._with_prefix(inputs, self.settings["prefix"])

    def _with_prefix(self, inputs: list[Any], prefix: str) -> list[Answer]:
        encodings, ids = self.encode(inputs, prefix)
        types = [encoding.type_ids for encoding in encodings] if self.settings["token_types"] else None
        answers: list[Any] = [None] * len(inputs)
        for row, output in self.outputs(ids, types):
            answers[row] = self._in_words(inputs[row], ids[row], output) | self.remarks(encodings[row])
        return answers

    def _in_words(self, given: Any, ids: Sequence[int], output: np.ndarray) -> Answer:
        raise NotImplementedError


class Embed(_WholeText):
    options = ("prompt_name",)

    def _answers(self, inputs: list[Any], prompt_name: str | None = None) -> list[Answer]:
        """A model for search may have a prompt for queries, and another for documents."""
        prompts = self.settings["prompts"]
        if prompt_name is not None and prompt_name not in prompts:
            raise BadArgument(f"There is no prompt {prompt_name!r}. There are: {', '.join(prompts) or 'none'}.")
        return self._with_prefix(inputs, prompts.get(prompt_name, self.settings["prefix"]))

    def _in_words(self, given: Any, ids: Sequence[int], output: np.ndarray) -> Answer:
        if output.ndim == 1:
            return {"embedding": output.tolist()}
        return {"tokens": list(map(self.tokenizing.tokenizer.id_to_token, ids)), "token_embeddings": output.tolist()}


class Classify(_WholeText):
    def _in_words(self, given: Any, ids: Sequence[int], output: np.ndarray) -> Answer:
        labels, scores = self.settings["labels"], activate(self.settings["activation"], output)
        best, values = scores.argmax(), scores.tolist()
        by_label = dict(zip(labels, values, strict=True)) | {labels[best]: values[best]}  # two may share a name
        return {"label": labels[best], "score": values[best], "scores": by_label}


class Rerank(_WholeText):
    def _in_words(self, given: Any, ids: Sequence[int], output: np.ndarray) -> Answer:
        return {"score": activate(self.settings["activation"], output).item()}


class FillMask(_WholeText):
    def _in_words(self, given: Any, ids: Sequence[int], output: np.ndarray) -> Answer:
        mask, tokenizer = self.settings["mask_token"], self.tokenizing.tokenizer
        is_mask = np.array(ids) == tokenizer.token_to_id(mask)
        if is_mask.sum() < given.count(mask):
            raise BadArgument(f"A mask lies past the model's {len(ids)} tokens. Give {given!r:.40} in shorter parts.")
        if not is_mask.any():
            raise BadArgument(f"The model sees no {mask} in {given!r:.60}.")
        masks = []
        for scores in softmax(output[is_mask]):
            likeliest = (-scores).argsort()[:_LIKELIEST].tolist()
            masks.append([{"token": tokenizer.decode([token]), "score": scores[token].item()} for token in likeliest])
        return {"masks": masks}
