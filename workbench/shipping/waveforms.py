"""A feature extractor for waveforms and a CTC tokenizer, as settings that NumPy follows alone."""

import random
from typing import Any

from transformers import Wav2Vec2FeatureExtractor

from workbench.errors import BadArgument, Unsupported
from workbench.models.loading import Subject
from workbench.runtime.pipelines.waveforms import ctc_text
from workbench.shipping.tokenizing import SPACED

_PROBE_FRAMES = 2000


def waveform_reading(subject: Subject) -> dict[str, Any]:
    extractor = getattr(subject.processor, "feature_extractor", subject.processor)
    if type(extractor) is not Wav2Vec2FeatureExtractor:
        raise Unsupported(
            f"{type(extractor).__name__} may do more than normalize a waveform, so its features cannot be made without "
            "transformers. Call the model with what the processor gives."
        )
    settings = {"sampling_rate": extractor.sampling_rate, "normalizes": extractor.do_normalize}
    settings["takes_mask"] = extractor.return_attention_mask
    return settings | _letters(subject) if subject.task.writes_text else settings


def _letters(subject: Subject) -> dict[str, Any]:
    """They have given the tokenizer's own text on a probe."""
    tokenizer, ids = subject.tokenizer, range(subject.model.config.vocab_size)
    if not hasattr(tokenizer, "decode"):
        raise BadArgument(f"{subject.name} has no tokenizer to ship. Pass one to wb.load(model, processor=...).")
    delimiter = getattr(tokenizer, "word_delimiter_token", None)
    written = {delimiter: getattr(tokenizer, "replace_word_delimiter_char", " "), tokenizer.pad_token: ""}
    settings = {
        "letters": [written.get(token, token) for token in tokenizer.convert_ids_to_tokens(list(ids))],
        "lower_case": getattr(tokenizer, "do_lower_case", False),
        "spaced": list(SPACED) * bool(tokenizer.clean_up_tokenization_spaces),
    }
    probe = [*ids, *random.Random(0).choices(ids, k=_PROBE_FRAMES)]
    if ctc_text(settings, probe) != tokenizer.decode(probe):
        raise Unsupported(
            f"{type(tokenizer).__name__} does more than join letters, so its text cannot be written without "
            "transformers. Call the model, and decode its logits with the processor."
        )
    return settings
