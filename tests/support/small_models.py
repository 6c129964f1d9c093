"""Small random models, with norms and biases that matter, and inputs for them."""

import copy
import re

import torch
import transformers
from transformers import AutoConfig, GenerationConfig

from workbench.data.samples import FOLDER

ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert"]
HEADS = ["", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM"]
VOCABULARY = 99
_T5 = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 2}
_BART = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "max_position_embeddings": 80}
_LLAMA = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 6}
_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 20}
GENERATORS = {
    "t5": ("t5", _T5),
    "flan-t5": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", _T5),
    "bart": ("bart", _BART),
    "mbart": ("mbart", {**_BART, "scale_embedding": True}),
    "marian": ("marian", {**_BART, "scale_embedding": True, "activation_function": "swish", "decoder_vocab_size": 50}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 80}),
    "llama": ("llama", {**_LLAMA, "rope_parameters": _YARN, "max_position_embeddings": 80}),
    "qwen2": ("qwen2", {**_LLAMA, "num_key_value_heads": 2}),
    "qwen3": ("qwen3", {**_LLAMA, "num_key_value_heads": 3, "head_dim": 16}),
}
_GROUPED = {**_LLAMA, "num_key_value_heads": 2, "sliding_window": 6}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 9, "sliding_window_pattern": 2, "final_logit_softcapping": 3.0}
_NGRAM = {"hidden_size": 32, "num_buckets": 8, "relative_max_distance": 9, "max_position_embeddings": 40}
for side in ("encoder", "decoder"):
    _NGRAM |= {f"num_{side}_layers": 2, f"num_{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
OTHER_GENERATORS = {
    "pegasus": ("pegasus", _BART),
    "m2m_100": ("m2m_100", _BART),
    "prophetnet": ("prophetnet", _NGRAM),
    "mistral": ("mistral", _GROUPED),
    "phi3": ("phi3", {**_GROUPED, "partial_rotary_factor": 0.5}),
    "smollm3": ("smollm3", {**_LLAMA, "num_key_value_heads": 6, "no_rope_layer_interval": 2}),
    "gemma3": ("gemma3_text", _GROUPED | _GEMMA),
}


def shaken(model, spread=0.1):
    """Fresh models have unit norms and zero biases, which would hide a swapped or forgotten one."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * spread)
    return model.eval()


def encoder(kind="bert", head="", **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 3, "num_hidden_layers": 3, "max_position_embeddings": 80}
    sizes["hidden_dim" if kind == "distilbert" else "intermediate_size"] = 64
    config = AutoConfig.for_model(kind, **{"vocab_size": VOCABULARY, **sizes, **changes})
    return shaken(getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config))


def ragged(model, lengths=(5, 17, 1, 17, 9), width=None, left=False, seed=1):
    width = width or max(lengths)
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(4, 40, mask.shape, generator=torch.Generator().manual_seed(seed))
    batch = {"input_ids": ids.where(mask, getattr(model.config, "pad_token_id", 0) or 0), "attention_mask": mask.long()}
    return {name: value.to(model.device) for name, value in batch.items()}


def assert_same(actual, expected, mask=None, tolerance=2e-5):
    """At real positions. Written apart from the library's own parity, which it is used to check."""
    assert list(actual.keys()) == list(expected.keys())
    for name, want in expected.items():
        if isinstance(want, dict):
            assert_same(actual[name], want, mask, tolerance)
            continue
        pairs = zip(actual[name], want, strict=True) if isinstance(want, tuple) else [(actual[name], want)]
        for got, want in pairs:
            if not isinstance(want, torch.Tensor):  # a cache
                continue
            assert got.shape == want.shape
            if mask is not None and want.shape[:2] == mask.shape and (want.ndim == 3 or name.endswith("_logits")):
                got, want = got[mask != 0], want[mask != 0]
            torch.testing.assert_close(got.float(), want.float(), atol=tolerance, rtol=tolerance)


def word_tokenizer():
    words = sorted(set(re.findall(r"\w+|\S", (FOLDER / "texts.txt").read_text(encoding="utf-8").lower())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<", ">", "/", "script", "$", *words]
    return transformers.BertTokenizer(vocab={token: i for i, token in enumerate(dict.fromkeys(tokens))})


def whisper(multilingual=True, **changes):
    """Tokens 0-39 are words, 40 ends, 41 starts, 42-44 are languages, 45-46 tasks, and 48 on timestamps."""
    torch.manual_seed(0)
    special = {"eos_token_id": 40, "pad_token_id": 40, "bos_token_id": 40, "decoder_start_token_id": 41}
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 40}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    config = transformers.WhisperConfig(vocab_size=64, **special, **sizes | changes)
    model = shaken(transformers.WhisperForConditionalGeneration(config), 0.3)
    with torch.no_grad():  # so that sequences end, at different steps
        model.model.decoder.layer_norm.bias += 0.6 * model.proj_out.weight[40]
    languages = {
        "lang_to_id": {"<|en|>": 42, "<|fr|>": 43, "<|de|>": 44},
        "task_to_id": {"transcribe": 45, "translate": 46},
    }
    model.generation_config = GenerationConfig(
        **special,
        **(languages if multilingual else {}),
        is_multilingual=multilingual,
        max_length=18,
        no_timestamps_token_id=47,
        max_initial_timestamp_index=4,
        suppress_tokens=[1, 2, 41, 42, 43, 44, 45, 46],
        begin_suppress_tokens=[3, 40],
    )
    return model


def features(model, rows=6):
    shape = (rows, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return (2 * torch.randn(shape, generator=torch.Generator().manual_seed(2))).to(model.device, model.dtype)


_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
_BART |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("attention_heads", 4), ("ffn_dim", 48)]
}


def generator(name, **changes):
    """Token 2 ends, and is likely enough that hypotheses finish at different steps."""
    torch.manual_seed(0)
    kind, sizes = (GENERATORS | OTHER_GENERATORS)[name]
    special = {"pad_token_id": 1 if kind in ("bart", "mbart", "m2m_100") else 0, "eos_token_id": 2, "bos_token_id": 3}
    config = AutoConfig.for_model(kind, **special, **{"vocab_size": 50} | copy.deepcopy(sizes) | changes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = shaken(auto.from_config(config), 0.2)
    with torch.no_grad():
        model.get_output_embeddings().weight[2] *= 2
        getattr(model, "final_logits_bias", torch.zeros(1)).normal_()
    start = {"decoder_start_token_id": 0} if config.is_encoder_decoder else {}
    model.generation_config = GenerationConfig(**special, **start, max_new_tokens=14)
    return model
