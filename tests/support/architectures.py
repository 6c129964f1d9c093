"""A small random model of any type, and inputs for it."""

import copy

import pytest
import torch
import transformers
from small_models import encoder, ragged, shaken, word_tokenizer
from transformers import AutoConfig

import workbench as wb
from workbench.tasks import class_name

# Whichever of these a config has.
_SIZES = {
    **dict.fromkeys(["vocab_size", "src_vocab_size", "tgt_vocab_size", "decoder_vocab_size"], 60),
    **dict.fromkeys(["hidden_size", "d_model", "dim", "emb_dim", "n_embd", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_ff", "ffn_dim"], 40),
    **dict.fromkeys(["num_hidden_layers", "n_layers", "n_layer", "num_layers", "encoder_layers"], 3),
    **dict.fromkeys(["num_encoder_layers"], 3),
    **dict.fromkeys(["decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "n_heads", "n_head", "num_heads", "decoder_num_attention_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_encoder_attention_heads", "num_decoder_attention_heads"], 4),
    **dict.fromkeys(["embedding_size", "input_embedding_size", "output_embedding_size", "projection_dim"], 16),
    **dict.fromkeys(["pronunciation_embed_dim", "shape_embed_dim", "decoder_hidden_size", "image_size"], 16),
    **dict.fromkeys(["pronunciation_vocab_size", "shape_vocab_size", "decoder_intermediate_size"], 20),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "max_target_positions"], 96),
    **dict.fromkeys(["head_dim", "d_kv", "num_mel_bins", "rotary_dim", "relative_attention_num_buckets"], 8),
    **dict.fromkeys(["patch_size", "xpath_unit_hidden_size", "num_detection_tokens"], 4),
    "num_key_value_heads": 2,
    "max_source_positions": 12,
}
_SPEECH = {"conv_dim": (8, 8), "conv_stride": (16, 20), "conv_kernel": (16, 20), "num_conv_pos_embeddings": 4}
TWO_TOWERS = ("clip", "siglip")
DEBERTA_V3 = {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_biased_input": False}
DEBERTA_V3 |= {"position_buckets": 8, "max_relative_positions": 14, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
_OWN = {
    "albert": {"num_hidden_layers": 4, "num_hidden_groups": 2, "inner_group_num": 2},
    "deberta-v2": DEBERTA_V3,
    "dinov2": {"image_size": 28},  # its positions are resized
    "dinov2_with_registers": {"image_size": 28, "use_swiglu_ffn": True},
    "ernie": {"use_task_id": True},
    "fsmt": {"langs": ["en", "de"]},
    "gemma3_text": {"sliding_window": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5},
    "gpt_neo": {"attention_types": [[["global"], 3]]},
    "hubert": _SPEECH | {"do_stable_layer_norm": True, "feat_extract_norm": "layer"},
    "mistral": {"sliding_window": 6},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2},
    "mpnet": {"relative_attention_num_buckets": 32},
    "phi3": {"sliding_window": 7, "partial_rotary_factor": 0.75},
    "prophetnet": {"num_buckets": 8, "relative_max_distance": 9},
    "smollm3": {"no_rope_layer_interval": 2},
    "t5": {"relative_attention_max_distance": 12},
    "wav2vec2": _SPEECH,
    "xlm": {"n_langs": 3},
    "yolos": {"image_size": [16, 24]},
}


def longrope(limit):
    factors = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 5.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75, **factors}
    return {"original_max_position_embeddings": limit, "rope_parameters": rope}


_SLIDES = {"use_sliding_window": True, "sliding_window": 5}
# What real checkpoints set, beyond each type's own small config.
VARIANTS = {
    "deberta-v2-xlarge": ("deberta-v2", {"conv_kernel_size": 3, "conv_act": "gelu", "max_relative_positions": 40}),
    "deberta with its own projections": (
        "deberta-v2",
        {"share_att_key": False, "position_buckets": -1, "norm_rel_ebd": "none", "embedding_size": 16}
        | {"pos_att_type": "p2c", "position_biased_input": True, "type_vocab_size": 2},
    ),
    "deberta without distances": ("deberta-v2", {"relative_attention": False, "position_biased_input": True}),
    "embeddinggemma": ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 10}),
    "gemma with scaled angles": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "qwen3 with a window": ("qwen3", _SLIDES | {"max_window_layers": 1}),
    "bidirectional mistral": ("mistral", {"is_causal": False}),
    "smollm3 with a window": ("smollm3", _SLIDES),
    "phi-4-mini": ("phi3", longrope(92) | {"sliding_window": 2**18}),
}


def small_config(kind, **changes):
    if kind == "gte" and kind not in transformers.CONFIG_MAPPING:
        pytest.skip("This transformers is older than its gte.")
    usual = AutoConfig.for_model(kind).to_dict()
    settings = {name: size for name, size in _SIZES.items() if name in usual}
    for name, token in {"pad_token_id": 0, "bos_token_id": 3, "eos_token_id": 2, "decoder_start_token_id": 3}.items():
        if name in usual and (usual[name] is None or usual[name] > 3):
            settings[name] = token
    if kind in TWO_TOWERS:
        settings |= {f"{part}_config": small_config(f"{kind}_{part}_model").to_dict() for part in ("text", "vision")}
    return AutoConfig.for_model(kind, **settings | _OWN.get(kind, {}) | changes)


def build(kind, auto=None, **changes):
    """`auto` ends the name of an AutoModelFor class. With none, the model has no head."""
    torch.manual_seed(0)
    config = small_config(kind, **changes)
    if auto:
        return shaken(getattr(transformers, f"AutoModelFor{auto}").from_config(config))
    name = {"whisper": "WhisperModel", "siglip_text_model": "SiglipTextModel"}.get(kind) or class_name(config)
    return shaken(getattr(transformers, name)(config))


def build_variant(name, auto=None):
    kind, changes = VARIANTS[name]
    return build(kind, auto, **copy.deepcopy(changes))


def inputs_for(model, shape="right"):
    """`shape` is that of the mask: right, left, holes or wide."""
    config, draws, batch = model.config, torch.Generator().manual_seed(3), {}
    kind, lengths = config.model_type, (5, 23, 1, 23, 9)
    if model.main_input_name == "input_values":
        batch["input_values"] = torch.randn(5, 320 * 24, generator=draws)
        batch["attention_mask"] = (torch.arange(320 * 24) < 320 * (torch.tensor(lengths)[:, None] + 1)).long()
    elif model.main_input_name == "input_features":
        batch["input_features"] = torch.randn(5, 8, 24, generator=draws)
    elif model.main_input_name == "input_ids":
        text = model.text_model if kind in TWO_TOWERS else model
        batch = ragged(text, lengths, 30 if shape == "wide" else None, left=shape == "left")
        if shape == "holes":
            batch["attention_mask"][:, 2::3] = 0
        if kind.startswith("clip"):  # it pools at the largest id
            batch["input_ids"][torch.arange(5), batch["attention_mask"].cumsum(1).argmax(1)] = 59
        if kind.startswith("siglip"):  # it attends to its padding
            batch["attention_mask"].fill_(1)
        extra = {"xlm": "langs", "ernie": "task_type_ids", "roc_bert": "input_shape_ids"}.get(kind)
        if extra:
            batch[extra] = batch["input_ids"] % 3
        if kind == "layoutlm":
            batch["bbox"] = batch["input_ids"][..., None] + torch.arange(4, device=model.device)
    if model.main_input_name == "pixel_values" or kind in (*TWO_TOWERS, "vilt"):
        batch["pixel_values"] = torch.randn(5, 3, 16, 24 if kind == "yolos" else 16, generator=draws)
    if config.is_encoder_decoder:
        batch["decoder_input_ids"] = torch.randint(4, 40, (5, 4), generator=draws)
    return {name: value.to(model.device) for name, value in batch.items()}


def speech_model(head="CTC"):
    return wb.load(build("hubert", head), transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True))


def reading_words(head, **changes):
    tokenizer = word_tokenizer()
    return wb.load(encoder("bert", head, vocab_size=len(tokenizer), **changes), tokenizer)


def flipped(model):
    model.classifier.weight.neg_()
    model.classifier.bias.neg_()
    return model
