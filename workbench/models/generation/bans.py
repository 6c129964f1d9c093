"""From words and patterns to the tokens that a search must not generate."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.errors import BadArgument
from workbench.models.generation.spellings import APOSTROPHES, MOST_SEQUENCES, Ids, Speller
from workbench.models.generation.words import words_in
from workbench.models.loading import GIVE_A_TOKENIZER

BAN_SETTINGS = ("ban_words", "ban_first_words", "ban_pattern")
SHORT_WORD = 4  # letters
LONGEST_PHRASE = 10  # words. Each one doubles the ways to capitalize it.
FIRST_TIMESTAMPS = 51  # those of Whisper's first second, one of which opens its text


@dataclass(frozen=True)
class Bans:
    """Under transformers' names for them."""

    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]
    bad_words_ids: list[list[int]]


def bans_for(settings: Mapping[str, Any], tokenizer: Any, vocabulary: int) -> Bans:
    """A word is banned in every letter case and every split into tokens, at the token that would complete it.

    The pattern bans every token whose text it is found in, but never a special token or a timestamp.
    """
    words, first_words = (words_in(settings.get(name)) for name in ("ban_words", "ban_first_words"))
    pattern = settings.get("ban_pattern")
    if not (words or first_words or pattern):
        return Bans([], [], [])
    if tokenizer is None:
        raise BadArgument(
            f"Banning words needs a tokenizer, and there is none. {GIVE_A_TOKENIZER} Or ban ids, with suppress_tokens."
        )
    try:
        search = re.compile(pattern).search if pattern else lambda _: None
    except (re.error, TypeError) as error:
        raise BadArgument(f"ban_pattern {pattern!r} is not a regular expression: {error}.") from error
    table = token_bytes(tokenizer, vocabulary)
    banned: set[Ids] = {(i,) for i, text in enumerate(table) if text and search(text.decode(errors="ignore").strip())}
    starts = set[int]()
    if words or first_words:
        speller = Speller(table)
        banned |= _spellings(words, speller, tokenizer)
        specials = [token for token, text in enumerate(table) if text is None]
        for word in first_words:
            starts |= speller.whole_tokens(word)
            for ids in _usual_spellings(word, _cases(word), tokenizer, before=("", " ")):
                if table[ids[0]] != b" ":
                    starts.add(ids[0])
                else:  # a lone space starts many other words, so ban the whole word where a text begins
                    banned |= {(special, *ids) for special in specials}
        if settings.get("return_timestamps") and (last := tokenizer.get_vocab().get("<|notimestamps|>")):
            banned |= set(itertools.product(range(last + 1, last + 1 + FIRST_TIMESTAMPS), starts))
    singles = {ids[0] for ids in banned if len(ids) == 1}
    return Bans(sorted(singles), sorted(starts), [list(ids) for ids in sorted(banned) if ids[-1] not in singles])


def notes_on_bans(settings: Mapping[str, Any]) -> list[str]:
    """Whoever leaves out the commas between words has typed a phrase, and should learn that."""
    effects = {
        "ban_words": "is banned as a phrase, so each of its words may still appear alone. To ban each, list them apart",
        "ban_first_words": "is banned by its first token, so no text begins with its first word either",
    }
    phrases = {name: [word for word in words_in(settings.get(name)) if " " in word] for name in effects}
    return [f"“{found[0]}” {effects[name]}." for name, found in phrases.items() if found]


def _spellings(words: list[str], speller: Speller, tokenizer: Any) -> set[Ids]:
    """A short word's letters are a piece of many others, as in "Stu|art", so they are banned only where a word begins.

    A long word's are banned anywhere, since a model that is denied " library" would go on with "the|library".
    """
    anywhere, at_word_starts = set[Ids](), set[Ids]()
    for word in words:
        if " " in word:
            anywhere |= _phrase_spellings(word, speller, tokenizer)
            continue
        anywhere |= _usual_spellings(word, _cases(word), tokenizer, before=(" ",))  # with whatever its normalizer does
        for ids, may_be_inside in speller.sequences(word).items():
            (at_word_starts if may_be_inside and len(word) <= SHORT_WORD else anywhere).add(ids)
    openers = speller.word_openers() if at_word_starts else []
    if len(openers) * len(at_word_starts) > MOST_SEQUENCES:  # each step of a search goes through them all
        return anywhere | at_word_starts
    return anywhere | {(opener, *ids) for opener in openers for ids in at_word_starts}


def _phrase_spellings(phrase: str, speller: Speller, tokenizer: Any) -> set[Ids]:
    """A model meets the ban only in the last word, so only there does it turn to unusual spellings."""
    *first, last = words = phrase.split()
    too_long = BadArgument(f"{phrase!r} has too many spellings to ban. Ban a shorter part of it, which bans it too.")
    if len(words) > LONGEST_PHRASE:
        raise too_long
    start, before = " ".join(first), ("", " ", "(")
    found = _usual_spellings(phrase, map(" ".join, itertools.product(*map(_cases, words))), tokenizer, before)
    starts = _usual_spellings(phrase, {*_cases(start), start.title(), start.upper()}, tokenizer, before)
    for ending in speller.sequences(f" {last}"):
        found |= {ending} if speller.needless_split(ending) else {ids + ending for ids in starts}
    if len(found) > MOST_SEQUENCES:
        raise too_long
    return found


def token_bytes(tokenizer: Any, vocabulary: int) -> list[bytes | None]:
    """What each id adds to the UTF-8 text. None for special tokens, timestamps and unused ids."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    pieces = {number: piece for piece, number in tokenizer.get_vocab().items()}
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    is_byte_level = "ByteLevel" in repr(decoder)
    is_wordpiece = "WordPiece" in repr(decoder) or hasattr(tokenizer, "wordpiece_tokenizer")

    def spell(piece: str) -> bytes:
        if is_byte_level:
            return bytes(byte_of[character] for character in piece)
        if is_wordpiece:
            return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    return [spell(pieces[i]) if i in pieces and i not in special else None for i in range(vocabulary)]


def _cases(word: str) -> set[str]:
    return {word, word.lower(), word.capitalize()}


def _usual_spellings(word: str, forms: Iterable[str], tokenizer: Any, before: tuple[str, ...]) -> set[Ids]:
    """The tokenizer's own, of each form of the word, with either apostrophe, after each of the texts `before`.

    A bracket is no part of a spelling. It is there for the tokenizers that put a space before every text.
    """
    texts = {start + form.replace("'", mark) for form in forms for mark in APOSTROPHES for start in before}
    bracket, *encoded = tokenizer(text_target=["(", *texts], add_special_tokens=False)["input_ids"]
    if "(" in before and not word.startswith("(") and tokenizer.unk_token_id not in bracket:
        encoded = [ids[len(bracket) :] if ids[: len(bracket)] == bracket else ids for ids in encoded]
    if not (known := {tuple(ids) for ids in encoded if ids and tokenizer.unk_token_id not in ids}):
        raise BadArgument(f"The tokenizer cannot spell {word!r}, so the model never writes it. Leave it out.")
    return known
