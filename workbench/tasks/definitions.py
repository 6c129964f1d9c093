"""Every task, with its sample, its outputs and its metric. A new one is a subclass, and a line of `TASKS`."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import regex
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from workbench.errors import BadArgument
from workbench.tasks import metrics
from workbench.tasks.tensors import Batch, Outputs, token_mask


@dataclass(frozen=True)
class Task:
    """A forward pass of no known purpose, and the defaults of all other tasks."""

    name: str
    takes: Literal["text", "pairs", "audio", "images", "tensors"]
    generates: bool = False

    outputs: ClassVar[tuple[str, ...]] = ("logits",)  # their names in transformers
    has_head: ClassVar[bool] = True
    pools: ClassVar[bool] = False  # whether the head gives one answer for a whole input
    predicts_tokens: ClassVar[bool] = False  # whether the head scores the vocabulary at each position
    continues_prompt: ClassVar[bool] = False  # if so, inputs are padded on the left, and new tokens share their limit
    writes_text: ClassVar[bool] = False
    in_sentence_transformers: ClassVar[bool] = False  # whether that library may add modules after the model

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

    def metric(self, config: PreTrainedConfig, rows: int) -> metrics.Metric:
        """How alike two models' outputs are, over so many inputs. Generated tokens are compared as they are."""
        return metrics.Cosine()

    def decode(self, outputs: Outputs, batch: Batch, config: PreTrainedConfig, tokenizer: Any) -> list[str] | None:
        """Each row's answer in words. None where the answer is a vector, or needs a tokenizer that is not there."""
        return None

    def read_labels(self, labels: Sequence[str], config: PreTrainedConfig, model: str) -> list[str]:
        """A user's right answers, as `score` takes them."""
        if not self.writes_text:
            raise BadArgument(f"Labels cannot be scored for {self.name}. Leave out the label column.")
        return list(labels)

    def score(self, labels: Sequence[str], answers: Sequence[Sequence[str]]) -> tuple[str, float]:
        """A measure's name and value. Each input has an answer for each window that it was split into."""
        return "word error rate", metrics.word_error_rate(labels, list(map(" ".join, answers)))


class FeatureExtraction(Task):
    outputs, has_head = ("last_hidden_state",), False


class TextEmbedding(FeatureExtraction):
    in_sentence_transformers = True

    def metric(self, config: PreTrainedConfig, rows: int) -> metrics.Metric:
        return metrics.Retrieval(rows)


class Classification(Task):
    pools = True

    def metric(self, config: PreTrainedConfig, rows: int) -> metrics.Metric:
        return metrics.SameAnswer(partial(_classes, config), "same label", "inputs")

    def decode(self, outputs: Outputs, batch: Batch, config: PreTrainedConfig, tokenizer: Any) -> list[str] | None:
        rows, names = _classes(config, outputs).tolist(), config.id2label
        if _is_multi_label(config):
            return [", ".join(names[label] for label, has in enumerate(row) if has) for row in rows]
        return [names[label] for (label,) in rows]

    def read_labels(self, labels: Sequence[str], config: PreTrainedConfig, model: str) -> list[str]:
        if _is_multi_label(config):
            raise BadArgument("Labels cannot be scored for several labels an input. Leave out the label column.")
        return _class_names(labels, config.id2label, model)

    def score(self, labels: Sequence[str], answers: Sequence[Sequence[str]]) -> tuple[str, float]:
        return "accuracy", metrics.accuracy(labels, answers)


class Reranking(Classification):
    """One score for each query and passage."""

    in_sentence_transformers = True

    def fits(self, config: PreTrainedConfig) -> bool:
        return config.num_labels == 1

    def metric(self, config: PreTrainedConfig, rows: int) -> metrics.Metric:
        return metrics.Ranking()

    def decode(self, outputs: Outputs, batch: Batch, config: PreTrainedConfig, tokenizer: Any) -> list[str] | None:
        return [str(int(score > 0)) for score in outputs["logits"].values[:, 0].tolist()]

    def read_labels(self, labels: Sequence[str], config: PreTrainedConfig, model: str) -> list[str]:
        return _class_names(labels, {0: "0", 1: "1"}, model)


class TokenClassification(Task):
    def metric(self, config: PreTrainedConfig, rows: int) -> metrics.Metric:
        return metrics.SameAnswer(partial(_classes, config), "same label", "tokens")

    def decode(self, outputs: Outputs, batch: Batch, config: PreTrainedConfig, tokenizer: Any) -> list[str] | None:
        if (rows := _real_ids(batch, tokenizer)) is None:
            return None
        tags = [logits.argmax(dim=1).tolist() for logits in outputs["logits"].by_row()]
        return [  # label 0 is the one for no entity
            ", ".join(f"{tokenizer.decode([i])}: {config.id2label[tag]}" for i, tag in zip(*row, strict=True) if tag)
            for row in zip(rows, tags, strict=True)
        ]


class FillMask(Task):
    predicts_tokens = True

    def metric(self, config: PreTrainedConfig, rows: int) -> metrics.Metric:
        return metrics.SameAnswer(partial(_classes, config), "same top word", "tokens")


class QuestionAnswering(Task):
    outputs = ("start_logits", "end_logits")

    def metric(self, config: PreTrainedConfig, rows: int) -> metrics.Metric:
        return metrics.SameAnswer(self._spans, "same span", "inputs")

    def decode(self, outputs: Outputs, batch: Batch, config: PreTrainedConfig, tokenizer: Any) -> list[str] | None:
        if (rows := _real_ids(batch, tokenizer)) is None:
            return None
        spans = zip(rows, self._spans(outputs).tolist(), strict=True)
        return [tokenizer.decode(ids[start : end + 1], skip_special_tokens=True) for ids, (start, end) in spans]

    def read_labels(self, labels: Sequence[str], config: PreTrainedConfig, model: str) -> list[str]:
        return list(map(_plain_span, labels))

    def score(self, labels: Sequence[str], answers: Sequence[Sequence[str]]) -> tuple[str, float]:
        return "accuracy", metrics.accuracy(labels, [list(map(_plain_span, windows)) for windows in answers])

    def _spans(self, outputs: Outputs) -> Tensor:
        """(rows, 2): the first and last token, counted among the real ones."""
        ends = [[int(row.argmax()) if len(row) else 0 for row in outputs[name].by_row()] for name in self.outputs]
        return torch.tensor(ends).T


class SpeechCTC(Task):
    """A letter or a blank for each frame."""

    writes_text = True

    def metric(self, config: PreTrainedConfig, rows: int) -> metrics.Metric:
        return metrics.SameAnswer(partial(_classes, config), "same letter", "frames")

    def decode(self, outputs: Outputs, batch: Batch, config: PreTrainedConfig, tokenizer: Any) -> list[str] | None:
        if not hasattr(tokenizer, "decode"):
            return None
        return [tokenizer.decode(frames.argmax(dim=1).tolist()) for frames in outputs["logits"].by_row()]


class Seq2Seq(Task):
    writes_text = True


class TextGeneration(Seq2Seq):
    predicts_tokens = continues_prompt = True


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
        (Seq2Seq("automatic-speech-recognition", "audio", True), {"whisper": "WhisperForConditionalGeneration"}),
    ],
    "pixel_values": [
        (Classification("image-classification", "images"), auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
        (FeatureExtraction("feature-extraction", "images"), auto.MODEL_MAPPING_NAMES),
    ],
}


def _is_multi_label(config: PreTrainedConfig) -> bool:
    """Whether each label is its own yes or no."""
    return getattr(config, "problem_type", None) == "multi_label_classification" and config.num_labels > 1


def _classes(config: PreTrainedConfig, outputs: Outputs) -> Tensor:
    logits = outputs["logits"].values
    return logits > 0 if _is_multi_label(config) else logits.argmax(dim=1, keepdim=True)


def _class_names(labels: Sequence[str], names: Mapping[int, str], model: str) -> list[str]:
    """A class may be given by its number, or by its name in any case."""

    def key(label: str) -> str:
        return label.casefold().removesuffix(".0")

    known = {str(number): name for number, name in names.items()} | {key(name): name for name in names.values()}
    if unknown := [label for label in labels if key(label) not in known]:
        choices = ", ".join(list(names.values())[:12])
        raise BadArgument(f"{unknown[0]!r} is not a label of {model}. Use {choices}, or their numbers.")
    return [known[key(label)] for label in labels]


def _real_ids(batch: Batch, tokenizer: Any) -> list[list[int]] | None:
    """Each row's ids without its padding, if they can be decoded."""
    if (mask := token_mask(batch)) is None or "input_ids" not in batch or not hasattr(tokenizer, "decode"):
        return None
    return [ids[real].tolist() for ids, real in zip(batch["input_ids"], mask, strict=True)]


def _plain_span(text: str) -> str:
    """Decoding puts spaces around punctuation, and may have lost the case and the accents."""
    joined = regex.sub(r"[\s\p{Mn}]", "", unicodedata.normalize("NFKD", text.casefold()))
    return regex.sub(r"^\p{P}+|\p{P}+$", "", joined)
