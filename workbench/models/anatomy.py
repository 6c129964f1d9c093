"""Where each architecture keeps its parts. All three optimizations read this table, and nothing else names a module."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from transformers import PreTrainedConfig


@dataclass(frozen=True)
class AttentionPaths:
    """Paths from a layer to one attention block, which scales its scores by head width ** -0.5."""

    query: str
    key: str
    value: str
    output: str
    norm: str


@dataclass(frozen=True)
class StackPaths:
    """An encoder or a decoder."""

    # Paths from the base model.
    layers: str
    positions: str
    # Paths from a layer.
    attention: AttentionPaths
    up: str
    down: str
    norm: str
    # Names in the config.
    activation: str
    heads: str
    # Whether each norm comes before its block, or after the residual sum.
    norm_first: bool = False
    # Whether positions start after the padding id and count only other tokens, as RoBERTa's do.
    positions_skip_padding: bool = False
    # Parts that only some have: paths from the base model, and for `cross_attention` from a layer.
    words: str | None = None
    token_types: str | None = None
    embedding_norm: str | None = None
    convolutions: tuple[str, ...] = ()
    final_norm: str | None = None
    cross_attention: AttentionPaths | None = None


@dataclass(frozen=True)
class HeadPaths:
    """The steps from hidden states to an output.

    A step is a path from the whole model, or an activation such as `tanh()`; `own()` is the encoder's activation.
    """

    steps: tuple[str, ...]
    first_token: bool = False


@dataclass(frozen=True)
class Anatomy:
    encoder: StackPaths
    decoder: StackPaths | None = None
    heads: Mapping[str, HeadPaths] = field(default_factory=dict)  # by the name of the task


_POOLER = HeadPaths(("pooler.dense", "tanh()"), first_token=True)
_TOKEN_HEADS = {"token-classification": HeadPaths(("classifier",)), "question-answering": HeadPaths(("qa_outputs",))}

_BERT = Anatomy(
    StackPaths(
        words="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        token_types="embeddings.token_type_embeddings",
        embedding_norm="embeddings.LayerNorm",
        layers="encoder.layer",
        attention=AttentionPaths(
            query="attention.self.query",
            key="attention.self.key",
            value="attention.self.value",
            output="attention.output.dense",
            norm="attention.output.LayerNorm",
        ),
        up="intermediate.dense",
        down="output.dense",
        norm="output.LayerNorm",
        activation="hidden_act",
        heads="num_attention_heads",
    ),
    heads={
        **_TOKEN_HEADS,
        "feature-extraction": _POOLER,
        "text-classification": HeadPaths(("bert.pooler.dense", "tanh()", "classifier"), first_token=True),
        "fill-mask": HeadPaths(
            (
                "cls.predictions.transform.dense",
                "own()",
                "cls.predictions.transform.LayerNorm",
                "cls.predictions.decoder",
            )
        ),
    },
)

_ROBERTA = Anatomy(
    replace(_BERT.encoder, positions_skip_padding=True),
    heads={
        **_TOKEN_HEADS,
        "feature-extraction": _POOLER,
        "text-classification": HeadPaths(("classifier.dense", "tanh()", "classifier.out_proj"), first_token=True),
        "fill-mask": HeadPaths(("lm_head.dense", "gelu()", "lm_head.layer_norm", "lm_head.decoder")),
    },
)

_DISTILBERT = Anatomy(
    StackPaths(
        words="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        embedding_norm="embeddings.LayerNorm",
        layers="transformer.layer",
        attention=AttentionPaths(
            "attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"
        ),
        up="ffn.lin1",
        down="ffn.lin2",
        norm="output_layer_norm",
        activation="activation",
        heads="n_heads",
    ),
    heads={
        **_TOKEN_HEADS,
        "text-classification": HeadPaths(("pre_classifier", "relu()", "classifier"), first_token=True),
        "fill-mask": HeadPaths(("vocab_transform", "own()", "vocab_layer_norm", "vocab_projector")),
    },
)


def _whisper_attention(block: str) -> AttentionPaths:
    return AttentionPaths(
        f"{block}.q_proj", f"{block}.k_proj", f"{block}.v_proj", f"{block}.out_proj", f"{block}_layer_norm"
    )


def _whisper_stack(side: str) -> StackPaths:
    return StackPaths(
        positions=f"{side}.embed_positions",
        layers=f"{side}.layers",
        attention=_whisper_attention("self_attn"),
        up="fc1",
        down="fc2",
        norm="final_layer_norm",
        final_norm=f"{side}.layer_norm",
        norm_first=True,
        activation="activation_function",
        heads=f"{side}_attention_heads",
    )


_WHISPER = Anatomy(
    replace(_whisper_stack("encoder"), convolutions=("encoder.conv1", "encoder.conv2")),
    replace(
        _whisper_stack("decoder"), words="decoder.embed_tokens", cross_attention=_whisper_attention("encoder_attn")
    ),
    heads={"automatic-speech-recognition": HeadPaths(("proj_out",))},
)

ANATOMY = {"bert": _BERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA, "distilbert": _DISTILBERT, "whisper": _WHISPER}
TEXT_ENCODERS = tuple(name for name, anatomy in ANATOMY.items() if anatomy.decoder is None)


def departure(config: PreTrainedConfig) -> str | None:
    """How a config of a known type departs from its row of the table, if it does."""
    for flag in ("is_decoder", "add_cross_attention", "is_causal"):
        if getattr(config, flag, False):
            return f"This {config.model_type} sets {flag}, and only its plain form is covered."
    if (positions := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        return f"This {config.model_type} has {positions} positions, and only absolute ones are covered."
    if getattr(config, "quantization_config", None):
        return "The checkpoint is quantized. Start from its floating-point weights."
    if any(name.startswith("AutoModel") for name in getattr(config, "auto_map", None) or ()):
        return f"The checkpoint brings its own code, which may differ from transformers' {config.model_type}."
    return None
