"""What a model is for, read from its config."""

from dataclasses import dataclass
from typing import Literal

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto


@dataclass(frozen=True)
class Task:
    name: str
    takes: Literal["text", "pairs", "audio", "tensors"]
    generates: bool = False


FEATURES = Task("feature-extraction", "text")
FILL_MASK = Task("fill-mask", "text")
CLASSIFY = Task("text-classification", "text")
RANK = Task("text-classification", "pairs")  # one score for each query and passage
TAG = Task("token-classification", "text")
ANSWER = Task("question-answering", "pairs")
TRANSCRIBE = Task("automatic-speech-recognition", "audio", generates=True)
REWRITE = Task("text2text-generation", "text", generates=True)
CONTINUE = Task("text-generation", "text", generates=True)
OTHER = Task("forward-pass", "tensors")
OTHER_TEXT = Task("forward-pass", "text")

_CLASS_NAMES = (
    (REWRITE, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    (CLASSIFY, modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    (TAG, modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
    (ANSWER, modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
    (FILL_MASK, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    (CONTINUE, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    (FEATURES, modeling_auto.MODEL_MAPPING_NAMES),
)


def class_name(config: PreTrainedConfig) -> str | None:
    """The transformers class that the checkpoint was saved from, or else the bare model of its type."""
    saved = [name for name in config.architectures or () if hasattr(transformers, name)]
    bare = modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)
    if config.model_type == "whisper":
        bare = "WhisperForConditionalGeneration"
    return saved[0] if saved else bare if isinstance(bare, str) else None


def task_of(model: PreTrainedModel | PreTrainedConfig) -> Task:
    if isinstance(model, PreTrainedModel):
        config, kind = model.config, type(model)
    else:
        config, kind = model, getattr(transformers, class_name(model) or "PreTrainedModel")
    if kind.__name__ == "WhisperForConditionalGeneration":
        return TRANSCRIBE
    if kind.main_input_name != "input_ids":
        return OTHER
    for task, names in _CLASS_NAMES:
        if names.get(config.model_type) == kind.__name__:
            return RANK if task is CLASSIFY and config.num_labels == 1 else task
    return OTHER_TEXT
