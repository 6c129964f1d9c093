"""Small random models, with norms and biases that matter, and inputs for them."""

import re

import torch
import transformers
from transformers import AutoConfig, GenerationConfig

from workbench.models.samples import FOLDER

ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert"]
HEADS = ["", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM"]
VOCABULARY = 99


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
    batch = {"input_ids": ids.where(mask, model.config.pad_token_id or 0), "attention_mask": mask.long()}
    return {name: value.to(model.device) for name, value in batch.items()}


def assert_same(actual, expected, mask=None, tolerance=2e-5):
    """At real positions. Written apart from the library's own parity, which it is used to check."""
    assert list(actual.keys()) == list(expected.keys())
    for name, want in expected.items():
        pairs = zip(actual[name], want, strict=True) if isinstance(want, tuple) else [(actual[name], want)]
        for got, want in pairs:
            assert got.shape == want.shape
            if mask is not None and (want.ndim == 3 or name.endswith("_logits")):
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
