"""The rows of the encoder-decoders and of the decoders, which also serve as embedders."""

from dataclasses import replace
from typing import Any

from workbench.models.anatomy.paths import Anatomy, HeadPaths, StackPaths, attention_in

PROJECTIONS = "q_proj k_proj v_proj out_proj"


def _bart_stack(side: str, embedding_norm: bool = False, norm_first: bool = False, **changes: Any) -> StackPaths:
    is_decoder = side == "decoder"
    stack = StackPaths(
        root=side,
        token_embeddings="embed_tokens",
        by_config=lambda config: {"scale_embedding": config.scale_embedding},
        positions="embed_positions",
        embedding_norm="layernorm_embedding" if embedding_norm else None,
        layers="layers",
        attention=attention_in("self_attn", PROJECTIONS, "self_attn_layer_norm"),
        cross_attention=attention_in("encoder_attn", PROJECTIONS, "encoder_attn_layer_norm") if is_decoder else None,
        up="fc1",
        down="fc2",
        norm="final_layer_norm",
        norm_first=norm_first,
        final_norm="layer_norm" if norm_first else None,
        causal=is_decoder,
        activation="activation_function",
        heads=f"{side}_attention_heads",
    )
    return replace(stack, **changes)


def bart(**options: Any) -> Anatomy:
    heads = {"text2text-generation": HeadPaths(("lm_head",), bias="final_logits_bias")}
    return Anatomy(_bart_stack("encoder", **options), _bart_stack("decoder", **options), heads)


BART_LAYERS = _bart_stack("encoder", token_embeddings=None, by_config=None, positions=None)
M2M_100 = replace(
    bart(norm_first=True, positions_skip_padding=True, sinusoidal=True),
    heads={"text2text-generation": HeadPaths(("lm_head",))},
)
WHISPER = Anatomy(
    _bart_stack(
        "encoder",
        norm_first=True,
        token_embeddings=None,
        convolutions=("conv1", "conv2"),
        padding="none",
        ignores_mask=True,
    ),
    _bart_stack("decoder", norm_first=True, by_config=None),
    heads={"automatic-speech-recognition": HeadPaths(("proj_out",))},
)


def _prophetnet_stack(side: str, **changes: Any) -> StackPaths:
    return StackPaths(
        root=side,
        token_embeddings="word_embeddings",
        positions="position_embeddings",
        embedding_norm="embeddings_layer_norm",
        layers="layers",
        attention=attention_in("self_attn", _PROPHETNET_PROJECTIONS, "self_attn_layer_norm"),
        up="feed_forward.intermediate",
        down="feed_forward.output",
        norm="feed_forward_layer_norm",
        activation="activation_function",
        heads=f"num_{side}_attention_heads",
        by_config=lambda config: {"first_position": config.pad_token_id + 1},
        **changes,
    )


_PROPHETNET_PROJECTIONS = "query_proj key_proj value_proj out_proj"
PROPHETNET = Anatomy(
    _prophetnet_stack("encoder", clamps_positions=True),
    _prophetnet_stack(
        "decoder",
        causal=True,
        cross_attention=attention_in("cross_attn", _PROPHETNET_PROJECTIONS, "cross_attn_layer_norm"),
        stream_embeddings="ngram_embeddings",
        distance_projection="self_attn.relative_pos_embeddings",
    ),
    heads={"text2text-generation": HeadPaths(("lm_head",))},
    assumes={"add_cross_attention": True},
)


def _t5_stack(side: str) -> StackPaths:
    is_decoder = side == "decoder"
    last = "layer.2" if is_decoder else "layer.1"
    return StackPaths(
        root=side,
        token_embeddings="embed_tokens",
        relative_bias="block.0.layer.0.SelfAttention",
        layers="block",
        attention=attention_in("layer.0.SelfAttention", "q k v o", "layer.0.layer_norm"),
        cross_attention=attention_in("layer.1.EncDecAttention", "q k v o", "layer.1.layer_norm")
        if is_decoder
        else None,
        causal=is_decoder,
        gate=f"{last}.DenseReluDense.wi_0|",
        up=f"{last}.DenseReluDense.wi_1|{last}.DenseReluDense.wi",
        down=f"{last}.DenseReluDense.wo",
        norm=f"{last}.layer_norm",
        norm_first=True,
        final_norm="final_layer_norm",
        score_scale=1.0,
        wide_residual=True,
        activation="dense_act_fn",
        heads="num_heads",
    )


T5 = Anatomy(
    _t5_stack("encoder"),
    _t5_stack("decoder"),
    heads={
        "text2text-generation": HeadPaths(
            ("lm_head",), by_config=lambda config: {"scaled": getattr(config, "scale_decoder_outputs", False)}
        )
    },
)

_CONTINUES = HeadPaths(("lm_head",))
_GPT2_DECODER = StackPaths(
    token_embeddings="wte",
    positions="wpe",
    layers="h",
    attention=attention_in("attn", "c_attn c_attn c_attn c_proj", "ln_1"),
    causal=True,
    up="mlp.c_fc",
    down="mlp.c_proj",
    norm="ln_2",
    norm_first=True,
    final_norm="ln_f",
    activation="activation_function",
    heads="n_head",
)
GPT2 = Anatomy(None, _GPT2_DECODER, {"text-generation": _CONTINUES})

LLAMA_LAYERS = StackPaths(
    token_embeddings="embed_tokens",
    rotary="rotary_emb",
    layers="layers",
    attention=attention_in("self_attn", "q_proj k_proj v_proj o_proj", "input_layernorm"),
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    norm="post_attention_layernorm",
    norm_first=True,
    final_norm="norm",
)
_NORMED_HEADS = replace(LLAMA_LAYERS.attention, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
_DECODER_HEADS = {
    "text-generation": _CONTINUES,
    "text-classification": HeadPaths(("score",), pooling="last"),
    "token-classification": HeadPaths(("score",)),
}


def _llama_columns(config: Any) -> dict[str, Any]:
    """Embedders made from decoders may see both ways."""
    causal = getattr(config, "is_causal", None) is not False and not getattr(
        config, "use_bidirectional_attention", None
    )
    return {"causal": causal, "fills_cache": not causal}


def _windowed_columns(config: Any) -> dict[str, Any]:
    """A causal window counts the query itself, and one that sees both ways is the farthest distance."""
    columns, kinds = _llama_columns(config), getattr(config, "layer_types", None)
    slides = config.sliding_window is not None and (not kinds or "sliding_attention" in kinds)
    return columns | {"window": config.sliding_window - columns["causal"] if slides else None}


def _phi3_columns(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    limit = rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else None
    return _windowed_columns(config) | {"rotary_limit": limit}


def _gemma3_columns(config: Any) -> dict[str, Any]:
    columns = _windowed_columns(config) | {"score_scale": config.query_pre_attn_scalar**-0.5}
    if config.use_bidirectional_attention and columns["window"] is not None:
        # The saved value spans both sides. Versions of transformers differ by one in the half that they keep of it.
        columns["window"] = config.to_dict()["sliding_window"] // 2
    return columns


def _llama(by_config: Any, **changes: Any) -> Anatomy:
    return Anatomy(
        None, replace(LLAMA_LAYERS, causal=True, by_config=by_config, **changes), _DECODER_HEADS, embeds=True
    )


LLAMA = _llama(_llama_columns)
QWEN2 = _llama(_windowed_columns)
QWEN3 = _llama(_windowed_columns, attention=_NORMED_HEADS)
SMOLLM3 = _llama(_windowed_columns, rotary_if="self_attn.use_rope")
_ONE_LAYER_TYPE = {"layer_types": None}  # their own code would ignore the list
MISTRAL = replace(_llama(_windowed_columns), assumes=_ONE_LAYER_TYPE)
PHI3 = replace(
    _llama(
        _phi3_columns,
        attention=attention_in("self_attn", "qkv_proj qkv_proj qkv_proj o_proj", "input_layernorm"),
        gate="mlp.gate_up_proj",
        up="mlp.gate_up_proj",
    ),
    assumes=_ONE_LAYER_TYPE,
)
_GEMMA3: dict[str, Any] = {
    "scale_embedding": True,
    "attention": replace(_NORMED_HEADS, output_norm="post_attention_layernorm"),
    "norm": "pre_feedforward_layernorm",
    "down_norm": "post_feedforward_layernorm",
    "norm_adds_one": True,
    "wide_residual": True,
    "activation": "hidden_activation",
}
_CAPPED = replace(_CONTINUES, by_config=lambda config: {"softcap": config.final_logit_softcapping})
GEMMA3_TEXT = replace(
    _llama(_gemma3_columns, **_GEMMA3),
    heads={**_DECODER_HEADS, "text-generation": _CAPPED},
    assumes={"attn_logit_softcapping": None},
)
GEMMA3 = Anatomy(
    None,
    _llama(_gemma3_columns, root="language_model", takes_images=True, **_GEMMA3).decoder,
    heads={"text-generation": _CONTINUES},  # its own code does not cap the logits
    assumes=GEMMA3_TEXT.assumes,
)
