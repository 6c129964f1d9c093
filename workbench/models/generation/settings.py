"""Generation settings as plain values: reading them, checking them, and the lengths that follow from them."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from workbench.errors import BadArgument, named
from workbench.runtime.search.processors import as_list
from workbench.tasks import Batch

# Entries of a generation config that describe the checkpoint, and choose nothing.
DESCRIPTIONS = {"transformers_version", "_from_model_config", "_commit_hash", "_original_object_hash", "_from_pipeline"}
DESCRIPTIONS |= {"lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id", "prev_sot_token_id"}
DESCRIPTIONS |= {"max_initial_timestamp_index", "alignment_heads"}


def with_start(prompt: Tensor, start: int) -> Tensor:
    """`generate()` puts the start token before a text decoder's prompts, if none has it."""
    return torch.nn.functional.pad(prompt, (1, 0), value=start) if (prompt[:, 0] != start).all() else prompt


def prompt_length(model: PreTrainedModel, batch: Batch) -> int:
    if not model.config.is_encoder_decoder:
        return batch["input_ids"].shape[1]
    return batch["decoder_input_ids"].shape[1] if "decoder_input_ids" in batch else 1


def length_limit(settings: Mapping[str, Any], prompt: int, positions: int | None) -> int:
    """The longest sequence, prompt included. Raises if it leaves no room, or if the model cannot reach it."""
    limit = prompt + settings["max_new_tokens"] if "max_new_tokens" in settings else settings["max_length"]
    if limit <= prompt:
        instead = named("max_new_tokens")
        raise BadArgument(f"max_length is {limit}, and counts a prompt of {prompt} tokens. Set {instead} instead.")
    if positions and limit > positions:
        raise BadArgument(
            f"A prompt of {prompt} tokens and {limit - prompt} new ones pass the limit of {positions} positions. "
            "Ask for fewer, or shorten the prompt."
        )
    return limit


def plain_settings(settings: Any) -> dict[str, Any]:
    """As JSON's own types, in which they are checked and saved: arrays and sets become lists.

    A `GenerationConfig` gives the settings that it has, alone or as `generation_config`, under the others.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, re.Pattern):
            flags = "".join(letter for letter in "aimsx" if value.flags & re.RegexFlag[letter.upper()])
            return f"(?{flags}){value.pattern}" if flags else value.pattern
        return sorted(value) if isinstance(value, set | range) else value.tolist()

    try:
        given = {"generation_config": settings} if isinstance(settings, GenerationConfig) else {**settings}
        if (config := given.pop("generation_config", None)) is not None:
            chosen = {name: value for name, value in config.to_dict().items() if value is not None}
            given = {name: chosen[name] for name in chosen if name not in DESCRIPTIONS} | given
        if isinstance(biases := given.get("sequence_bias"), Mapping):  # its keys are tuples
            given["sequence_bias"] = list(biases.items())
        found = json.loads(json.dumps(given, default=plain))
    except (TypeError, AttributeError):
        raise BadArgument(
            f"Generation settings must be a dict of numbers, texts and lists: {settings!r:.200}."
        ) from None
    if isinstance(found.get("repetition_penalty"), int):  # transformers insists on a float
        found["repetition_penalty"] = float(found["repetition_penalty"])
    return found


def _is_id(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _is_forced(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and _is_id(pair[0]) and _is_id(pair[1] or 0)


def _list_of(holds: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(holds, value))


# For some settings: what each must be, in words and as a test.
_RULES: dict[str, tuple[str, Callable[[Any], object]]] = {
    "num_beams num_return_sequences max_length max_new_tokens": ("a whole number from 1 up", lambda n: _is_id(n) and n),
    "min_length min_new_tokens no_repeat_ngram_size": ("a whole number from 0 up", _is_id),
    "length_penalty": ("a number", lambda value: isinstance(value, int | float) and math.isfinite(value)),
    "repetition_penalty": ("a number above 0", lambda value: isinstance(value, float) and 0 < value < math.inf),
    "suppress_tokens begin_suppress_tokens prompt_ids": ("a list of ids", _list_of(_is_id)),
    "forced_bos_token_id": ("an id", _is_id),
    "pad_token_id": ("an id", lambda value: all(isinstance(token, int) for token in as_list(value))),
    "eos_token_id forced_eos_token_id": ("an id or a list of ids", lambda value: all(map(_is_id, as_list(value)))),
    "forced_decoder_ids": ("a list of pairs of a position and an id", _list_of(_is_forced)),
    "bad_words_ids": ("a list of lists of ids", _list_of(_list_of(_is_id))),
    "return_timestamps": ("True or False", lambda value: value in (True, False)),
}


def check_search(settings: Mapping[str, Any]) -> None:
    for names, (wanted, holds) in _RULES.items():
        for name in names.split():
            if settings.get(name) is not None and not holds(settings[name]):
                raise BadArgument(f"{name} must be {wanted}, not {settings[name]!r:.100}.")
    if (settings.get("num_return_sequences") or 1) > (settings.get("num_beams") or math.inf):
        raise BadArgument("num_return_sequences cannot be more than num_beams. Ask for more beams.")
