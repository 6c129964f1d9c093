"""The anatomy table, and the rows of its encoders."""

from dataclasses import replace
from typing import Any

from workbench.models.anatomy import generators
from workbench.models.anatomy.generators import PROJECTIONS
from workbench.models.anatomy.paths import Anatomy, HeadPaths, StackPaths, attention_in

_POOLER = HeadPaths(("pooler.dense", "tanh()"), pooling="first")
_TOKEN_HEADS = {"token-classification": HeadPaths(("classifier",)), "question-answering": HeadPaths(("qa_outputs",))}

_BERT_LAYERS = StackPaths(
    layers="encoder.layer",
    attention=attention_in("attention", "self.query self.key self.value output.dense", "attention.output.LayerNorm"),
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
        "text-classification": HeadPaths(("bert.pooler.dense", "tanh()", "classifier"), pooling="first"),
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
        "text-classification": HeadPaths(("classifier.dense", "tanh()", "classifier.out_proj"), pooling="first"),
        "fill-mask": HeadPaths(("lm_head.dense", "gelu()", "lm_head.layer_norm", "lm_head.decoder")),
    },
)

_DISTILBERT = Anatomy(
    StackPaths(
        token_embeddings="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        embedding_norm="embeddings.LayerNorm",
        layers="transformer.layer",
        attention=attention_in("attention", "q_lin k_lin v_lin out_lin", "sa_layer_norm"),
        up="ffn.lin1",
        down="ffn.lin2",
        norm="output_layer_norm",
        activation="activation",
        heads="n_heads",
    ),
    heads={
        **_TOKEN_HEADS,
        "text-classification": HeadPaths(("pre_classifier", "relu()", "classifier"), pooling="first"),
        "fill-mask": HeadPaths(("vocab_transform", "own()", "vocab_layer_norm", "vocab_projector")),
    },
)


_MPNET = Anatomy(
    replace(
        _BERT_ENCODER,
        attention=attention_in("attention.attn", "q k v o", "attention.LayerNorm"),
        token_types=None,
        positions_skip_padding=True,
        relative_bias="encoder",
    ),
    heads=_ROBERTA.heads,
    assumes={"pad_token_id": 1},
)


def _xlm_activation(config: Any) -> str:
    return "gelu" if config.gelu_activation else "relu"


def _xlm_summary(config: Any) -> dict[str, Any]:
    activation = (f"{config.summary_activation}()",) if config.summary_activation else ()
    is_plain = config.summary_type == "first" and config.summary_use_proj
    return {"steps": ("sequence_summary.summary", *activation) if is_plain else ()}


_XLM = Anatomy(
    StackPaths(
        token_embeddings="embeddings",
        positions="position_embeddings",
        languages="lang_embeddings|",
        embedding_norm="layer_norm_emb",
        layers="attentions",
        attention=attention_in("", "q_lin k_lin v_lin out_lin", "/layer_norm1.{}"),
        up="/ffns.{}.lin1",
        down="/ffns.{}.lin2",
        norm="/layer_norm2.{}",
        activation=_xlm_activation,
        heads="n_heads",
    ),
    heads={
        "token-classification": HeadPaths(("classifier",)),
        "text-classification": HeadPaths((), pooling="first", by_config=_xlm_summary),
        "fill-mask": HeadPaths(("pred_layer.proj",)),
    },
    assumes={"causal": False},
)

_ALBERT = StackPaths(
    layers="encoder.albert_layer_groups",
    shared_groups=True,
    attention=attention_in("attention", "query key value dense", "attention.LayerNorm"),
    up="ffn",
    down="ffn_output",
    norm="full_layer_layer_norm",
)


def _deberta_columns(config: Any) -> dict[str, Any]:
    """Its scale counts the terms that the config lists, even where it has no relative attention to compute them."""
    terms = 1 + len({"c2p", "p2c"} & set(config.pos_att_type or ()))
    head = getattr(config, "attention_head_size", config.hidden_size // config.num_attention_heads)
    is_narrow = getattr(config, "embedding_size", config.hidden_size) != config.hidden_size
    return {
        "score_scale": (head * terms) ** -0.5,
        "relative_embeddings": "encoder" if config.relative_attention and terms > 1 else None,
        "side_convolution": "encoder.conv" if getattr(config, "conv_kernel_size", 0) else None,
        "embedding_projection": "embeddings.embed_proj" if is_narrow else None,
    }


_DEBERTA = Anatomy(
    replace(
        _BERT_ENCODER,
        positions="embeddings.position_embeddings|",
        token_types="embeddings.token_type_embeddings|",
        attention=attention_in(
            "attention", "self.query_proj self.key_proj self.value_proj output.dense", "attention.output.LayerNorm"
        ),
        by_config=_deberta_columns,
    ),
    heads={
        **_TOKEN_HEADS,
        "text-classification": HeadPaths(
            (),
            pooling="first",
            by_config=lambda config: {"steps": ("pooler.dense", f"{config.pooler_hidden_act}()", "classifier")},
        ),
        "fill-mask": replace(_BERT.heads["fill-mask"], by_config=lambda config: {} if config.legacy else {"steps": ()}),
    },
    assumes={"conv_kernel_size": (0, 3), "conv_groups": 1},
)


def _modernbert_head(last: str, pools: bool = False) -> HeadPaths:
    def columns(config: Any) -> dict[str, Any]:
        pooling = {"cls": "first", "mean": "mean"}[config.classifier_pooling] if pools else None
        return {"steps": ("head.dense", f"{config.classifier_activation}()", "head.norm", last), "pooling": pooling}

    return HeadPaths((), by_config=columns)


_MODERNBERT = Anatomy(
    StackPaths(
        token_embeddings="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        layers="layers",
        attention=attention_in("attn", "Wqkv Wqkv Wqkv Wo", "attn_norm"),
        gate="mlp.Wi",
        up="mlp.Wi",
        down="mlp.Wo",
        norm="mlp_norm",
        norm_first=True,
        final_norm="final_norm",
        rotary="rotary_emb",
        activation="hidden_activation",
        by_config=lambda config: {"window": config.sliding_window},
    ),
    heads={
        **dict.fromkeys(_TOKEN_HEADS, _modernbert_head("classifier")),
        "text-classification": _modernbert_head("classifier", pools=True),
        "fill-mask": _modernbert_head("decoder"),
    },
)

_ROTARY_BERT = replace(
    _BERT_ENCODER,
    positions=None,
    token_types="embeddings.token_type_embeddings|",
    rotary="rotary_emb",
    layers="layers",
    attention=attention_in("self_attn", "q_proj k_proj v_proj o_proj", "post_attention_layernorm"),
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    norm="post_mlp_layernorm",
)


def _pooled_classifier(base: str) -> dict[str, HeadPaths]:
    return {"text-classification": HeadPaths((f"{base}.pooler.dense", "tanh()", "classifier"), pooling="first")}


_NOMIC_WORDS = tuple(step.replace("LayerNorm", "layer_norm") for step in _BERT.heads["fill-mask"].steps)
_NOMIC = Anatomy(
    _ROTARY_BERT, heads={**_BERT.heads, **_pooled_classifier("nomic_bert"), "fill-mask": HeadPaths(_NOMIC_WORDS)}
)
_GTE = Anatomy(_ROTARY_BERT, heads={**_ROBERTA.heads, **_pooled_classifier("gte")})
_JINA = Anatomy(replace(_ROTARY_BERT, gate=None, up="mlp.fc1", down="mlp.fc2"), heads=_ROBERTA.heads)
_EUROBERT = Anatomy(
    generators.LLAMA_LAYERS,
    heads={
        "token-classification": HeadPaths(("classifier",)),
        "text-classification": HeadPaths(
            ("dense", "gelu()", "classifier"),
            by_config=lambda config: {"pooling": config.classifier_pooling.replace("bos", "first")},
        ),
        "fill-mask": HeadPaths(("lm_head",)),
    },
)

_VILT = StackPaths(
    root="encoder",
    layers="layer",
    attention=attention_in(
        "attention", "attention.query attention.key attention.value output.dense", "layernorm_before"
    ),
    up="intermediate.dense",
    down="output.dense",
    norm="layernorm_after",
    norm_first=True,
    padding="joined",
)
_VIT = StackPaths(
    layers="layers",
    attention=attention_in("attention", "q_proj k_proj v_proj o_proj", "layernorm_before"),
    up="mlp.fc1",
    down="mlp.fc2",
    norm="layernorm_after",
    norm_first=True,
    padding="none",
)

_CLIP_VISION = replace(
    _VIT,
    root="vision_model",
    layers="encoder.layers",
    attention=attention_in("self_attn", PROJECTIONS, "layer_norm1"),
    norm="layer_norm2",
)
_CLIP_TEXT = replace(_CLIP_VISION, root="text_model", padding="tokens", causal=True, pools=True)

_WAV2VEC2 = Anatomy(
    StackPaths(
        root="encoder",
        layers="layers",
        attention=attention_in("attention", PROJECTIONS, "layer_norm"),
        up="feed_forward.intermediate_dense",
        down="feed_forward.output_dense",
        norm="final_layer_norm",
        by_config=lambda config: {"norm_first": config.do_stable_layer_norm},
        padding="frames",
    ),
    assumes={"add_adapter": False, "adapter_attn_dim": None},
)

ANATOMY = {
    # Text encoders, described whole.
    "bert": _BERT,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "data2vec-text"), _ROBERTA),
    "distilbert": _DISTILBERT,
    "bert-generation": Anatomy(replace(_BERT_ENCODER, token_types=None)),
    "splinter": Anatomy(_BERT_ENCODER),
    "mpnet": _MPNET,
    "xlm": _XLM,
    "deberta-v2": _DEBERTA,  # and v3, whose checkpoints have this type
    "modernbert": _MODERNBERT,
    "nomic_bert": _NOMIC,
    "gte": _GTE,
    "jina_embeddings_v3": _JINA,
    "eurobert": _EUROBERT,
    # Text encoders that keep their own embeddings.
    **dict.fromkeys(("electra", "ernie", "layoutlm", "rembert", "roc_bert", "tapas"), Anatomy(_BERT_LAYERS)),
    "markuplm": Anatomy(replace(_BERT_LAYERS, positions_skip_padding=True)),
    "roformer": Anatomy(replace(_BERT_LAYERS, rotary_table="encoder.embed_positions")),
    "albert": Anatomy(_ALBERT),
    # Images, audio, and text with images.
    **dict.fromkeys(("vit", "deit", "vit_msn"), Anatomy(_VIT)),
    "vit_mae": Anatomy(_VIT, random=True),
    "yolos": Anatomy(replace(_VILT, padding="none", stepwise=True)),
    "vilt": Anatomy(_VILT, random=True),
    "clip": Anatomy(_CLIP_TEXT, second_encoder=_CLIP_VISION),
    "clip_text_model": Anatomy(_CLIP_TEXT),
    "clip_vision_model": Anatomy(_CLIP_VISION),
    **dict.fromkeys(("wav2vec2", "hubert"), _WAV2VEC2),
    # An encoder-decoder of which only the encoder is described.
    "fsmt": Anatomy(replace(generators.BART_LAYERS, sequence_first=True)),
    # Generators, described whole.
    "whisper": generators.WHISPER,
    **dict.fromkeys(("t5", "mt5"), generators.T5),
    "bart": generators.bart(embedding_norm=True, first_position=2),
    "mbart": generators.bart(embedding_norm=True, first_position=2, norm_first=True),
    "marian": generators.bart(),
    "pegasus": generators.bart(norm_first=True),
    "m2m_100": generators.M2M_100,  # and NLLB, whose checkpoints have this type
    "prophetnet": generators.PROPHETNET,
    "gpt2": generators.GPT2,
    "llama": generators.LLAMA,
    "qwen2": generators.QWEN2,
    "qwen3": generators.QWEN3,
    "mistral": generators.MISTRAL,
    "phi3": generators.PHI3,
    "smollm3": generators.SMOLLM3,
    "gemma3_text": generators.GEMMA3_TEXT,
    "gemma3": generators.GEMMA3,
}
