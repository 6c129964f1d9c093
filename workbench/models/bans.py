"""From words and patterns to the tokens that a search must not generate."""

import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.errors import BadArgument
from workbench.models.loading import GIVE_A_TOKENIZER

BAN_SETTINGS = ("ban_words", "ban_first_words", "ban_pattern")
MOST_PIECES = 5  # of the unusual spellings of a word that are banned with it


@dataclass(frozen=True)
class Bans:
    """Under transformers' names for them."""

    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]
    bad_words_ids: list[list[int]]


def bans_for(settings: Mapping[str, Any], tokenizer: Any, vocabulary: int) -> Bans:
    """A word is banned in each case, with and without a leading space. One of several tokens is banned as a sequence.

    The pattern bans every token whose text it is found in, but never a special token or a timestamp.
    """
    words, first_words = (_words(settings.get(name)) for name in ("ban_words", "ban_first_words"))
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
    texts = {i: text.decode(errors="ignore").strip() for i, text in enumerate(table) if text}

    def spellings(words: list[str]) -> set[tuple[int, ...]]:
        """The tokenizer's own, and each token that is the word alone or with punctuation attached."""
        lowered = {word.lower() for word in words}
        whole = [(i,) for i, text in texts.items() if text.strip(string.punctuation).lower() in lowered]
        return {*whole, *(ids for word in words for ids in _forms(word, tokenizer))}

    # Denied its usual token, a model spells the word from other pieces. Only after a space: elsewhere those pieces
    # may be the middle of another word.
    ids_of = {text: i for i, text in reversed(list(enumerate(table))) if text}
    pieced = {
        ids for word in words for case in _cases(word) for ids in _splits(f" {case}".encode(), ids_of, MOST_PIECES)
    }
    anywhere = sorted(pieced | spellings(words))
    singles = {ids[0] for ids in anywhere if len(ids) == 1} | {i for i, text in texts.items() if search(text)}
    # A sentence-piece model may spell a word with a lone space first, which any other word may start with too.
    starts = {next((token for token in ids if texts.get(token)), ids[-1]) for ids in spellings(first_words)}
    return Bans(sorted(singles), sorted(starts), [list(ids) for ids in anywhere if len(ids) > 1])


def token_bytes(tokenizer: Any, vocabulary: int) -> list[bytes | None]:
    """What each id adds to the UTF-8 text. None for special tokens, timestamps and unused ids."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    pieces = {number: piece for piece, number in tokenizer.get_vocab().items()}
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    is_byte_level = "ByteLevel" in repr(decoder)

    def spell(piece: str) -> bytes:
        if is_byte_level:
            return bytes(byte_of[character] for character in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    return [spell(pieces[i]) if i in pieces and i not in special else None for i in range(vocabulary)]


def _words(given: Any) -> list[str]:
    words = [] if not given else given if isinstance(given, list) else [given]
    for word in words:
        if not isinstance(word, str) or not word.strip():
            raise BadArgument(f"A word to ban must be text that is not empty, not {word!r}.")
    return [word.strip() for word in words]


def _cases(word: str) -> set[str]:
    return {word, word.lower(), word.upper(), word.capitalize()}


def _splits(text: bytes, ids_of: Mapping[bytes, int], most: int) -> Iterator[tuple[int, ...]]:
    """Every way to write `text` in at most `most` tokens."""
    if text in ids_of:
        yield (ids_of[text],)
    for cut in range(1, len(text) if most > 1 else 0):
        if text[:cut] in ids_of:
            yield from ((ids_of[text[:cut]], *rest) for rest in _splits(text[cut:], ids_of, most - 1))


def _forms(word: str, tokenizer: Any) -> list[tuple[int, ...]]:
    forms = [space + form for form in _cases(word) for space in ("", " ")]
    encoded = tokenizer(text_target=forms, add_special_tokens=False)["input_ids"]
    if not (known := [tuple(ids) for ids in encoded if ids and tokenizer.unk_token_id not in ids]):
        raise BadArgument(f"The tokenizer cannot spell {word!r}, so the model never writes it. Leave it out.")
    return known
