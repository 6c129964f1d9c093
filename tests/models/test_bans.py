import itertools

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.models.generation.bans import bans_for, notes_on_bans, token_bytes
from workbench.models.generation.whisper import WhisperDecoding
from workbench.models.generation.words import words_in
from workbench.runtime.audio import read_audio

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


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (' soup , "cold",, “tea”; «pie».', ["soup", "cold", "tea", "pie"]),
        ("'soup' 'don't' \u2018tea\u2019", ["soup", "don't", "tea"]),
        ("[\"a, b\", 'c']", ["a, b", "c"]),
        ("don\u2019t, dogs', second   street, 1,000, C++", ["don't", "dogs'", "second street", "1,000", "C++"]),
        ('"soup, 猫\u3001犬', ["soup", "猫", "犬"]),
        (['"soup"', "a, b", '"', "Mr.", 'say "no"'], ["soup", "a, b", '"', "Mr.", 'say "no"']),
    ],
)
def test_words_as_people_type_them(typed, words):
    assert words_in(typed) == words


@pytest.mark.parametrize("typed", ["cat's", "cat\u2019s", "a cat\u2019s cat"])
@pytest.mark.parametrize("written", "'\u2019")
def test_either_apostrophe_bans_both(tokenizer, typed, written):
    assert ban(tokenizer, typed)(tokenizer.encode(f"A cat{written}s cat"))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "google-t5/t5-small"])
def test_a_long_phrase_is_banned_as_a_whole(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    is_banned = ban(tokenizer, '"sorry, but i can\u2019t find the library"', "second street.")
    for text in ("Sorry, but I can't find the Library", "So sorry, but i can't find the libRary", '"Second Street."'):
        assert is_banned(tokenizer.encode(text))
    assert not is_banned(tokenizer.encode("Sorry, but I can't find the second one. I can't find the library street."))


@pytest.mark.hub
@pytest.mark.parametrize("timestamps", [False, True])
def test_a_first_word_is_banned_after_whispers_opening_timestamp_too(timestamps):
    subject = wb.load("openai/whisper-tiny", device="cpu")
    clip = read_audio(wb.read_inputs(FOLDER)[0], 16_000)
    features = subject.processor(clip, sampling_rate=16_000, return_tensors="pt").input_features

    def first_word(**bans):
        asked = {"language": "en", "max_new_tokens": 4, "return_timestamps": timestamps, **bans}
        ids = subject.model.generate(features, **WhisperDecoding(subject.model, asked, subject.tokenizer).given)
        return subject.tokenizer.decode(ids[0], skip_special_tokens=True).split()[0].strip(",.").lower()

    word = first_word()
    assert first_word(ban_first_words=word) != word


def test_a_phrase_is_pointed_out():
    assert notes_on_bans({"ban_words": "soup, tea"}) == []
    assert notes_on_bans({"ban_words": "soup tea"})[0].startswith("“soup tea” is banned as a phrase")


def test_first_words_skip_a_lone_space(tokenizer):
    assert spelled(tokenizer, ban_first_words="cat")[1] == {"cat", " cat", "Cat", "cat,"}


def test_a_pattern_spares_timestamps(tokenizer):
    assert spelled(tokenizer, ban_pattern=r"\d")[0] == {*"0123456789", "42"}


def test_bytes_join_into_characters(tokenizer):
    table = token_bytes(tokenizer, len(tokenizer) + 1)
    assert b"".join(table[token] for token in tokenizer.encode("a cat, é猫")).decode() == "a cat, é猫"
    assert table[-2:] == [None, None]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ban_pattern": "("}, "regular"),
        ({"ban_words": [" "]}, "empty"),
        ({"ban_words": '"a" and "b"'}, "Only a part"),
        ({"ban_words": "a " * 11}, "shorter part"),
    ],
)
def test_bad_bans(tokenizer, settings, message):
    with pytest.raises(ValueError, match=message):
        spelled(tokenizer, **settings)
