"""The anatomy table, and the rows of its encoders."""

from dataclasses import replace
from typing import Any

from workbench.models.anatomy import generators
from workbench.models.anatomy.generators import PROJECTIONS
from workbench.models.anatomy.paths import Anatomy, HeadPaths, PatchPaths, StackPaths, WavePaths, attention_in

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
    return {"steps": ("sequence_summary.summary", *activation), "pooling": "first"} if is_plain else {}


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
        "text-classification": HeadPaths((), by_config=_xlm_summary),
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
_VIT_LAYERS = StackPaths(
    layers="layers",
    attention=attention_in("attention", "q_proj k_proj v_proj o_proj", "layernorm_before"),
    up="mlp.fc1",
    down="mlp.fc2",
    norm="layernorm_after",
    norm_first=True,
    padding="none",
)
_VIT_PATCHES = PatchPaths("embeddings.patch_embeddings.projection", "embeddings.position_embeddings")


def _image_classifier(pooling: Any) -> dict[str, HeadPaths]:
    return {"image-classification": HeadPaths(("classifier",), pooling)}


def _vit(*leading: str, pooler: tuple[str, ...] = ("pooler",)) -> Anatomy:
    patches = replace(_VIT_PATCHES, leading=tuple(f"embeddings.{token}" for token in leading))
    pooled = replace(_POOLER, by_config=lambda config: {"steps": ("pooler.dense", f"{config.pooler_act}()")})
    heads = _image_classifier("first") | ({"feature-extraction": pooled} if pooler else {})
    return Anatomy(replace(_VIT_LAYERS, patches=patches, final_norm="layernorm", pooler=pooler), heads=heads)


def _dinov2(**patches: str) -> Anatomy:
    """The second of two paths is that of transformers 5.17."""
    parts = [f"{part[0]}_proj|attention.attention.{part}" for part in ("query", "key", "value")]
    attention = attention_in("attention", " ".join([*parts, "o_proj|attention.output.dense"]), "norm1")
    gated = {"gate": "mlp.gate_proj|mlp.weights_in", "up": "mlp.up_proj|mlp.weights_in"}
    gated |= {"down": "mlp.down_proj|mlp.weights_out"}
    stack = replace(
        _VIT_LAYERS,
        patches=replace(_VIT_PATCHES, leading=("embeddings.cls_token",), **patches),
        layers="encoder.layer",
        attention=replace(attention, output_scale="layer_scale1.lambda1"),
        norm="norm2",
        down_scale="layer_scale2.lambda1",
        final_norm="layernorm",
        pooler=("first",),
        activation=lambda config: "silu" if config.use_swiglu_ffn else config.hidden_act,
        by_config=lambda config: gated if config.use_swiglu_ffn else {},
    )
    return Anatomy(stack, heads={**_image_classifier("first patches"), "feature-extraction": HeadPaths((), "first")})


_TOWER = replace(
    _VIT_LAYERS,
    layers="encoder.layers",
    attention=attention_in("self_attn", PROJECTIONS, "layer_norm1"),
    norm="layer_norm2",
)
_TOWER_PATCHES = PatchPaths("embeddings.patch_embedding", "embeddings.position_embedding.weight")
_SIGLIP_VISION = replace(
    _TOWER, root="vision_model", patches=_TOWER_PATCHES, final_norm="post_layernorm", pooler=("head",)
)
_CLIP_VISION = replace(
    _TOWER,
    root="vision_model",
    patches=replace(_TOWER_PATCHES, leading=("embeddings.class_embedding",)),
    embedding_norm="pre_layrnorm",
    pooler=("first", "post_layernorm"),
)
# SigLIP's texts are padded to one length and given no mask, and it pools at the last position.
_SIGLIP_TEXT = replace(
    _TOWER,
    root="text_model",
    token_embeddings="embeddings.token_embedding",
    positions="embeddings.position_embedding",
    final_norm="final_layer_norm",
    pools=True,
)
_CLIP_TEXT = replace(_SIGLIP_TEXT, padding="tokens", causal=True)


def _wav2vec2(returns_features: bool) -> Anatomy:
    front = WavePaths(
        layers="feature_extractor.conv_layers.{}.{}",
        norm="feature_projection.layer_norm|",
        projection="feature_projection.projection",
        positions="encoder.pos_conv_embed.conv",
        returns_features=returns_features,
    )

    def columns(config: Any) -> dict[str, Any]:
        """With a batch norm, the model's own code runs up to the layers."""
        norm = "final_norm" if config.do_stable_layer_norm else "embedding_norm"
        ends = {} if getattr(config, "conv_pos_batch_norm", False) else {"waveform": front, norm: "encoder.layer_norm"}
        return {"norm_first": config.do_stable_layer_norm, **ends}

    def classifier(config: Any) -> dict[str, Any]:
        return {} if config.use_weighted_layer_sum else {"steps": ("projector", "classifier"), "pooling": "mean"}

    stack = StackPaths(
        layers="encoder.layers",
        attention=attention_in("attention", PROJECTIONS, "layer_norm"),
        up="feed_forward.intermediate_dense",
        down="feed_forward.output_dense",
        norm="final_layer_norm",
        by_config=columns,
        padding="frames",
    )
    heads = {"automatic-speech-recognition": HeadPaths(("lm_head",))}
    heads["audio-classification"] = HeadPaths((), by_config=classifier)
    return Anatomy(stack, heads=heads, assumes={"add_adapter": False, "adapter_attn_dim": None})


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
    "vit": _vit("cls_token"),
    "deit": _vit("cls_token", "distillation_token"),
    "vit_msn": _vit("cls_token", pooler=()),
    "dinov2": _dinov2(resizing="bicubic"),
    "dinov2_with_registers": _dinov2(resizing="antialiased bicubic", registers="embeddings.register_tokens"),
    "vit_mae": Anatomy(_VIT_LAYERS, random=True),
    "yolos": Anatomy(replace(_VILT, padding="none", stepwise=True)),
    "vilt": Anatomy(_VILT, random=True),
    "clip": Anatomy(_CLIP_TEXT, second_encoder=_CLIP_VISION, heads=_image_classifier("patches")),
    "clip_text_model": Anatomy(_CLIP_TEXT),
    "clip_vision_model": Anatomy(_CLIP_VISION, heads={"feature-extraction": HeadPaths(("post_layernorm",), "first")}),
    "siglip": Anatomy(_SIGLIP_TEXT, second_encoder=_SIGLIP_VISION, heads=_image_classifier("patches")),
    "siglip_text_model": Anatomy(_SIGLIP_TEXT),
    "siglip_vision_model": Anatomy(_SIGLIP_VISION, heads={"feature-extraction": HeadPaths(("head",), "attention")}),
    "wav2vec2": _wav2vec2(returns_features=True),
    "hubert": _wav2vec2(returns_features=False),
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
