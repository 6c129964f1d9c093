"""What a model is for, read from its config."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto


@dataclass(frozen=True)
class Task:
    name: str
    takes: Literal["text", "pairs", "audio", "images", "tensors"]
    generates: bool = False

    @property
    def takes_text(self) -> bool:
        return self.takes in ("text", "pairs")


FEATURES = Task("feature-extraction", "text")
FILL_MASK = Task("fill-mask", "text")
CLASSIFY = Task("text-classification", "text")
RANK = Task("text-classification", "pairs")  # one score for each query and passage
TAG = Task("token-classification", "text")
ANSWER = Task("question-answering", "pairs")
TRANSCRIBE = Task("automatic-speech-recognition", "audio", generates=True)
REWRITE = Task("text2text-generation", "text", generates=True)
CONTINUE = Task("text-generation", "text", generates=True)
SPELL = Task("automatic-speech-recognition", "audio")  # a letter or a blank for each frame
CLASSIFY_AUDIO = Task("audio-classification", "audio")
AUDIO_FEATURES = Task("feature-extraction", "audio")
CLASSIFY_IMAGE = Task("image-classification", "images")
IMAGE_FEATURES = Task("feature-extraction", "images")
OTHER_AUDIO = Task("forward-pass", "audio")
OTHER_IMAGES = Task("forward-pass", "images")
OTHER = Task("forward-pass", "tensors")
OTHER_TEXT = Task("forward-pass", "text")

_TEXT_TASKS = (
    (REWRITE, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    (CLASSIFY, modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    (TAG, modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
    (ANSWER, modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
    (FILL_MASK, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    (CONTINUE, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    (FEATURES, modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES),
    (FEATURES, modeling_auto.MODEL_MAPPING_NAMES),
)
_AUDIO_TASKS = (
    (SPELL, modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES),
    (CLASSIFY_AUDIO, modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES),
    (AUDIO_FEATURES, modeling_auto.MODEL_MAPPING_NAMES),
)
_IMAGE_TASKS = (
    (CLASSIFY_IMAGE, modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
    (IMAGE_FEATURES, modeling_auto.MODEL_MAPPING_NAMES),
)
# By a model's main input: its tasks with the classes of each, and the task of any other class.
_TASKS = {
    "input_ids": (_TEXT_TASKS, OTHER_TEXT),
    "input_values": (_AUDIO_TASKS, OTHER_AUDIO),
    "pixel_values": (_IMAGE_TASKS, OTHER_IMAGES),
}


def class_name(config: PreTrainedConfig) -> str | None:
    """The transformers class that the checkpoint was saved from, or else the bare model of its type."""
    saved = [
        name for name in config.architectures or () if hasattr(getattr(transformers, name, None), "main_input_name")
    ]
    bare = modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)
    if config.model_type == "whisper":
        bare = "WhisperForConditionalGeneration"
    return saved[0] if saved else bare if isinstance(bare, str) else None


def encoder_name(config: PreTrainedConfig) -> str | None:
    """The class of a type that gives hidden states, with no head and no decoder."""
    names = modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES, modeling_auto.MODEL_MAPPING_NAMES
    return next((name for known in names if isinstance(name := known.get(config.model_type), str)), None)


def vocabulary_size(config: PreTrainedConfig) -> int:
    """Of the tokens that the model takes."""
    config = getattr(config, "text_config", config)
    return getattr(config, "src_vocab_size", None) or config.vocab_size


def is_multi_label(config: PreTrainedConfig) -> bool:
    """Whether each label is its own yes or no."""
    return getattr(config, "problem_type", None) == "multi_label_classification" and config.num_labels > 1


def task_of(model: PreTrainedModel | PreTrainedConfig) -> Task:
    if isinstance(model, PreTrainedModel):
        config, kind = model.config, type(model)
    else:
        config, kind = model, getattr(transformers, class_name(model) or "PreTrainedModel")
    if kind.__name__ == "WhisperForConditionalGeneration":
        return TRANSCRIBE
    if kind.main_input_name not in _TASKS or takes_text_and_image(kind):
        return OTHER
    known, other = _TASKS[kind.main_input_name]
    for task, names in known:
        listed = names.get(config.model_type, ())
        if kind.__name__ in ((listed,) if isinstance(listed, str) else listed):
            return RANK if task is CLASSIFY and config.num_labels == 1 else task
    return other


def takes_text_and_image(kind: Any) -> bool:
    """As CLIP and ViLT do. A model that generates takes a text alone too."""
    arguments = inspect.signature(kind.forward).parameters
    return "input_ids" in arguments and "pixel_values" in arguments and not hasattr(kind, "generate")
