"""How a model generates: one set of settings that the original and every variant follow."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from workbench.errors import BadArgument, Unsupported
from workbench.models.generation.decoding import Decoding
from workbench.models.generation.whisper import WhisperDecoding
from workbench.models.loading import Subject

__all__ = ["Decoding", "decoding_for", "decoding_of"]


def decoding_of(model: PreTrainedModel, generate: Mapping[str, Any] | None = None, tokenizer: Any = None) -> Decoding:
    return (WhisperDecoding if model.config.model_type == "whisper" else Decoding)(model, generate, tokenizer)


def decoding_for(subject: Subject, generate: Mapping[str, Any] | None) -> Decoding | None:
    """None for a model that does not generate."""
    if generate and not subject.task.generates:
        raise BadArgument(f"{subject.name} does not generate, so it takes no beams or generate settings.")
    if not subject.task.generates:
        return None
    decoding, name = decoding_of(subject.model, generate, subject.tokenizer), "condition_on_prev_tokens"
    if decoding.whisper and getattr(subject.model.generation_config, name, None) and name not in decoding.asked:
        raise Unsupported(
            f"The checkpoint sets {name}, and no search here prompts a window with the text before it. Turn it off "
            f"with generate={{{name!r}: False}}."
        )
    return decoding
