"""What a model is for, read from its config. `definitions` has the tasks themselves."""

import inspect
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from workbench.tasks.base import Task
from workbench.tasks.definitions import TASKS
from workbench.tasks.tensors import Batch

__all__ = ["Batch", "Task", "class_name", "encoder_name", "takes_text_and_image", "task_of", "vocabulary_size"]

_TAKES: dict[str, Any] = {"input_ids": "text", "input_values": "audio", "pixel_values": "images"}


def class_name(config: PreTrainedConfig) -> str | None:
    """The transformers class that the checkpoint was saved from, or else the bare model of its type."""
    named = config.architectures or ()
    saved = [name for name in named if hasattr(getattr(transformers, name, None), "main_input_name")]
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


def task_of(model: PreTrainedModel | PreTrainedConfig) -> Task:
    if isinstance(model, PreTrainedModel):
        config, kind = model.config, type(model)
    else:
        config, kind = model, getattr(transformers, class_name(model) or "PreTrainedModel")
    main_input = "" if takes_text_and_image(kind) else kind.main_input_name
    for task, names in TASKS.get(main_input, ()):
        listed = names.get(config.model_type, ())
        if kind.__name__ in ((listed,) if isinstance(listed, str) else listed) and task.fits(config):
            return task
    return Task("forward-pass", _TAKES.get(main_input, "tensors"))


def takes_text_and_image(kind: Any) -> bool:
    """As CLIP and ViLT do. A model that generates takes a text alone too."""
    arguments = inspect.signature(kind.forward).parameters
    return "input_ids" in arguments and "pixel_values" in arguments and not hasattr(kind, "generate")
