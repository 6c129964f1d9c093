"""Quality between different models, from their answers to raw inputs, which no tokenizer has a part in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.data.batches import Workload
from workbench.measure.parity.checker import Predictions
from workbench.measure.quality import changes
from workbench.measure.quality.grader import Grader
from workbench.models.loading import Subject
from workbench.records import Parity, Quality
from workbench.tasks import metrics, tallies
from workbench.tasks.definitions import is_multi_label, searched_rows
from workbench.tasks.tallies import Tally

_NO_ENTITY = ("LABEL_0", "o")


class Reading(NamedTuple):
    """What counts of one answer."""

    words: str | None
    value: Any = None  # an embedding of length 1, a score, or a tag for each of the first model's tokens


class AnswerGrader:
    """It holds each model against the first one, `subject`, on the distinct `rows` of that one's workload."""

    def __init__(self, subject: Subject, workload: Workload, max_drop: float | None) -> None:
        self.rows, self.grader = workload.distinct_rows, Grader(subject, workload, max_drop)
        self._subject, self._distinct = subject, workload.without_repeats()
        self._first = Predictions()

    def read(self, answer: Mapping[str, Any], settings: Mapping[str, Any]) -> Reading:
        """`settings` are those of the pipeline that gave the answer."""
        config = self._subject.model.config
        if "embedding" in answer or "token_embeddings" in answer:
            vector = np.array(answer.get("token_embeddings") or [answer["embedding"]], np.float32).sum(axis=0)
            return Reading(None, vector / max(float(np.linalg.norm(vector)), 1e-12))
        if "entities" in answer:
            return self._entities(answer["input"], [x for x in answer["entities"] if x["label"] not in _NO_ENTITY])
        if "label" in answer:
            names = {name.casefold(): name for name in config.id2label.values()}
            many = sorted(name for name, score in answer["scores"].items() if score > 0.5)
            found = many if is_multi_label(config) else [answer["label"]]
            return Reading(", ".join(sorted(names[name.casefold()] for name in found)))
        if "answer" in answer or "text" in answer:
            return Reading(answer.get("answer", answer.get("text")))
        return Reading(str(int(answer["score"] > 0.5 * (settings["activation"] == "sigmoid"))), answer["score"])

    def set_first(self, readings: Sequence[Reading]) -> None:
        self._first = self._predictions(readings)
        self.grader.set_baseline(replace(self._first, tallies=self._agreement(self._first)))

    def grade(self, readings: Sequence[Reading]) -> tuple[Quality | None, Parity]:
        """The quality, and the inputs on which these answers are not the first model's."""
        found = self._predictions(readings)
        quality = self.grader.quality(replace(found, tallies=self._agreement(found)))
        parity = self.grader.with_changes(Parity(), found)
        if self._subject.task.writes_text and (first := self._first.answers) and found.answers:
            is_speech = self._subject.task.takes == "audio"  # whose metric ignores case and punctuation
            texts = zip(first, found.answers, strict=True)
            others = [a if is_speech and not tallies.word_errors([a], [b]).total else b for a, b in texts]
            parity = Parity(changed=changes.changed_answers(self._distinct, first, others))
        return quality, replace(parity, changed=()) if self._subject.task.answer == "relevance" else parity

    def _entities(self, text: str, entities: Sequence[Mapping[str, Any]]) -> Reading:
        offsets = self._subject.tokenizer(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        kinds = {name[2:].casefold(): name[2:] for name in self._subject.model.config.id2label.values()}
        tags = ["O"] * len(offsets)
        for entity in entities:
            places = [i for i, (start, end) in enumerate(offsets) if start < entity["end"] and entity["start"] < end]
            for place in places:
                kind = kinds.get(entity["label"].casefold(), entity["label"])
                tags[place] = f"{'I' if place > places[0] else 'B'}-{kind}"
        return Reading(", ".join(f"{entity['text']}: {entity['label']}" for entity in entities), tags)

    def _predictions(self, readings: Sequence[Reading]) -> Predictions:
        words, values = [reading.words or "" for reading in readings], [reading.value for reading in readings]
        if readings[0].words is None:
            return Predictions(values=np.array(values)[searched_rows(self.grader.rows)])
        if readings[0].value is None:
            return Predictions(answers=words)
        return Predictions(answers=words, values=values if isinstance(values[0], list) else np.array(values))

    def _agreement(self, found: Predictions) -> list[Tally]:
        """A task that writes text has its own metric of texts, which the grader takes."""
        task, first = self._subject.task, self._first
        if first.answers is None or found.answers is None:
            return metrics.neighbour_overlap(torch.from_numpy(first.values), torch.from_numpy(found.values))
        if task.answer == "relevance":
            ranking = metrics.Ranking(self.grader.rows.queries)
            ranking.add(torch.from_numpy(first.values), torch.from_numpy(found.values))
            return ranking.tallies()
        if task.answer == "entities":
            return [tallies.entity_f1(first.values, found.values)]
        same = [ours == theirs for ours, theirs in zip(found.answers, first.answers, strict=True)]
        return [] if task.writes_text else [tallies.mean("same label" if task.pools else "same answer", same)]
