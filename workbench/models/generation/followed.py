"""Which of `generate()`'s settings our searches follow: that in an ONNX file, and the runtime's own."""

from collections.abc import Mapping
from typing import Any

from workbench.models.generation.bans import BAN_SETTINGS
from workbench.models.generation.decoding import Decoding
from workbench.models.generation.settings import DESCRIPTIONS
from workbench.models.generation.whisper import WHISPER_SETTINGS

SEARCH_INPUTS = ("num_beams", "num_return_sequences", "length_penalty", "repetition_penalty")
BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", *BAN_SETTINGS)
_LENGTHS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens")
PER_CALL = {*SEARCH_INPUTS, *_LENGTHS, *BANS, "pad_token_id", "decoder_start_token_id", "return_dict_in_generate"}
FOR_WHISPER = {*WHISPER_SETTINGS, "forced_decoder_ids"}
BAKED = {"early_stopping", "eos_token_id", "no_repeat_ngram_size", "renormalize_logits"}
BAKED |= {"forced_bos_token_id", "forced_eos_token_id"}
SAMPLING = {"temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
EXTRA_OUTPUTS = {"output_attentions", "output_hidden_states", "output_logits"}
# These choose how transformers computes the tokens, and not which.
_WITHOUT_EFFECT = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "output_scores", "bos_token_id"),
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "target_lookbehind"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", *SAMPLING, *EXTRA_OUTPUTS, *DESCRIPTIONS),
}
# These change the tokens, and no search of ours follows them. Each is off when it is empty, or has the value here.
_UNSUPPORTED = {
    **dict.fromkeys(("constraints", "force_words_ids", "sequence_bias", "stop_strings", "max_time", "token_healing")),
    **dict.fromkeys(("diversity_penalty", "dola_layers", "penalty_alpha", "watermarking_config")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "remove_invalid_values")),
    **dict.fromkeys(("is_assistant", "assistant_ensemble_weight")),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
}
KNOWN = {*PER_CALL, *FOR_WHISPER, *BAKED, *_WITHOUT_EFFECT, *_UNSUPPORTED, "do_sample"}


def unfollowed(settings: Mapping[str, Any]) -> str | None:
    """The name of one that is on, and not followed. A setting that a newer transformers has added is such a one."""
    names = (name for name, value in settings.items() if is_unsupported(name, value) or (value and name not in KNOWN))
    return next(names, None)


def is_unsupported(name: str, value: Any) -> bool:
    if name == "cache_implementation":
        return value == "quantized"
    return name in _UNSUPPORTED and bool(value) and value != _UNSUPPORTED[name]


def for_our_search(decoding: Decoding) -> dict[str, Any] | None:
    """The settings that the runtime's search reads, but for its limit. None if it does not follow them all."""
    if unfollowed(settings := decoding.settings):
        return None
    read = {*SEARCH_INPUTS, *BANS, *BAKED, *SAMPLING, "min_length", "min_new_tokens", "decoder_start_token_id"}
    found = {name: value for name, value in settings.items() if name in read}
    found.setdefault("decoder_start_token_id", settings.get("bos_token_id"))
    if decoding.whisper:
        found["max_initial_timestamp_index"] = decoding.whisper.latest_first_timestamp
    return found
