"""Answers that are spans of a text. A long text is read in overlapping windows, and a span is whole words."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from ..errors import BadArgument
from . import Answer, softmax
from .text import TextPipeline

Window: TypeAlias = tuple[list[int], np.ndarray]  # the places of its tokens in the input, and the logits at them
Offsets: TypeAlias = list[tuple[int, int]]  # each token's first character, and the one past its last
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\ud7af]")


class _Spans(TextPipeline):
    truncates, at_once = False, 1024
    sequence = 0  # which text of an input is read in windows. The rest of the input is in each of them.

    def _answers(self, inputs: list[Any]) -> list[Answer]:
        encodings, all_ids = self.encode(inputs, "", with_offsets=True)
        ids, types, origins = [], [], []
        for number, (encoding, own_ids) in enumerate(zip(encodings, all_ids, strict=True)):
            own_types = encoding.type_ids
            for before, places, after in self._windows(encoding):
                taken = [*before, *places, *after]
                ids.append([own_ids[place] for place in taken])
                types.append([own_types[place] for place in taken])
                origins.append((number, len(before), places))
        logits = dict(self.outputs(ids, types if self.settings["token_types"] else None))
        windows: list[list[Window]] = [[] for _ in inputs]
        for row, (number, first, places) in enumerate(origins):
            windows[number].append((places, logits[row][first : first + len(places)]))
        return list(map(self._in_words, inputs, (encoding.offsets for encoding in encodings), windows))

    def _windows(self, encoding: Any) -> Iterator[tuple[range, list[int], range]]:
        """The places of each window's tokens: those before its part of the text, of that part, and after it."""
        places = [place for place, own in enumerate(encoding.sequence_ids) if own == self.sequence]
        if not places:
            return
        limit, before, after = self.tokenizing.limit, range(places[0]), range(places[-1] + 1, len(encoding))
        room = (limit or len(encoding)) - len(before) - len(after)
        if room < min(len(places), max(1, (limit or 0) // 4)):
            raise BadArgument(f"The question leaves too few of the model's {limit} tokens for the passage.")
        overlap = room // 4  # as `stride` in transformers' pipelines
        for start in range(0, max(1, len(places) - overlap), room - overlap):
            yield before, places[start : start + room], after

    def _in_words(self, given: Any, offsets: Offsets, windows: list[Window]) -> Answer:
        raise NotImplementedError


class Tag(_Spans):
    def _in_words(self, given: Any, offsets: Offsets, windows: list[Window]) -> Answer:
        """A model can miss a name late in one window that it sees early in the next, so every window's entities count.

        Of two that overlap, the longer stays, and then the surer, as in transformers' pipeline.
        """
        entities = list[dict[str, Any]]()
        found = (entity for window in windows for entity in self._entities(given, offsets, *window))
        for entity in sorted(found, key=lambda entity: entity["start"]):
            if entities and entity["start"] < entities[-1]["end"]:
                entity = max(entities.pop(), entity, key=lambda each: (len(each["text"]), each["score"]))
            entities.append(entity)
        return {"entities": entities}

    def _entities(self, text: str, offsets: Offsets, places: list[int], logits: np.ndarray) -> list[dict[str, Any]]:
        """A word has its first token's tag. Neighbours of one kind are joined, unless the second is a beginning."""
        groups, kind, scores = list[dict[str, Any]](), "", softmax(logits)
        for place, number, score in zip(places, scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True):
            start, end = offsets[place]
            if (groups and start < groups[-1]["end"]) or _is_inside_word(text, start):
                for group in groups[-1:]:  # a word that began before this window is left to the one before
                    group["end"] = end
                continue
            tag = self.settings["labels"][number]
            last_kind, kind = kind, tag[2:] if tag.startswith(("B-", "I-")) else tag
            if kind != last_kind or tag.startswith("B-") or not groups:
                groups.append({"label": tag.split("-", 1)[-1], "start": start, "end": end, "score": []})
            groups[-1]["end"] = end
            groups[-1]["score"].append(score)
        entities = [group for group in groups if group["label"] != "O"]
        for entity in entities:
            while _is_inside_word(text, entity["end"]):  # the window ended there
                entity["end"] += 1
            entity["score"] = sum(entity["score"]) / len(entity["score"])
            entity["text"] = text[entity["start"] : entity["end"]]
        return entities


class AnswerQuestion(_Spans):
    sequence = 1

    def _in_words(self, given: Any, offsets: Offsets, windows: list[Window]) -> Answer:
        """Windows are ranked by their logits, since a softmax would make one with no answer look sure of a span too."""
        passage, spans = self.texts(given)[1], []
        for places, logits in windows:
            starts, ends = logits.T
            last = int((np.maximum.accumulate(starts) + ends).argmax())
            first = int(starts[: last + 1].argmax())
            score = softmax(starts)[first] * softmax(ends)[last]
            spans.append((starts[first] + ends[last], score.item(), places[first], places[last]))
        if not spans:
            raise BadArgument(f"The passage of {given!r:.60} is empty.")
        _, score, opening, closing = max(spans)
        start, end = offsets[opening][0], offsets[closing][1]
        while _is_inside_word(passage, start):
            start -= 1
        while _is_inside_word(passage, end):
            end += 1
        return {"answer": passage[start:end], "start": start, "end": end, "score": score}


def _is_inside_word(text: str, at: int) -> bool:
    """Never in Thai, Chinese and the other scripts in which no space marks the end of a name."""
    if not 0 < at < len(text) or text[at - 1] == " " or _UNSPACED.search(text, at - 1, at + 1):
        return False
    return all(unicodedata.category(letter)[0] in "LMN" for letter in text[at - 1 : at + 1])
