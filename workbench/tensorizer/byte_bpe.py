"""RoBERTa's byte-level BPE."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from torch import nn
from transformers.convert_slow_tokenizer import bytes_to_unicode

from workbench.errors import Unsupported
from workbench.tensorizer.merges import Merges
from workbench.tensorizer.text import trie, walk
from workbench.tensorizer.unicode import matching


class ByteBPE(nn.Module):
    """`uncut` are the pieces that their own bytes merge into. Most words are one of them, and skip the merging."""

    edges: dict[int, int]
    whole: dict[int, int]
    SPACE: Final[int] = 3  # the other kinds of character are 1 for a letter, 2 for a number and 0 for the rest

    def __init__(
        self, vocab: Mapping[str, int], merges: Sequence[Sequence[str]], uncut: Iterable[str], add_prefix: bool
    ) -> None:
        super().__init__()
        if missing := [byte for byte, letter in enumerate(alphabet()) if letter not in vocab]:
            raise Unsupported(f"The vocabulary has no token for the byte {missing[0]:#04x}.")
        self.byte_ids = [vocab[letter] for letter in alphabet()]
        self.merges = Merges([(vocab[a], vocab[b], vocab[a + b]) for a, b in merges], in_rounds=False)
        as_bytes = {ord(letter): byte for byte, letter in enumerate(alphabet())}
        # A piece that ends inside a character decodes to surrogates, which no text holds.
        words = {p.translate(as_bytes).encode("latin-1").decode(errors="surrogateescape"): vocab[p] for p in uncut}
        self.edges, ends = trie(words)
        self.whole = dict(zip(ends, words.values(), strict=True))
        self.blocks, self.kinds = _kinds()
        self.contractions = [list(map(ord, ending)) for ending in ("'s", "'t", "'re", "'ve", "'m", "'ll", "'d")]
        self.add_prefix = add_prefix

    def forward(self, codes: list[int]) -> list[int]:
        if self.add_prefix and len(codes) > 0 and codes[0] != 0x20:
            codes.insert(0, 0x20)
        blocks, table, edges, whole = self.blocks, self.kinds, self.edges, self.whole
        kinds = [table[blocks[code >> 7] + (code & 0x7F)] for code in codes]
        kinds.append(-1)
        ids: list[int] = []
        start = 0
        while start < len(codes):
            end = self._word_end(codes, kinds, start)
            word = codes[start:end]
            node = walk(edges, word)
            if node in whole:
                ids.append(whole[node])
            else:
                ids += self.merges(self._bytes(word))
            start = end
        return ids

    def _word_end(self, codes: list[int], kinds: list[int], start: int) -> int:
        """GPT-2's pattern: a contraction, a run of one kind after an optional space, or a run of white space."""
        kind, end = kinds[start], start + 1
        if codes[start] == 0x27:
            for contraction in self.contractions:
                if codes[start : start + len(contraction)] == contraction:
                    return start + len(contraction)
        elif codes[start] == 0x20 and kinds[end] >= 0:
            kind = kinds[end]
        while kinds[end] == kind:
            end += 1
        leaves_last_space = kind == self.SPACE and kinds[end] >= 0 and end - start > 1
        return end - 1 if leaves_last_space else end

    def _bytes(self, word: list[int]) -> list[int]:
        byte_ids = self.byte_ids
        symbols: list[int] = []
        for code in word:
            if code < 0x80:
                symbols.append(byte_ids[code])
                continue
            if code < 0x800:
                symbols.append(byte_ids[0xC0 | code >> 6])
            else:
                if code < 0x10000:
                    symbols.append(byte_ids[0xE0 | code >> 12])
                else:
                    symbols.append(byte_ids[0xF0 | code >> 18])
                    symbols.append(byte_ids[0x80 | code >> 12 & 0x3F])
                symbols.append(byte_ids[0x80 | code >> 6 & 0x3F])
            symbols.append(byte_ids[0x80 | code & 0x3F])
        return symbols


def alphabet() -> list[str]:
    """The letter that stands for each byte in the vocabulary."""
    return [letter for _, letter in sorted(bytes_to_unicode().items())]


@functools.cache
def _kinds() -> tuple[list[int], list[int]]:
    """Where each block of 128 characters starts in a table of their kinds, and that table. Like blocks are shared."""
    kinds = bytearray(0x110000)
    for kind, members in enumerate((r"\p{L}", r"\p{N}", r"\s"), 1):
        for code in matching(members):
            kinds[code] = kind
    starts: dict[bytes, int] = {}
    blocks = [starts.setdefault(bytes(kinds[at : at + 128]), 128 * len(starts)) for at in range(0, len(kinds), 128)]
    return blocks, list(b"".join(starts))
