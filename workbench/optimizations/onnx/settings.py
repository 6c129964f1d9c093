"""Each of `generate()`'s settings: an input of the file, baked into it, without effect on it, or refused by name."""

import math
from collections.abc import Mapping
from typing import Any

from workbench.errors import BadArgument, Unsupported
from workbench.models.generation.followed import (
    BAKED,
    BANS,
    EXTRA_OUTPUTS,
    FOR_WHISPER,
    KNOWN,
    PER_CALL,
    SAMPLING,
    is_unsupported,
    unfollowed,
)
from workbench.models.generation.settings import check_search, plain_settings
from workbench.models.generation.whisper import WHISPER_EXTRAS
from workbench.runtime.search.processors import as_list

_OFF = {"repetition_penalty": 1.0, "min_length": 0, "min_new_tokens": 0}  # what None stands for in a call
_OBJECTS_WITHOUT_EFFECT = ("tokenizer", "assistant_model", "assistant_tokenizer", "synced_gpus")
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate")
_TENSORS = ("inputs_embeds", "encoder_outputs", "past_key_values", "position_ids", "token_type_ids")
_IN_TRANSFORMERS = "Leave it out, or call generate() on the transformers model."
_INSTEAD = {
    "stop_strings": "Cut the decoded text there, or bake a stop of one token in as an eos_token_id. ",
    "sequence_bias": "It takes a bias of -inf, which is a ban. ",
}


def check_supported(settings: Mapping[str, Any]) -> None:
    """For an export."""
    if name := unfollowed(settings):
        raise Unsupported(f"The ONNX graph cannot follow {name}. Turn it off with generate={{{name!r}: None}}.")


def call_settings(arguments: Mapping[str, Any], about: Mapping[str, Any], inputs: Mapping[str, str]) -> dict[str, Any]:
    """What a call changes in a file with this metadata and these inputs. Raises for what the file cannot follow."""
    baked, is_whisper = about["settings"], "input_ids" not in inputs
    given = plain_settings(_without_objects(arguments))
    is_warm = given.get("temperature") != 0 and any(given.get(name) is not None for name in SAMPLING)
    asks = about.get("samples") and is_warm if given.get("do_sample") is None else given["do_sample"]
    if asks or (is_whisper and any(as_list(arguments.get("temperature")))):  # that alone makes Whisper sample
        raise BadArgument(
            "Sampling is out of scope, and not an input of this file, which runs greedy and beam search. "
            f"Pass do_sample=False{' and temperature=0' * is_whisper}, or sample from the transformers model."
        )
    _biases_as_bans(given)
    check_search({name: value for name, value in given.items() if name != "num_return_sequences"})
    if is_whisper and given.get("decoder_start_token_id") not in (None, about["whisper"]["start"]):
        raise BadArgument("Whisper's prompt has a start token of its own. For another, give decoder_input_ids.")
    given |= {name: off for name, off in _OFF.items() if name in baked and given.get(name, off) is None}
    for name in (name for name in BANS if baked.get(name) and not given.get(name, True)):
        advice = f"To turn them off, export with generate={{{name!r}: None}}."
        raise BadArgument(f"A call cannot remove the file's own {name}, and only adds to them. {advice}")
    fixed = BAKED - inputs.keys()
    free = (PER_CALL | BAKED | (FOR_WHISPER if is_whisper else set())) - fixed
    is_greedy = (given.get("num_beams") or baked["num_beams"]) == 1
    for name, value in given.items():
        if name in EXTRA_OUTPUTS and value and given.get("return_dict_in_generate"):
            raise BadArgument(f"The file gives only sequences and their scores, and not {name}. {_IN_TRANSFORMERS}")
        if is_unsupported(name, value) or (is_whisper and name in WHISPER_EXTRAS and _is_on(value)):
            raise BadArgument(f"No ONNX file can follow {name}. {_INSTEAD.get(name, '')}{_IN_TRANSFORMERS}")
        if name in fixed and not (_same(name, value, baked.get(name)) or (is_greedy and name == "early_stopping")):
            raise BadArgument(f"{name} is not an input of this file. Export with generate={ {name: value}!r}.")
        if name not in (KNOWN | {*WHISPER_EXTRAS} if is_whisper else KNOWN - FOR_WHISPER) and value is not None:
            raise BadArgument(f"generate has no setting {name!r} for {about['model_type']}.")
    return {
        name: value
        for name, value in given.items()
        if name in free and (value is not None or name in BAKED) and not (name in BANS and value == baked.get(name))
    }


def _without_objects(arguments: Mapping[str, Any]) -> dict[str, Any]:
    if arguments.get("streamer") is not None:
        raise BadArgument(
            "Streaming is out of scope: the whole search is one call of the file. Leave out streamer, or stream from "
            "the transformers model."
        )
    for name in filter(arguments.get, _CALLBACKS):
        raise BadArgument(
            f"The search runs inside the file, which cannot call {name}. To rule tokens out, pass suppress_tokens, "
            f"bad_words_ids or vocab_mask. {_IN_TRANSFORMERS}"
        )
    for name in (name for name in _TENSORS if arguments.get(name) is not None):
        raise BadArgument(f"The file has no input {name}. {_IN_TRANSFORMERS}")
    dropped = ("streamer", *_OBJECTS_WITHOUT_EFFECT, *_CALLBACKS, "compile_config", "cache_config")
    return {name: value for name, value in arguments.items() if name not in dropped}


def _biases_as_bans(given: dict[str, Any]) -> None:
    """A `sequence_bias` of nothing but -inf is what the masks and `bad_words_ids` express."""
    biases = given.get("sequence_bias")
    if isinstance(biases, list) and all(as_list(pair)[1:] == [-math.inf] and as_list(pair[0]) for pair in biases):
        for ids in (as_list(ids) for ids, _ in given.pop("sequence_bias")):
            name, banned = ("bad_words_ids", ids) if ids[1:] else ("suppress_tokens", ids[0])
            given[name] = [*(given.get(name) or ()), banned]


def _is_on(value: Any) -> bool:
    return value is not None and value is not False and value != "first-segment"


def _same(name: str, value: Any, baked: Any) -> bool:
    """Whether two values of a setting have the same effect. 0 turns a setting off, but is a token like any other."""
    if name.endswith("_id"):
        return sorted(as_list(value), key=str) == sorted(as_list(baked), key=str)
    return (value or None) == (baked or None)
