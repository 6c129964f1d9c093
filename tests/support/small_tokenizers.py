"""Small tokenizers of the three kinds, learned from the built-in sample and saved beside small random models."""

import collections
import itertools
import json
import math

import torch
import transformers
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from small_models import encoder
from tokenizers.pre_tokenizers import ByteLevel

from workbench.data.samples import FOLDER

WORDS = (FOLDER / "texts.txt").read_text(encoding="utf-8").split()
LANGUAGES = {"de": 0, "en": 1, "fr": 2}

# Uniform draws from all of Unicode almost never meet, so the characters that interact get a share of their own.
_AWKWARD = [
    *" \t\r\n\x00\x1c\x85\xa0\u2003\u200b\u200c\u200d\u2581\u3000\ufeff\u0301\u0302\u0323\u0340\ufe0f",
    *"aeoAÉ1½ª™ﬁİΣς'.ｶﾞ東\u0600\u0915\u0958\u094d\u0e33\u1100\u1161\u11ab한👩🇨\U0001d165\U0001d16d",
    *("'s", "'re", "'ll", "<mask>", "<s>", "</s>", "<unk>", "<pad>", "<special1>", "\uff1cunk\uff1e", "the", "ing"),
]
TEXT = st.lists(st.characters(codec="utf-8") | st.sampled_from(_AWKWARD), max_size=40).map("".join)


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def learn_merges(words, count=80):
    words, merges = collections.Counter(words), []
    for _ in range(count):
        pairs = collections.Counter()
        for word, times in words.items():
            for pair in itertools.pairwise(word.split()):
                pairs[pair] += times
        left, right = max(pairs, key=pairs.get)
        merges.append((left, right))
        words = {f" {word} ".replace(f" {left} {right} ", f" {left}{right} "): n for word, n in words.items()}
    return merges


def xlm(folder, merges=None, **options):
    merges = merges or learn_merges(" ".join(word.lower()) + "</w>" for word in WORDS)
    letters = sorted({*"".join(WORDS).lower(), *"AÉé\u03c3ς東\u1112\u1161\U0001d165\U0001d16d"})
    special = ["<s>", "</s>", "<pad>", "<unk>", *(f"<special{i}>" for i in range(10))]
    products = [a + b for a, b in merges if a + b != "an"]  # so that a merge passes through an unknown string
    pieces = dict.fromkeys([*special, *letters, *(f"{letter}</w>" for letter in letters), *products])
    (folder / "vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(pieces)}))
    (folder / "merges.txt").write_text("".join(f"{a} {b} 7\n" for a, b in merges), encoding="utf-8")
    return transformers.XLMTokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"), **options)


def roberta(merges=None, **options):
    merges = merges or learn_merges(" ".join(f"Ġ{word}") for word in WORDS if word.isascii())
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), *map("".join, merges), "<mask>"]
    vocab = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    return transformers.RobertaTokenizer(vocab=vocab, merges=merges, **options)


def xlm_roberta(**options):
    counts = collections.Counter(f"▁{w}"[i : i + n] for w in WORDS for n in range(1, 5) for i in range(len(w) + 1))
    vocab = [(piece, math.log(count / counts.total())) for piece, count in counts.most_common(300)]
    special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    return transformers.XLMRobertaTokenizer(vocab=special + vocab, **options)


def model_for(kind, hub, head="", **changes):
    sizes = {"vocab_size": len(hub), "pad_token_id": hub.pad_token_id}
    if kind == "xlm":
        sizes |= {"n_langs": len(LANGUAGES), "lang2id": LANGUAGES, "pad_index": hub.pad_token_id}
    else:
        sizes["type_vocab_size"] = 1
    with torch.no_grad():
        return encoder(kind, head, **sizes | changes)


def real(tensors):
    """Each row's ids without its padding."""
    return [ids[mask == 1].tolist() for ids, mask in zip(*tensors[:2], strict=True)]
