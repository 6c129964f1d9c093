"""Models with random weights, and inputs for them. Each takes a part of the kernels that the others do not."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel

from workbench.data.samples import random_inputs

_SMALL = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 256}
_TOKENS = {"vocab_size": 1000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DEBERTA = {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_buckets": 32, "share_att_key": True}
_T5 = {"d_model": 128, "num_heads": 2, "num_layers": 2, "d_ff": 256, "decoder_start_token_id": 0}
_TOWERS = {"text_config": _SMALL | _TOKENS, "vision_config": _SMALL}
_QWEN = _SMALL | {"num_key_value_heads": 1, "head_dim": 128}


def _whisper(width: int, layers: int) -> dict[str, Any]:
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return {"d_model": width, "init_std": 0.05, **sides}


# The class, the model type and the config. Those named for a checkpoint have its shapes, so that their speed tells.
_MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "BERT-base": ("AutoModel", "bert", {}),
    "MiniLM-L6": ("AutoModel", "bert", {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}),
    "whisper-base": ("AutoModelForSpeechSeq2Seq", "whisper", _whisper(512, 6)),
    "whisper-tiny": ("AutoModelForSpeechSeq2Seq", "whisper", _whisper(384, 4)),
    "small mpnet": ("AutoModel", "mpnet", _SMALL),  # a bias by distance
    "small modernbert": ("AutoModel", "modernbert", _SMALL | _TOKENS | {"local_attention": 32}),  # rotary, a window
    "small deberta-v2": ("AutoModel", "deberta-v2", _SMALL | _TOKENS | _DEBERTA),  # relative embeddings
    "small qwen3": ("AutoModel", "qwen3", _QWEN | _TOKENS | {"use_cache": False}),  # causal, grouped keys, wide heads
    "small vit": ("AutoModel", "vit", _SMALL),  # patches
    "small dinov2": ("AutoModel", "dinov2", _SMALL),  # a scale for each channel
    "small clip": ("AutoModel", "clip", _TOWERS),
    "small siglip": ("AutoModel", "siglip", _TOWERS),
    "small whisper": ("AutoModelForSpeechSeq2Seq", "whisper", _whisper(128, 2)),  # 1,500 frames
    "small wav2vec2": ("AutoModel", "wav2vec2", _SMALL | {"conv_dim": [64] * 7}),
    "small t5": ("AutoModelForSeq2SeqLM", "t5", _T5 | _TOKENS),
    "small bart": ("AutoModelForSeq2SeqLM", "bart", _whisper(128, 2) | _TOKENS),
    "small qwen3 LM": ("AutoModelForCausalLM", "qwen3", _QWEN | _TOKENS | {"initializer_range": 0.2}),
}


def build(name: str) -> PreTrainedModel:
    auto, kind, settings = _MODELS[name]
    torch.manual_seed(0)
    return getattr(transformers, auto).from_config(AutoConfig.for_model(kind, **settings)).eval()


def ragged_inputs(model: PreTrainedModel, rows: int, longest: int) -> dict[str, Tensor]:
    """Log-normal lengths, as texts have, and one of the longest."""
    spread = torch.randn(rows - 1, generator=torch.Generator().manual_seed(0)).mul(0.8).exp()
    return random_inputs(model, [longest, *(spread * longest / 5).clamp(2, longest).int().tolist()])
