"""The rows of the anatomy table."""

from dataclasses import replace
from typing import Any

from workbench.models.anatomy.paths import Anatomy, AttentionPaths, HeadPaths, StackPaths


def _attention(block: str, parts: str, norm: str) -> AttentionPaths:
    """`parts` names the query, key, value and output, each from `block`."""
    query, key, value, output = (f"{block}.{part}".lstrip(".") for part in parts.split())
    return AttentionPaths(query, key, value, output, norm)


_POOLER = HeadPaths(("pooler.dense", "tanh()"), first_token=True)
_TOKEN_HEADS = {"token-classification": HeadPaths(("classifier",)), "question-answering": HeadPaths(("qa_outputs",))}

_BERT_LAYERS = StackPaths(
    layers="encoder.layer",
    attention=_attention("attention", "self.query self.key self.value output.dense", "attention.output.LayerNorm"),
    up="intermediate.dense",
    down="output.dense",
    norm="output.LayerNorm",
)
_BERT_ENCODER = replace(
    _BERT_LAYERS,
    token_embeddings="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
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
        token_embeddings="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        embedding_norm="embeddings.LayerNorm",
        layers="transformer.layer",
        attention=_attention("attention", "q_lin k_lin v_lin out_lin", "sa_layer_norm"),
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


_MPNET = Anatomy(
    replace(
        _BERT_ENCODER,
        attention=_attention("attention.attn", "q k v o", "attention.LayerNorm"),
        token_types=None,
        positions_skip_padding=True,
        relative_bias="encoder",
    ),
    heads=_ROBERTA.heads,
    assumes={"pad_token_id": 1},
)


def _xlm_activation(config: Any) -> str:
    return "gelu" if config.gelu_activation else "relu"


_XLM = Anatomy(
    StackPaths(
        token_embeddings="embeddings",
        positions="position_embeddings",
        languages="lang_embeddings|",
        embedding_norm="layer_norm_emb",
        layers="attentions",
        attention=_attention("", "q_lin k_lin v_lin out_lin", "/layer_norm1.{}"),
        up="/ffns.{}.lin1",
        down="/ffns.{}.lin2",
        norm="/layer_norm2.{}",
        activation=_xlm_activation,
        heads="n_heads",
    ),
    heads={"token-classification": HeadPaths(("classifier",)), "fill-mask": HeadPaths(("pred_layer.proj",))},
    assumes={"causal": False},
)

_ALBERT = StackPaths(
    layers="encoder.albert_layer_groups",
    shared_groups=True,
    attention=_attention("attention", "query key value dense", "attention.LayerNorm"),
    up="ffn",
    down="ffn_output",
    norm="full_layer_layer_norm",
)

_MODERNBERT = StackPaths(
    layers="layers",
    attention=_attention("attn", "Wqkv Wqkv Wqkv Wo", "attn_norm"),
    gate="mlp.Wi",
    up="mlp.Wi",
    down="mlp.Wo",
    norm="mlp_norm",
    norm_first=True,
    rotary="rotary_emb",
    window="sliding_window",
    activation="hidden_activation",
)

_VILT = StackPaths(
    root="encoder",
    layers="layer",
    attention=_attention("attention", "attention.query attention.key attention.value output.dense", "layernorm_before"),
    up="intermediate.dense",
    down="output.dense",
    norm="layernorm_after",
    norm_first=True,
    padding="joined",
)
_VIT = StackPaths(
    layers="layers",
    attention=_attention("attention", "q_proj k_proj v_proj o_proj", "layernorm_before"),
    up="mlp.fc1",
    down="mlp.fc2",
    norm="layernorm_after",
    norm_first=True,
    padding="none",
)

_PROJECTIONS = "q_proj k_proj v_proj out_proj"
_CLIP_VISION = replace(
    _VIT,
    root="vision_model",
    layers="encoder.layers",
    attention=_attention("self_attn", _PROJECTIONS, "layer_norm1"),
    norm="layer_norm2",
)
_CLIP_TEXT = replace(_CLIP_VISION, root="text_model", padding="tokens", causal=True, pools=True)

_WAV2VEC2 = Anatomy(
    StackPaths(
        root="encoder",
        layers="layers",
        attention=_attention("attention", _PROJECTIONS, "layer_norm"),
        up="feed_forward.intermediate_dense",
        down="feed_forward.output_dense",
        norm="final_layer_norm",
        norm_first_by="do_stable_layer_norm",
        padding="frames",
    ),
    assumes={"add_adapter": False, "adapter_attn_dim": None},
)

_PROPHETNET = Anatomy(
    StackPaths(
        root="encoder",
        layers="layers",
        attention=_attention("self_attn", "query_proj key_proj value_proj out_proj", "self_attn_layer_norm"),
        up="feed_forward.intermediate",
        down="feed_forward.output",
        norm="feed_forward_layer_norm",
        activation="activation_function",
        heads="num_encoder_attention_heads",
    ),
    assumes={"add_cross_attention": True},
)


def _bart_stack(side: str, embedding_norm: bool = False, norm_first: bool = False, **changes: Any) -> StackPaths:
    is_decoder = side == "decoder"
    stack = StackPaths(
        root=side,
        token_embeddings="embed_tokens",
        scale_embedding=True,
        positions="embed_positions",
        embedding_norm="layernorm_embedding" if embedding_norm else None,
        layers="layers",
        attention=_attention("self_attn", _PROJECTIONS, "self_attn_layer_norm"),
        cross_attention=_attention("encoder_attn", _PROJECTIONS, "encoder_attn_layer_norm") if is_decoder else None,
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


def _bart(**options: Any) -> Anatomy:
    heads = {"text2text-generation": HeadPaths(("lm_head",), bias="final_logits_bias")}
    return Anatomy(_bart_stack("encoder", **options), _bart_stack("decoder", **options), heads)


_BART_LAYERS = _bart_stack("encoder", token_embeddings=None, scale_embedding=False, positions=None)
_WHISPER = Anatomy(
    _bart_stack(
        "encoder",
        norm_first=True,
        token_embeddings=None,
        convolutions=("conv1", "conv2"),
        padding="none",
        ignores_mask=True,
    ),
    _bart_stack("decoder", norm_first=True, scale_embedding=False),
    heads={"automatic-speech-recognition": HeadPaths(("proj_out",))},
)


def _t5_stack(side: str) -> StackPaths:
    is_decoder = side == "decoder"
    last = "layer.2" if is_decoder else "layer.1"
    return StackPaths(
        root=side,
        token_embeddings="embed_tokens",
        relative_bias="block.0.layer.0.SelfAttention",
        layers="block",
        attention=_attention("layer.0.SelfAttention", "q k v o", "layer.0.layer_norm"),
        cross_attention=_attention("layer.1.EncDecAttention", "q k v o", "layer.1.layer_norm") if is_decoder else None,
        causal=is_decoder,
        gate=f"{last}.DenseReluDense.wi_0|",
        up=f"{last}.DenseReluDense.wi_1|{last}.DenseReluDense.wi",
        down=f"{last}.DenseReluDense.wo",
        norm=f"{last}.layer_norm",
        norm_first=True,
        final_norm="final_layer_norm",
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
    token_embeddings="wte",
    positions="wpe",
    layers="h",
    attention=_attention("attn", "c_attn c_attn c_attn c_proj", "ln_1"),
    causal=True,
    up="mlp.c_fc",
    down="mlp.c_proj",
    norm="ln_2",
    norm_first=True,
    final_norm="ln_f",
    activation="activation_function",
    heads="n_head",
)
_LLAMA_DECODER = StackPaths(
    token_embeddings="embed_tokens",
    rotary="rotary_emb",
    layers="layers",
    causal=True,
    attention=replace(
        _attention("self_attn", "q_proj k_proj v_proj o_proj", "input_layernorm"),
        query_norm="self_attn.q_norm|",
        key_norm="self_attn.k_norm|",
    ),
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    norm="post_attention_layernorm",
    norm_first=True,
    final_norm="norm",
)
_LLAMA = Anatomy(None, _LLAMA_DECODER, _CONTINUES)

ANATOMY = {
    # Text encoders, described whole.
    "bert": _BERT,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "data2vec-text"), _ROBERTA),
    "distilbert": _DISTILBERT,
    "bert-generation": Anatomy(replace(_BERT_ENCODER, token_types=None)),
    "splinter": Anatomy(_BERT_ENCODER),
    "mpnet": _MPNET,
    "xlm": _XLM,
    # Text encoders that keep their own embeddings.
    **dict.fromkeys(("electra", "ernie", "layoutlm", "rembert", "roc_bert", "tapas"), Anatomy(_BERT_LAYERS)),
    "markuplm": Anatomy(replace(_BERT_LAYERS, positions_skip_padding=True)),
    "roformer": Anatomy(replace(_BERT_LAYERS, rotary_table="encoder.embed_positions")),
    "albert": Anatomy(_ALBERT),
    "modernbert": Anatomy(_MODERNBERT),
    # Images, audio, and text with images.
    **dict.fromkeys(("vit", "deit", "vit_msn"), Anatomy(_VIT)),
    "vit_mae": Anatomy(_VIT, random=True),
    "yolos": Anatomy(replace(_VILT, padding="none", stepwise=True)),
    "vilt": Anatomy(_VILT, random=True),
    "clip": Anatomy(_CLIP_TEXT, second_encoder=_CLIP_VISION),
    "clip_text_model": Anatomy(_CLIP_TEXT),
    "clip_vision_model": Anatomy(_CLIP_VISION),
    **dict.fromkeys(("wav2vec2", "hubert"), _WAV2VEC2),
    # Encoder-decoders, of which only the encoder is described.
    "fsmt": Anatomy(replace(_BART_LAYERS, sequence_first=True)),
    "m2m_100": Anatomy(replace(_BART_LAYERS, norm_first=True)),
    "prophetnet": _PROPHETNET,
    # Generators, described whole.
    "whisper": _WHISPER,
    **dict.fromkeys(("t5", "mt5"), _T5),
    "bart": _bart(embedding_norm=True, first_position=2),
    "mbart": _bart(embedding_norm=True, first_position=2, norm_first=True),
    "marian": _bart(),
    "gpt2": Anatomy(None, _GPT2_DECODER, _CONTINUES),
    **dict.fromkeys(("llama", "qwen2", "qwen3"), _LLAMA),
}
