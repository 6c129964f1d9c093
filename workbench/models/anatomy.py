"""Where each architecture keeps its parts. All three optimizations read this table, and nothing else names a module."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedConfig


@dataclass(frozen=True)
class AttentionPaths:
    """Paths from a layer to one attention block. Where query, key and value are one path, it holds them in thirds."""

    query: str
    key: str
    value: str
    output: str
    norm: str
    query_norm: str | None = None  # over each head
    key_norm: str | None = None


@dataclass(frozen=True)
class StackPaths:
    """An encoder or a decoder. `a|b` is whichever of two paths the model has, and `a|` is a part that it may lack."""

    layers: str  # from the base model
    # From a layer.
    attention: AttentionPaths
    up: str
    down: str
    norm: str
    # Names in the config.
    activation: str
    heads: str
    # Whether each norm comes before its block, or after the residual sum.
    norm_first: bool = False
    # Whether attention scores are multiplied by head width ** -0.5.
    scores_scaled: bool = True
    # Whether the config's `scale_embedding` is followed, which multiplies embeddings by width ** 0.5.
    words_scaled: bool = False
    # Whether the residual stream outgrows float16, and so stays in float32.
    wide_residual: bool = False
    # Positions are a learned table, a rotation of queries and keys, or a bias by distance. From the base model.
    positions: str | None = None
    rotary: str | None = None
    relative_bias: str | None = None
    first_position: int = 0
    # Whether positions start after the padding id and count only other tokens, as RoBERTa's do.
    positions_skip_padding: bool = False
    # Parts that only some have, from the base model.
    words: str | None = None
    token_types: str | None = None
    embedding_norm: str | None = None
    convolutions: tuple[str, ...] = ()
    final_norm: str | None = None
    # And from a layer. The activation of `gate` multiplies the output of `up`.
    gate: str | None = None
    cross_attention: AttentionPaths | None = None


@dataclass(frozen=True)
class HeadPaths:
    """The steps from hidden states to an output.

    A step is a path from the whole model, or an activation such as `tanh()`; `own()` is the encoder's activation.
    """

    steps: tuple[str, ...]
    first_token: bool = False
    scaled_by: str | None = None  # a flag in the config, under which the input is multiplied by width ** -0.5
    bias: str | None = None  # a buffer that is added at the end


@dataclass(frozen=True)
class Anatomy:
    encoder: StackPaths | None
    decoder: StackPaths | None = None
    heads: Mapping[str, HeadPaths] = field(default_factory=dict)  # by the name of the task

    def activation(self, config: PreTrainedConfig) -> str:
        stack = self.encoder or self.decoder
        assert stack
        return getattr(config, stack.activation)


_POOLER = HeadPaths(("pooler.dense", "tanh()"), first_token=True)
_TOKEN_HEADS = {"token-classification": HeadPaths(("classifier",)), "question-answering": HeadPaths(("qa_outputs",))}

_BERT_ENCODER = StackPaths(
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
)
_BERT = Anatomy(
    _BERT_ENCODER,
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
    replace(_BERT_ENCODER, positions_skip_padding=True),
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


def _bart_attention(block: str) -> AttentionPaths:
    query, key, value, output = (f"{block}.{part}_proj" for part in ("q", "k", "v", "out"))
    return AttentionPaths(query, key, value, output, f"{block}_layer_norm")


def _bart_stack(side: str, embedding_norm: bool = False, norm_first: bool = False, **changes: Any) -> StackPaths:
    stack = StackPaths(
        words=f"{side}.embed_tokens",
        words_scaled=True,
        positions=f"{side}.embed_positions",
        embedding_norm=f"{side}.layernorm_embedding" if embedding_norm else None,
        layers=f"{side}.layers",
        attention=_bart_attention("self_attn"),
        cross_attention=_bart_attention("encoder_attn") if side == "decoder" else None,
        up="fc1",
        down="fc2",
        norm="final_layer_norm",
        norm_first=norm_first,
        final_norm=f"{side}.layer_norm" if norm_first else None,
        activation="activation_function",
        heads=f"{side}_attention_heads",
    )
    return replace(stack, **changes)


def _bart(**options: Any) -> Anatomy:
    heads = {"text2text-generation": HeadPaths(("lm_head",), bias="final_logits_bias")}
    return Anatomy(_bart_stack("encoder", **options), _bart_stack("decoder", **options), heads)


_WHISPER = Anatomy(
    _bart_stack("encoder", norm_first=True, words=None, convolutions=("encoder.conv1", "encoder.conv2")),
    _bart_stack("decoder", norm_first=True, words_scaled=False),
    heads={"automatic-speech-recognition": HeadPaths(("proj_out",))},
)


def _t5_attention(block: str, name: str) -> AttentionPaths:
    query, key, value, output = (f"{block}.{name}.{part}" for part in "qkvo")
    return AttentionPaths(query, key, value, output, f"{block}.layer_norm")


def _t5_stack(side: str) -> StackPaths:
    last = "layer.2" if side == "decoder" else "layer.1"
    return StackPaths(
        words=f"{side}.embed_tokens",
        relative_bias=f"{side}.block.0.layer.0.SelfAttention",
        layers=f"{side}.block",
        attention=_t5_attention("layer.0", "SelfAttention"),
        cross_attention=_t5_attention("layer.1", "EncDecAttention") if side == "decoder" else None,
        gate=f"{last}.DenseReluDense.wi_0|",
        up=f"{last}.DenseReluDense.wi_1|{last}.DenseReluDense.wi",
        down=f"{last}.DenseReluDense.wo",
        norm=f"{last}.layer_norm",
        norm_first=True,
        final_norm=f"{side}.final_layer_norm",
        scores_scaled=False,
        wide_residual=True,
        activation="dense_act_fn",
        heads="num_heads",
    )


_T5 = Anatomy(
    _t5_stack("encoder"),
    _t5_stack("decoder"),
    heads={"text2text-generation": HeadPaths(("lm_head",), scaled_by="scale_decoder_outputs")},
)

_CONTINUES = {"text-generation": HeadPaths(("lm_head",))}
_GPT2_DECODER = StackPaths(
    words="wte",
    positions="wpe",
    layers="h",
    attention=AttentionPaths("attn.c_attn", "attn.c_attn", "attn.c_attn", "attn.c_proj", "ln_1"),
    up="mlp.c_fc",
    down="mlp.c_proj",
    norm="ln_2",
    norm_first=True,
    final_norm="ln_f",
    activation="activation_function",
    heads="n_head",
)
_LLAMA_DECODER = StackPaths(
    words="embed_tokens",
    rotary="rotary_emb",
    layers="layers",
    attention=AttentionPaths(
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "self_attn.o_proj",
        "input_layernorm",
        query_norm="self_attn.q_norm|",
        key_norm="self_attn.k_norm|",
    ),
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    norm="post_attention_layernorm",
    norm_first=True,
    final_norm="norm",
    activation="hidden_act",
    heads="num_attention_heads",
)
_LLAMA = Anatomy(None, _LLAMA_DECODER, _CONTINUES)

ANATOMY = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": _DISTILBERT,
    "whisper": _WHISPER,
    "t5": _T5,
    "mt5": _T5,
    "bart": _bart(embedding_norm=True, first_position=2),
    "mbart": _bart(embedding_norm=True, first_position=2, norm_first=True),
    "marian": _bart(),
    "gpt2": Anatomy(None, _GPT2_DECODER, _CONTINUES),
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
}
TEXT_ENCODERS = tuple(name for name, anatomy in ANATOMY.items() if anatomy.decoder is None)
GENERATORS = tuple(name for name, anatomy in ANATOMY.items() if anatomy.decoder)

# Settings that the table's rows take for granted.
_PLAIN = {
    "add_cross_attention": False,
    "position_embedding_type": "absolute",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
}
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # the others change with the length


def departure(config: PreTrainedConfig) -> str | None:
    """How a config of a known type departs from its row of the table, if it does."""
    anatomy = ANATOMY[config.model_type]
    plain = _PLAIN | {"is_causal": not anatomy.encoder} | ({} if anatomy.decoder else {"is_decoder": False})
    for name, usual in plain.items():
        if (value := getattr(config, name, None)) not in (None, usual):
            return f"This {config.model_type} sets {name} to {value}, and only {usual} is covered."
    rotation = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if rotation not in _FIXED_ROTATIONS:
        return f"This {config.model_type} has {rotation} rotary scaling, which is not covered."
    if getattr(config, "quantization_config", None):
        return "The checkpoint is quantized. Start from its floating-point weights."
    if any(name.startswith("AutoModel") for name in getattr(config, "auto_map", None) or ()):
        return f"The checkpoint brings its own code, which may differ from transformers' {config.model_type}."
    return None
