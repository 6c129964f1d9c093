"""Where each architecture keeps its parts. Every optimization reads this table, and nothing else names a module."""

from collections.abc import Set

from transformers import PreTrainedConfig

from workbench.models.anatomy.paths import Anatomy, AttentionPaths, Site, StackPaths
from workbench.models.anatomy.rows import ANATOMY

__all__ = [
    "ANATOMY",
    "GENERATORS",
    "Anatomy",
    "AttentionPaths",
    "Site",
    "StackPaths",
    "missing_feature",
    "unsupported_reason",
]

GENERATORS = tuple(name for name, anatomy in ANATOMY.items() if anatomy.decoder)

# Settings that all rows take for granted.
_PLAIN = {
    "add_cross_attention": False,
    "position_embedding_type": "absolute",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
}
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # the others change with the length
_IN_WORDS = {"window": "a sliding window", "relative_bias": "a relative-position bias", "rotary": "rotary positions"}


def unsupported_reason(config: PreTrainedConfig) -> str | None:
    """Why a checkpoint is not what its row describes, or not transformers' own floating-point layers."""
    if anatomy := ANATOMY.get(config.model_type):
        plain = _PLAIN | {"is_causal": anatomy.stacks[0].causal} | ({"is_decoder": False} if anatomy.encoder else {})
        for name, usual in {**plain, **anatomy.assumes}.items():
            if (value := getattr(config, name, None)) not in (None, usual):
                return f"This {config.model_type} sets {name} to {value}, and only {usual} is covered."
        rope = getattr(config, "rope_parameters", None) or {}
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        for settings in (rope, *by_layer_type):
            if (rotation := settings.get("rope_type", "default")) not in _FIXED_ROTATIONS:
                return f"This {config.model_type} has {rotation} rotary scaling, which is not covered."
    if getattr(config, "quantization_config", None):
        return "The checkpoint is quantized. Start from its floating-point weights."
    if any(name.startswith("AutoModel") for name in getattr(config, "auto_map", None) or ()):
        return f"The checkpoint brings its own code, which may differ from transformers' {config.model_type}."
    return None


def missing_feature(model_type: str, paths: StackPaths, implemented: Set[str], backend: str) -> str | None:
    """Why a back end that lists these features cannot compute a stack. A short probe need not show it."""
    missing = [_IN_WORDS.get(name, f"the feature {name}") for name in paths.features if name not in implemented]
    return f"{model_type} has {' and '.join(missing)}, which {backend} lacks." if missing else None
