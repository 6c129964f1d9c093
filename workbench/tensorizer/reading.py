"""Building our modules from a Hub tokenizer. A setting that they do not implement is refused by name."""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import nn
from transformers import PreTrainedConfig

from workbench.data.preprocessing import position_count
from workbench.errors import BadArgument, Unsupported
from workbench.tensorizer.bpe import ByteBPE, WordBPE, alphabet
from workbench.tensorizer.layouts import INPUT_TYPES, HubTensorizer
from workbench.tensorizer.normalizer import Folding, Precompiled
from workbench.tensorizer.pipeline import Added, Tokenizer, Unchanged
from workbench.tensorizer.unigram import Unigram

Cut: TypeAlias = Callable[[str], list[Any]]  # the Hub's model, on one word

_COVERED = "The tensorizer covers XLM's BPE, XLM-R's SentencePiece unigram and RoBERTa's byte-level BPE."
_PLAIN_BPE = {
    "dropout": (None, 0),
    "continuing_subword_prefix": (None, ""),
    "end_of_word_suffix": (None, ""),
    "ignore_merges": (None, False),
}


def is_xlm(hub: Any) -> bool:
    return type(hub).__name__ == "XLMTokenizer"


def read_tokenizer(hub: Any, input_type: str | None) -> Tokenizer:
    if input_type not in (None, *INPUT_TYPES):
        raise BadArgument(f"input_type is text or tokens, not {input_type!r}.")
    _expect("tokenizer", vars(hub), {"split_special_tokens": (None, False)})
    if is_xlm(hub):
        normalizer, model = _xlm(hub)
        takes = ["tokens"]
    elif hasattr(hub, "backend_tokenizer"):
        spec = json.loads(hub.backend_tokenizer.to_str())
        _expect("model", spec["model"], {"type": ("Unigram", "BPE")})
        unigram = spec["model"]["type"] == "Unigram"
        normalizer = _normalizer(spec["normalizer"])
        model = (_unigram if unigram else _byte_bpe)(spec, hub.backend_tokenizer.model.tokenize)
        takes = ["text", "tokens"] if unigram else ["text"]
    else:
        raise Unsupported(f"{type(hub).__name__} is written in Python, and has no scripted version. {_COVERED}")
    if input_type not in (None, *takes):
        raise BadArgument(f"The input_type of {type(hub).__name__} can only be {takes[0]}, not {input_type}.")

    added = []
    for number, token in hub.added_tokens_decoder.items():
        _expect(f"added token {token.content}", {"single_word": token.single_word}, {"single_word": (False,)})
        added.append(Added(token.content, number, token.lstrip, token.rstrip, token.normalized and not is_xlm(hub)))
    names = {number: piece for piece, number in hub.get_vocab().items()}
    pieces = [names.get(number, "") for number in range(max(names) + 1)]
    return Tokenizer(normalizer, model, added, pieces, input_type or takes[0])


def read_layout(hub: Any, config: PreTrainedConfig, tokenizer: Tokenizer, max_length: int | None) -> HubTensorizer:
    _expect("tokenizer", vars(hub), {"truncation_side": (None, "right"), "padding_side": (None, "right")})
    # The special tokens around two sentences of one token each. The probe checks that this is all there is to it.
    word = hub.unk_token_id
    encoded = hub(hub.unk_token or "", hub.unk_token or "")
    pair = encoded["input_ids"]
    if len(pair) < 5 or pair.count(word) != 2 or (pair[1], pair[-2], pair[2]) != (word, word, pair[-1]):
        found = " ".join(hub.convert_ids_to_tokens(pair))
        raise Unsupported(f"The tokenizer lays a pair out as '{found}', not between start and end tokens. {_COVERED}")
    if any(encoded.get("token_type_ids", ())) and getattr(config, "type_vocab_size", 1) > 1:
        raise Unsupported(f"The model reads token_type_ids, which a tensorizer does not give. {_COVERED}")
    if hub.pad_token_id is None:
        raise Unsupported("The tokenizer has no pad_token. Set one.")

    longest = position_count(config)
    if isinstance(max_length, int) and max_length > longest:
        raise BadArgument(f"max_length is {max_length}, and this model has positions for {longest} tokens.")
    max_length = min(longest, int(hub.model_max_length)) if max_length is None else max_length
    languages = languages_of(config, hub)
    return HubTensorizer(tokenizer, languages, max_length, pair[0], pair[-1], hub.pad_token_id, pair[3:-2], is_xlm(hub))


def languages_of(config: PreTrainedConfig, hub: Any = None) -> Mapping[str, int]:
    """Of a model with language embeddings and no names for them, the names are its ids: `0`, `1` and so on."""
    names = getattr(config, "lang2id", None) or getattr(hub, "lang2id", None)
    count = config.n_langs if getattr(config, "use_lang_emb", False) else 0
    return names or {str(number): number for number in range(count) if count > 1}


def _xlm(hub: Any) -> tuple[nn.Module, nn.Module]:
    merges = [pair for pair in sorted(hub.bpe_ranks, key=hub.bpe_ranks.get) if len(pair) == 2]
    normalizer = Folding() if hub.do_lowercase_and_remove_accent else Unchanged()
    return normalizer, WordBPE(hub.get_vocab(), merges, hub.unk_token_id)


def _normalizer(spec: dict[str, Any] | None) -> nn.Module:
    if spec is None:
        return Unchanged()
    _expect("normalizer", spec, {"type": ("Precompiled",)})
    return Precompiled(base64.b64decode(spec["precompiled_charsmap"]))


def _unigram(spec: dict[str, Any], cut: Cut) -> Unigram:
    model, splitter = spec["model"], spec["pre_tokenizer"] or {"type": None}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = " + ".join(str(step["type"]) for step in steps)
    _expect("pre_tokenizer", {"type": kinds}, {"type": ("WhitespaceSplit + Metaspace",)})
    _expect("pre_tokenizer", steps[1], {"prepend_scheme": ("always", "never"), "split": (True,)})
    _expect("model", model, {"byte_fallback": (None, False)})
    if model["unk_id"] is None:
        raise Unsupported("The tokenizer's model has no unk_id, so it cannot take every text.")
    start, pieces = steps[1]["replacement"], enumerate(piece for piece, _ in model["vocab"])
    uncut = [number for number, piece in pieces if piece.startswith(start) and cut(piece)[0].id == number]
    return Unigram(model["vocab"], uncut, model["unk_id"], start, steps[1]["prepend_scheme"] == "always")


def _byte_bpe(spec: dict[str, Any], cut: Cut) -> ByteBPE:
    model, splitter = spec["model"], spec["pre_tokenizer"] or {}
    _expect("pre_tokenizer", splitter, {"type": ("ByteLevel",), "use_regex": (True,)})
    _expect("model", model, _PLAIN_BPE)
    letters = set(alphabet())
    pieces = [piece for piece in model["vocab"] if letters.issuperset(piece)]
    uncut = [piece for piece in pieces if [token.value for token in cut(piece)] == [piece]]
    return ByteBPE(model["vocab"], model["merges"], uncut, splitter["add_prefix_space"])


def _expect(part: str, settings: Mapping[str, Any], allowed: Mapping[str, tuple[Any, ...]]) -> None:
    for name, values in allowed.items():
        if settings.get(name) not in values:
            raise Unsupported(f"The {part}'s {name} is {settings.get(name)}, which is not implemented. {_COVERED}")
