import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from workbench.models.bans import bans_for, token_bytes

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


def test_a_word_in_its_forms_and_never_piece_by_piece(tokenizer):
    assert spelled(tokenizer, ban_words=["cat"]) == (
        {"cat", " cat", "Cat", "cat,"},
        set(),
        {" cat", " Cat", "CAT", " CAT"},
    )


def test_unusual_spellings_are_banned_too(tokenizer):
    sequences = bans_for({"ban_words": ["cat"]}, tokenizer, len(tokenizer)).bad_words_ids
    assert tokenizer.convert_tokens_to_ids(["Ġ", "ca", "t"]) in sequences
    assert tokenizer.convert_tokens_to_ids(["ca", "t"]) not in sequences


def test_first_words_skip_a_lone_space(tokenizer):
    assert spelled(tokenizer, ban_first_words="cat")[1] == {"cat", " cat", "Cat", "cat,", "C"}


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
