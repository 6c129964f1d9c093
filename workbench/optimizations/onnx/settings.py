"""The generation settings that the search graph does not follow."""

from collections.abc import Mapping
from typing import Any

from workbench.errors import Unsupported

# Settings that change the tokens and that the graph does not follow, each with the value at which it does nothing.
_UNSUPPORTED = {
    "constraints": None,
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "sequence_bias": None,
    "stop_strings": None,
    "token_healing": False,
    "watermarking_config": None,
}


def check_supported(settings: Mapping[str, Any]) -> None:
    for name, idle in _UNSUPPORTED.items():
        if settings.get(name, idle) != idle:
            raise Unsupported(f"The ONNX graph cannot follow {name}. Turn it off with generate={{{name!r}: None}}.")
