"""Jagged substitution: layers on packed tokens, with no work spent on padding."""

import warnings
from functools import partial
from typing import Any, cast

from workbench.data.calibration import own_calibration
from workbench.data.transcripts import Transcript, long_form_of, transcribed, transcription_settings
from workbench.errors import BadArgument, Unsupported
from workbench.measure.reference_pipeline import verify_conversion
from workbench.models.copies import model_in
from workbench.models.generation import decoding_for
from workbench.models.generation.followed import for_our_search, unfollowed
from workbench.models.loading import Subject
from workbench.models.loading.adapters import merged
from workbench.optimizations.jagged import JAGGED
from workbench.optimizations.jagged.generation import backend_of
from workbench.optimizations.jagged.lossy import PRECISIONS, LossyJagged
from workbench.optimizations.packed.conversion import Model, describe, revert
from workbench.runtime.long_form import prompt_ids

__all__ = ["describe", "revert", "substitute", "transcribe"]


def substitute(model: Model | Subject, precision: str | None = None, calibration: Any = None) -> Model:
    """An eval-mode copy with its own weights, called the same way. Call it under `torch.no_grad()`.

    `model` is a transformers model, or a module that holds one, such as a `SentenceTransformer`. Given what
    `wb.load` returns, it converts the model inside, and calibrates with its processor.
    An adapter is merged into the copy. In float32 on a CPU, its `generate()` runs on our kernels too.
    `precision` is "bf16" or "int8", for the linear layers of a float32 model on a CPU. Both are lossy.
    `calibration` is inputs for int8 to learn from, in any form that `compare` takes; None is a built-in sample.
    """
    if precision not in (None, *PRECISIONS):
        raise BadArgument(
            f"Unknown precision {precision!r}. Choose {' or '.join(PRECISIONS)}, or None for the model's."
        )
    if calibration is not None and precision != "int8":
        raise BadArgument("calibration is for precision='int8' only.")
    subject = model if isinstance(model, Subject) else None
    model = merged(cast(Model, subject.model if subject else model))
    if precision is None:
        converted = JAGGED.apply(model)
    else:
        converted = LossyJagged(precision).calibrated(model, partial(own_calibration, subject or model, calibration))
    verify_conversion(model, converted, is_lossy=precision is not None)
    return converted


def transcribe(
    model: Any,
    processor: Any,
    audio: Any,
    language: str | None = None,
    prompt: str | None = None,
    num_beams: int | None = None,
    **settings: Any,
) -> Transcript:
    """A converted Whisper on a recording of any length, as its saved folder runs it.

    `audio` is a file, or an array of samples at 16 kHz. `prompt` is a text with names and terms as they should be
    spelled. Other `settings`, such as `task` and `ban_words`, are those of `generate`, for each window.
    """
    subject = Subject("The model", model_in(model), processor)
    if subject.model.config.model_type != "whisper" or not hasattr(subject.tokenizer, "backend_tokenizer"):
        raise BadArgument("transcribe takes a converted Whisper, its processor, and then the audio.")
    given, tokenizer = transcription_settings(language=language, num_beams=num_beams, **settings), subject.tokenizer
    if prompt is not None:
        given["prompt_ids"] = prompt_ids(prompt, tokenizer.backend_tokenizer, subject.model.config.max_target_positions)
    decoding = decoding_for(subject, given)
    assert decoding
    if name := unfollowed(decoding.settings):
        raise BadArgument(f"transcribe cannot follow {name}. Leave it out, or call the model's generate().")
    if not (backend := backend_of(model, for_our_search(decoding))):
        cause = describe(model) or "Convert it with substitute first."
        raise Unsupported(f"transcribe needs a model whose steps run on our kernels. {cause}")
    config = long_form_of(subject, decoding, decoding.settings)
    transcript = transcribed(backend, audio, config, tokenizer.backend_tokenizer.decode)
    for note in transcript.notes:
        warnings.warn(note, stacklevel=2)
    return transcript
