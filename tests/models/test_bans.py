import itertools

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from workbench.models.generation.bans import bans_for, token_bytes

MERGES = [("c", "a"), ("ca", "t"), ("Ġ", "cat"), ("C", "a"), ("Ca", "t"), ("cat", ","), ("4", "2")]


@pytest.fixture(scope="module")
def tokenizer():
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_tokens(["<|0.02|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def spelled(tokenizer, **settings):
    bans = bans_for(settings, tokenizer, len(tokenizer))
    singles, firsts = (
        {tokenizer.decode([t]) for t in ids} for ids in (bans.suppress_tokens, bans.begin_suppress_tokens)
    )
    return singles, firsts, set(map(tokenizer.decode, bans.bad_words_ids))


def spellings(vocabulary, text):
    """Every split of the text into tokens."""
    text = text.replace(" ", "Ġ")
    if not text:
        yield []
    for cut in range(1, len(text) + 1):
        if text[:cut] in vocabulary:
            yield from ([vocabulary[text[:cut]], *rest] for rest in spellings(vocabulary, text[cut:]))


def ban(tokenizer, *words):
    """Returns a test of whether a search could no longer write these ids."""
    bans = bans_for({"ban_words": list(words)}, tokenizer, len(tokenizer))
    banned = {*map(tuple, bans.bad_words_ids), *zip(bans.suppress_tokens)}
    return lambda ids: any(tuple(ids[a:b]) in banned for a, b in itertools.combinations(range(len(ids) + 1), 2))


@pytest.mark.parametrize("word", ["cat", "Catch", "a cat"])
def test_no_letter_case_and_no_split_gets_past(tokenizer, word):
    is_banned, vocabulary = ban(tokenizer, word), tokenizer.get_vocab()
    for letters in itertools.product(*({letter.lower(), letter.upper()} for letter in word)):
        for before, after in ((" ", ""), ("(", ",")):
            assert all(map(is_banned, spellings(vocabulary, f"x{before}{''.join(letters)}{after}")))


def test_other_words_keep_their_pieces(tokenizer):
    assert not ban(tokenizer, "cat")(tokenizer.encode("a car, a bobcat, that Camel at 42"))


@pytest.mark.hub
def test_whispers_spellings_of_a_banned_word():
    tokenizer = AutoTokenizer.from_pretrained("openai/whisper-tiny")
    is_banned, vocabulary = ban(tokenizer, "Account", "anything"), tokenizer.get_vocab()
    for text in (" ANYthing", " anyTHING", "Anything", " aCCount", " ACCOUNT"):
        assert all(map(is_banned, spellings(vocabulary, text)))
    assert not is_banned(tokenizer.encode(" Any thing, any time: I count on an accountant."))


def test_first_words_skip_a_lone_space(tokenizer):
    assert spelled(tokenizer, ban_first_words="cat")[1] == {"cat", " cat", "Cat", "cat,"}


def test_a_pattern_spares_timestamps(tokenizer):
    assert spelled(tokenizer, ban_pattern=r"\d")[0] == {*"0123456789", "42"}


def test_bytes_join_into_characters(tokenizer):
    table = token_bytes(tokenizer, len(tokenizer) + 1)
    assert b"".join(table[token] for token in tokenizer.encode("a cat, é猫")).decode() == "a cat, é猫"
    assert table[-2:] == [None, None]


@pytest.mark.parametrize(("settings", "message"), [({"ban_pattern": "("}, "regular"), ({"ban_words": [" "]}, "empty")])
def test_bad_bans(tokenizer, settings, message):
    with pytest.raises(ValueError, match=message):
        spelled(tokenizer, **settings)
