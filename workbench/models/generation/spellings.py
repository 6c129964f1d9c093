"""The token sequences that spell a word, in any letter case and any pieces.

Denied a word's usual token, a model writes it in others: "ANY|thing", "any|th|ing". A long word has millions of such
spellings, so they are not listed. Each is cut off where it first does what no tokenizer does, which is to write in
pieces what one token holds, or where it goes on in a jumble of cases. Ordinary text has neither, and so loses nothing.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from workbench.errors import BadArgument

JUMBLED_PIECES = 3  # so many pieces in a jumble of cases may still begin another word, such as "i|Ph|one"
MOST_SEQUENCES = 20_000  # for one word
APOSTROPHES = "'\u2019"  # straight and curly: a model may write either
Ids = tuple[int, ...]


@dataclass(frozen=True)
class _Piece:
    text: bytes  # the token's text, from a place where a word may begin
    token: int
    may_be_inside: bool  # nothing in the token itself says that a word begins here


class Speller:
    def __init__(self, table: Sequence[bytes | None]) -> None:
        """`table` has each token's bytes, as `token_bytes` gives them."""
        self._table, self._texts = table, set(table)
        pieces = (piece for token, text in enumerate(table) if text for piece in _pieces(token, text))
        self._pieces = sorted(pieces, key=lambda piece: piece.text)
        self._keys = [piece.text for piece in self._pieces]

    def word_openers(self) -> list[int]:
        """The tokens after which a letter begins a word."""
        return [token for token, text in enumerate(self._table) if not (text and _joins(_decoded(text)[-1]))]

    def whole_tokens(self, word: str) -> set[int]:
        """Those that are the word, alone or between spaces and punctuation."""
        return {piece.token for piece, rest in self._next(_letters(word), word) if rest is None}

    def sequences(self, word: str) -> dict[Ids, bool]:
        """Every spelling of the word holds one of these. True marks one that may also be the inside of another word."""
        found: dict[Ids, bool] = {}
        open_ends: list[tuple[Ids, bytes, bool, _Letters]] = [((), b"", False, _letters(word))]
        while open_ends:
            before, written, may_be_inside, letters = open_ends.pop()
            for piece, rest in self._next(letters, word):
                if before and piece.text != self._table[piece.token]:
                    continue
                ids, text = (*before, piece.token), written + piece.text
                inside = may_be_inside if before else piece.may_be_inside
                if needless := self.needless_split(ids):
                    found[needless] = False
                elif rest is None:
                    found[ids] = inside and _decoded(text).islower()
                elif len(ids) > JUMBLED_PIECES and _is_jumbled(_decoded(text), word):
                    found[ids] = False
                else:
                    open_ends.append((ids, text, inside, rest))
            if len(found) > MOST_SEQUENCES:
                raise BadArgument(f"{word!r} has too many spellings to ban. Ban a shorter part of it.")
        return found

    def _next(self, letters: "_Letters", word: str, text: bytes = b"") -> Iterator[tuple[_Piece, "_Letters | None"]]:
        """Each piece that goes on with these letters, and those left after it: None if it ends the word."""
        for byte in {spelling[:1] for spelling in letters[0]}:
            unfinished = frozenset(spelling[1:] for spelling in letters[0] if spelling.startswith(byte)) - {b""}
            longer, rest = text + byte, (unfinished, *letters[1:]) if unfinished else letters[1:]
            for index in range(bisect_left(self._keys, longer), len(self._keys)):
                piece = self._pieces[index]
                if not piece.text.startswith(longer):
                    break
                if after := _decoded(piece.text[len(longer) :])[:1]:
                    if rest:
                        yield from self._next(rest, word, longer)
                        break
                    if _joins(word[-1]) and _joins(after):
                        continue  # a longer word
                yield piece, rest or None

    def needless_split(self, ids: Ids) -> Ids:
        """The last few tokens, if one token has their text."""
        tails = (ids[-count:] for count in range(2, len(ids) + 1))
        return next((tail for tail in tails if b"".join(self._table[i] or b"" for i in tail) in self._texts), ())


_Letters = tuple[frozenset[bytes], ...]  # for each character that is still to be written, its bytes in each case


def _letters(word: str) -> _Letters:
    forms = (APOSTROPHES if c in APOSTROPHES else (c, c.lower(), c.upper()) for c in word)
    return tuple(frozenset(map(str.encode, each)) for each in forms)


def _pieces(token: int, text: bytes) -> Iterator[_Piece]:
    characters = _decoded(text)
    joins = list(map(_joins, characters))
    yield _Piece(text, token, may_be_inside=joins[0])
    for start in range(1, len(characters)):
        if not (joins[start - 1] and joins[start]):
            yield _Piece(characters[start:].encode(errors="surrogateescape"), token, may_be_inside=False)


def _decoded(text: bytes) -> str:
    """A token may hold part of a character. Each such byte becomes a character that is no letter."""
    return text.decode(errors="surrogateescape")


def _joins(character: str) -> bool:
    """Whether it makes one word with a letter beside it. Chinese and Japanese have no spaces, so theirs never do."""
    return unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"


def _is_jumbled(text: str, word: str) -> bool:
    """Whether a word in the text is neither in lower case, in upper case, capitalized, nor as the user wrote it."""
    parts = re.findall(r"[^\W\d_]+", text)
    return any(part not in word and part not in (part.lower(), part.upper(), part.capitalize()) for part in parts)
