"""Where each architecture keeps its parts. Every optimization reads this table, and nothing else names a module."""

from typing import Any

from transformers import PreTrainedConfig

from workbench.models.anatomy.paths import Anatomy, AttentionPaths, Site, StackPaths, text_config
from workbench.models.anatomy.rows import ANATOMY

__all__ = [
    "ANATOMY",
    "GENERATORS",
    "Anatomy",
    "AttentionPaths",
    "Site",
    "StackPaths",
    "text_config",
    "unsupported_reason",
]

GENERATORS = tuple(name for name, anatomy in ANATOMY.items() if anatomy.decoder)

# Settings that all rows take for granted.
_PLAIN = {"add_cross_attention": False, "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # the others change with the length


def unsupported_reason(config: PreTrainedConfig) -> str | None:
    """Why a checkpoint is not what its row describes, or not transformers' own floating-point layers."""
    if (anatomy := ANATOMY.get(config.model_type)) and (reason := _other_setting(text_config(config), anatomy)):
        return f"This {config.model_type} {reason}."
    if getattr(config, "quantization_config", None):
        return "The checkpoint is quantized. Start from its floating-point weights."
    if _runs_own_code(config):
        return f"The checkpoint brings its own code, which may differ from transformers' {config.model_type}."
    return None


def _other_setting(config: PreTrainedConfig, anatomy: Anatomy) -> str | None:
    paths = anatomy.stacks[0].given(config)
    assumed: dict[str, Any] = _PLAIN | {"is_causal": paths.causal} | ({"is_decoder": False} if anatomy.encoder else {})
    assumed |= {} if paths.rotary else {"position_embedding_type": "absolute"}
    for name, usual in {**assumed, **anatomy.assumes}.items():
        choices = usual if isinstance(usual, tuple) else (usual,)
        if (value := getattr(config, name, None)) not in (None, *choices):
            return f"sets {name} to {value}, and only {' or '.join(map(str, choices))} is covered"
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for settings in (rope, *by_layer_type):
        if (rotation := settings.get("rope_type", "default")) not in _FIXED_ROTATIONS and not paths.rotary_limit:
            return f"has {rotation} rotary scaling, which is not covered"
    return None


def _runs_own_code(config: PreTrainedConfig) -> bool:
    """Many checkpoints still list code from before transformers had their type. It runs only if it was trusted.

    The class of the config shows whether it was, where the checkpoint has a class of its own for that too.
    """
    listed = getattr(config, "auto_map", None) or ()
    is_ignored = "AutoConfig" in listed and type(config).__module__.startswith("transformers.")
    return any(name.startswith("AutoModel") for name in listed) and not is_ignored
