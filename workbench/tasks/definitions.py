"""Every task, with its sample, its outputs and its metric. A new one is a subclass, and a line of `TASKS`."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from workbench.errors import BadArgument
from workbench.tasks import metrics, tallies
from workbench.tasks.base import Answers, Head, Rows, Search, Task
from workbench.tasks.labels import Label, Listed, Named, bad_label, place_of
from workbench.tasks.tallies import Tally
from workbench.tasks.tensors import Batch, Outputs, real_ids

LONGEST_ANSWER = 30  # tokens, as in the SQuAD recipes of BERT and transformers


class FeatureExtraction(Task):
    outputs = ("last_hidden_state",)
    head: ClassVar[Head] = None

    def metric(self, rows: Rows) -> metrics.Metric:
        return metrics.Retrieval(searched_rows(rows))

    def searches(self, predictions: Any, rows: Rows, labels: list[Any] | None) -> list[Search]:
        """Each input looks for its neighbours; or with labels, each query searches the texts."""
        in_run, kept = searched_rows(rows), np.arange(len(predictions))
        is_text = np.array([not labels or isinstance(labels[row], str) for row in kept])
        queries = kept[~is_text] if labels else kept[:: math.ceil(len(kept) / metrics.MOST_QUERIES)]
        among = ((int(query), kept[is_text & (kept != query)]) for query in queries)
        return [
            Search(int(in_run[query]), in_run[others], (predictions @ predictions[query])[others])
            for query, others in among
            if len(others) > 1
        ]


class TextEmbedding(FeatureExtraction):
    """A query's label has the relevance of each text that it should find. The other inputs are the texts to search."""

    answer = "embedding"

    def read_labels(self, labels: Sequence[Any], rows: Rows) -> list[Any]:
        return list(labels)

    def labelled_quality(self, labels: list[Any], answers: Answers, predictions: Any, rows: Rows) -> list[Tally]:
        documents = [row for row, label in enumerate(labels) if isinstance(label, str)]
        texts, embeddings = [labels[row] for row in documents], predictions[documents]
        searches = (
            (np.array([relevant.get(text, 0.0) for text in texts]), embeddings @ predictions[row])
            for row, relevant in enumerate(labels)
            if not isinstance(relevant, str)
        )
        return tallies.search_quality(searches, "recall@10")


class SparseEmbedding(TextEmbedding):
    """A fill-mask model whose logits are pooled, as SPLADE's are. Only its checkpoint says so, and not its config."""

    outputs, head = ("logits",), "vocabulary"


class Classification(Task):
    head = "input"

    def metric(self, rows: Rows) -> metrics.Metric:
        return metrics.SameAnswer(partial(_classes, rows.config), "same label", "inputs")

    def decode(self, outputs: Outputs, batch: Batch, rows: Rows) -> list[str] | None:
        classes, names = _classes(rows.config, outputs).tolist(), rows.config.id2label
        if is_multi_label(rows.config):
            return [", ".join(names[label] for label, has in enumerate(row) if has) for row in classes]
        return [names[label] for (label,) in classes]

    def read_labels(self, labels: Sequence[Any], rows: Rows) -> list[Any]:
        if is_multi_label(rows.config):
            raise BadArgument("Labels cannot be scored for several labels an input. Leave out the label column.")
        return _class_names(labels, rows.config.id2label, rows.model)

    def labelled_quality(self, labels: list[Any], answers: Answers, predictions: Any, rows: Rows) -> list[Tally]:
        return tallies.accuracy_and_macro_f1(labels, tallies.voted(answers))


class Reranking(Classification):
    """One score for each query and passage. A label is the passage's relevance."""

    answer = "relevance"

    def fits(self, config: PreTrainedConfig) -> bool:
        return config.num_labels == 1

    def metric(self, rows: Rows) -> metrics.Metric:
        return metrics.Ranking(rows.queries)

    def searches(self, predictions: Any, rows: Rows, labels: list[Any] | None) -> list[Search]:
        groups = metrics.by_query(rows.queries[: len(predictions)])
        by_query = [Search(found[0], np.array(found), predictions[found], is_of_pairs=True) for found in groups]
        return by_query or [Search(None, np.arange(len(predictions)), predictions)]

    def decode(self, outputs: Outputs, batch: Batch, rows: Rows) -> list[str] | None:
        return [str(int(score > 0)) for score in outputs["logits"].values[:, 0].tolist()]

    def read_labels(self, labels: Sequence[Any], rows: Rows) -> list[Any]:
        return [relevance(label, rows.model) for label in labels]

    def labelled_quality(self, labels: list[Any], answers: Answers, predictions: Any, rows: Rows) -> list[Tally]:
        """If no query has several passages, there is only the accuracy, with a score over 0 as relevant."""
        gains = np.array(labels)
        searches = [(gains[own], predictions[own]) for own in metrics.by_query(rows.queries) if gains[own].any()]
        accuracy = tallies.accuracy_and_macro_f1([str(int(gain > 0)) for gain in labels], tallies.voted(answers))[0]
        return [*(tallies.search_quality(searches, "MRR") if searches else ()), accuracy]


class TokenClassification(Task):
    """A label has a tag for each word, with spaces between. A word's tag is that of its first token."""

    answer = "entities"

    def metric(self, rows: Rows) -> metrics.Metric:
        return metrics.SameEntities(_tags(rows.config))

    def decode(self, outputs: Outputs, batch: Batch, rows: Rows) -> list[str] | None:
        if "input_ids" not in batch or not hasattr(tokenizer := rows.tokenizer, "decode"):
            return None
        found, tags = [logits.argmax(dim=1).tolist() for logits in outputs["logits"].by_row()], _tags(rows.config)
        return [
            ", ".join(f"{tokenizer.decode([i])}: {tags[tag]}" for i, tag in zip(*row, strict=True) if tags[tag] != "O")
            for row in zip(real_ids(batch), found, strict=True)
        ]

    def read_labels(self, labels: Sequence[Any], rows: Rows) -> list[Any]:
        """For each input, the tag at the first token of each word."""
        if not getattr(rows.tokenizer, "is_fast", False) or not all(isinstance(text, str) for text in rows.inputs):
            raise BadArgument("Tags are scored only on single texts, with a tokenizer that tells its tokens' offsets.")
        names, found = rows.config.id2label, []
        tags = dict(zip(names.values(), _tags(rows.config).values(), strict=True))
        by_word = [
            label.parts if isinstance(label, Listed) else [Label(tag).at(place_of(label)) for tag in label.split()]
            for label in labels
        ]
        in_model = iter(_class_names([tag for given in by_word for tag in given], {-1: "O", **names}, rows.model))
        for text, label, given in zip(rows.inputs, labels, by_word, strict=True):
            starts = [word.start() for word in re.finditer(r"\S+", text)]
            if len(starts) != len(given):
                raise bad_label(
                    label,
                    f"{text!r:.80} has {len(starts)} words and {len(given)} tags. Give one tag for each word, with "
                    "spaces between the words and between the tags.",
                )
            places = map(rows.tokenizer(text, verbose=False).char_to_token, starts)
            named = [tags.get(next(in_model), "O") for _ in given]
            found.append([(place, tag) for place, tag in zip(places, named, strict=True) if place is not None])
        return found

    def labelled_quality(self, labels: list[Any], answers: Answers, predictions: Any, rows: Rows) -> list[Tally]:
        closing = int(rows.tokenizer.num_special_tokens_to_add() > 0)  # in a text that was cut, it has a word's place
        words = [
            [(tag, tags[place]) for place, tag in label if place < len(tags) - closing]
            for label, tags in zip(labels, predictions, strict=True)
        ]
        return [tallies.entity_f1(*([[word[side] for word in row] for row in words] for side in (0, 1)))]


class FillMask(Task):
    head = "vocabulary"

    def metric(self, rows: Rows) -> metrics.Metric:
        return metrics.SameAnswer(partial(_classes, rows.config), "same top word", "tokens")


class QuestionAnswering(Task):
    outputs = ("start_logits", "end_logits")

    def metric(self, rows: Rows) -> metrics.Metric:
        return metrics.SameAnswer(self._spans, "same span", "inputs")

    def decode(self, outputs: Outputs, batch: Batch, rows: Rows) -> list[str] | None:
        if "input_ids" not in batch or not hasattr(rows.tokenizer, "decode"):
            return None
        ids, logits = real_ids(batch), ([row.flatten() for row in outputs[name].by_row()] for name in self.outputs)
        return list(map(partial(_answer_text, rows.tokenizer), rows.inputs or [None] * len(ids), ids, *logits))

    def read_labels(self, labels: Sequence[Any], rows: Rows) -> list[Any]:
        return list(labels)

    def labelled_quality(self, labels: list[Any], answers: Answers, predictions: Any, rows: Rows) -> list[Tally]:
        return tallies.exact_match_and_f1(labels, tallies.voted(answers)) if answers else []

    def _spans(self, outputs: Outputs) -> Tensor:
        """(rows, 2): the first and last token, counted among the real ones."""
        ends = [[int(row.argmax()) if len(row) else 0 for row in outputs[name].by_row()] for name in self.outputs]
        return torch.tensor(ends).T


class Speech(Task):
    answer = "text"

    def text_quality(self, right: Sequence[str], found: Sequence[str]) -> list[Tally]:
        return [tallies.word_errors(right, found)]


class SpeechCTC(Speech):
    """A letter or a blank for each frame."""

    def metric(self, rows: Rows) -> metrics.Metric:
        return metrics.SameAnswer(partial(_classes, rows.config), "same letter", "frames")

    def decode(self, outputs: Outputs, batch: Batch, rows: Rows) -> list[str] | None:
        if not hasattr(rows.tokenizer, "decode"):
            return None
        return [rows.tokenizer.decode(frames.argmax(dim=1).tolist()) for frames in outputs["logits"].by_row()]


class Seq2Seq(Task):
    answer = "text"

    def text_quality(self, right: Sequence[str], found: Sequence[str]) -> list[Tally]:
        return [tallies.chrf(right, found)]


class TextGeneration(Task):
    """Free text parts ways for good after one changed token, so its quality is not taken from whole texts."""

    head, answer = "vocabulary", "continuation"


SPARSE_EMBEDDING = SparseEmbedding("fill-mask", "text")
# By a model's main input, each task with transformers' classes for it by model type. The first that fits is taken.
TASKS: dict[str, list[tuple[Task, Mapping[str, Any]]]] = {
    "input_ids": [
        (Seq2Seq("text2text-generation", "text", True), auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
        (Reranking("text-classification", "pairs"), auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
        (Classification("text-classification", "text"), auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
        (TokenClassification("token-classification", "text"), auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
        (QuestionAnswering("question-answering", "pairs"), auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
        (FillMask("fill-mask", "text"), auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
        (TextGeneration("text-generation", "text", True), auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        (TextEmbedding("feature-extraction", "text"), auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES),
        (TextEmbedding("feature-extraction", "text"), auto.MODEL_MAPPING_NAMES),
    ],
    "input_values": [
        (SpeechCTC("automatic-speech-recognition", "audio"), auto.MODEL_FOR_CTC_MAPPING_NAMES),
        (Classification("audio-classification", "audio"), auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES),
        (FeatureExtraction("feature-extraction", "audio"), auto.MODEL_MAPPING_NAMES),
    ],
    "input_features": [
        (Speech("automatic-speech-recognition", "audio", True), {"whisper": "WhisperForConditionalGeneration"}),
    ],
    "pixel_values": [
        (Classification("image-classification", "images"), auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
        (FeatureExtraction("feature-extraction", "images"), auto.MODEL_MAPPING_NAMES),
    ],
}


def searched_rows(rows: Rows) -> np.ndarray:
    """The rows whose embeddings are kept to search among: all that labels refer to, or else evenly spaced ones."""
    count = rows.count if rows.has_labels else min(rows.count, metrics.MOST_NEIGHBOURS)
    return np.arange(count) * rows.count // count


def is_multi_label(config: PreTrainedConfig) -> bool:
    """Whether each label is its own yes or no."""
    return getattr(config, "problem_type", None) == "multi_label_classification" and config.num_labels > 1


def _classes(config: PreTrainedConfig, outputs: Outputs) -> Tensor:
    logits = outputs["logits"].values
    return logits > 0 if is_multi_label(config) else logits.argmax(dim=1, keepdim=True)


def _class_names(labels: Sequence[str], names: Mapping[int, str], model: str) -> list[str]:
    """A class may be given by its number, or by its name in any case.

    Where a table names its own numbers, its names count. Its numbers do only if the model knows none of those names, as
    when the model's are LABEL_0 and LABEL_1.
    """

    def key(label: str) -> str:
        return label.casefold().removesuffix(".0")

    known = {str(number): name for number, name in names.items()} | {key(name): name for name in names.values()}
    if not any(key(label) in known for label in labels if isinstance(label, Named) and label != "O"):
        labels = [Label(x.number).at(place_of(x)) if isinstance(x, Named) else x for x in labels]
    if unknown := [label for label in labels if key(label) not in known]:
        choices = ", ".join(list(names.values())[:12])
        raise bad_label(unknown[0], f"{unknown[0]!r:.80} is not a label of {model}. Use {choices}, or their numbers.")
    return [known[key(label)] for label in labels]


def _answer_text(tokenizer: Any, pair: Any, ids: list[int], start_logits: Tensor, end_logits: Tensor) -> str:
    """The best span of the passage, as it is written there. It is empty if the model prefers to give no answer.

    Without the passage, or a tokenizer that tells its tokens' offsets, the best span of any tokens is decoded.
    """
    tokens: Any = {}
    if isinstance(pair, tuple) and getattr(tokenizer, "is_fast", False):
        tokens = tokenizer(*pair, truncation=True, max_length=len(ids), return_offsets_mapping=True)
    has_offsets = tokens.get("input_ids") == ids
    allowed = torch.tensor([part == 1 for part in tokens.sequence_ids()] if has_offsets else [True] * len(ids))
    spans = (allowed[:, None] & allowed).triu().tril(LONGEST_ANSWER - 1)
    spans[:1, :1] = True  # pointing at the first token is how a model says that there is no answer
    start, end = divmod(int((start_logits[:, None] + end_logits).where(spans, -math.inf).argmax()), len(ids))
    if not has_offsets:
        return tokenizer.decode(ids[start : end + 1], skip_special_tokens=True)
    return pair[1][tokens["offset_mapping"][start][0] : tokens["offset_mapping"][end][1]].strip() if end else ""


def _tags(config: PreTrainedConfig) -> dict[int, str]:
    """With O for the label of no entity. A model whose labels have no names keeps that one first."""
    return {number: "O" if name in ("LABEL_0", "o") else name for number, name in config.id2label.items()}


def relevance(label: str, model: str) -> float:
    with suppress(ValueError):
        if 0 <= float(label) < math.inf:
            return float(label)
    raise bad_label(label, f"{label!r:.80} is not a label of {model}. Use a relevance: 0, 1 or a higher grade.")
