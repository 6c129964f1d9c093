"""Byte-pair encoding, which merges the adjacent pair of lowest rank until none has one: XLM's, and RoBERTa's."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from torch import nn
from transformers.convert_slow_tokenizer import bytes_to_unicode

from workbench.errors import Unsupported
from workbench.tensorizer.text import trie, walk
from workbench.tensorizer.unicode import characters, matching

WORD_END = "</w>"


class Merges(nn.Module):
    """`merges` are (left, right, product), by rank. With `in_rounds`, a pair is merged everywhere before the next is
    chosen, as XLM does; the Hub's own BPE chooses anew after each merge."""

    ranks: dict[int, int]
    products: list[int]
    LONGEST_SCANNED: Final[int] = 256

    def __init__(self, merges: Sequence[tuple[int, int, int]], in_rounds: bool) -> None:
        super().__init__()
        self.ranks = {left << 32 | right: rank for rank, (left, right, _) in enumerate(merges)}
        self.products = [product for _, _, product in merges]
        self.in_rounds = in_rounds

    def forward(self, symbols: list[int]) -> list[int]:
        if len(symbols) < 2:
            return symbols
        return self._by_scanning(symbols) if len(symbols) <= self.LONGEST_SCANNED else self._by_heap(symbols)

    def _by_scanning(self, symbols: list[int]) -> list[int]:
        """Quadratic, but inside `min` and `index`, which run natively: on a word of usual length it beats the heap."""
        ranks, products, none = self.ranks, self.products, len(self.products)
        pairs = [ranks.get(symbols[i] << 32 | symbols[i + 1], none) for i in range(len(symbols) - 1)]
        pairs.append(none)
        rank = min(pairs)
        while rank < none:
            at, product = pairs.index(rank), products[rank]
            symbols[at] = product
            del symbols[at + 1]
            del pairs[at]
            if at > 0:
                pairs[at - 1] = ranks.get(symbols[at - 1] << 32 | product, none)
            if at + 1 < len(symbols):
                pairs[at] = ranks.get(product << 32 | symbols[at + 1], none)
            if not (self.in_rounds and rank in pairs):
                rank = min(pairs)
        return symbols

    def _by_heap(self, symbols: list[int]) -> list[int]:
        """Places wait in a list for each rank. The heap holds only ranks, so the vocabulary bounds it, not the word."""
        ranks, none, size = self.ranks, len(self.products), len(symbols)
        before, after = [i - 1 for i in range(size)], [i + 1 for i in range(size)]
        symbols.append(-1)  # neither end has a pair with this, and a symbol that is merged away becomes it
        waiting: dict[int, list[int]] = {}
        heap: list[int] = []
        for at in range(size - 1):
            _enter(ranks.get(symbols[at] << 32 | symbols[at + 1], none), at, none, waiting, heap)
        while len(heap) > 0:
            rank = _pop(heap)
            places = waiting.pop(rank)
            places.sort(reverse=True)  # nearly in order already
            while len(places) > 0:
                at = places.pop()
                right = after[at]
                if ranks.get(symbols[at] << 32 | symbols[right], none) != rank:
                    continue
                product, left, following = self.products[rank], before[at], after[right]
                symbols[at], symbols[right], after[at] = product, -1, following
                if following < size:
                    before[following] = at
                _enter(ranks.get(symbols[left] << 32 | product, none), left, none, waiting, heap)
                _enter(ranks.get(product << 32 | symbols[following], none), at, none, waiting, heap)
                if not self.in_rounds and len(heap) > 0 and heap[0] < rank:  # a new pair outranks this one
                    waiting[rank] = places
                    _push(heap, rank)
                    break
        merged: list[int] = []
        at = 0
        while at < size:
            merged.append(symbols[at])
            at = after[at]
        return merged


def _enter(rank: int, place: int, none: int, waiting: dict[int, list[int]], heap: list[int]) -> None:
    if rank in waiting:
        waiting[rank].append(place)
    elif rank < none:
        waiting[rank] = [place]
        _push(heap, rank)


def _push(heap: list[int], value: int) -> None:
    at = len(heap)
    heap.append(value)
    while at > 0 and heap[(at - 1) >> 1] > value:
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = value


def _pop(heap: list[int]) -> int:
    least, value = heap[0], heap.pop()
    at, child, size = 0, 1, len(heap)
    while child < size:
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    if size > 0:
        heap[at] = value
    return least


class WordBPE(nn.Module):
    inner: dict[int, int]
    last: dict[int, int]

    def __init__(self, vocab: Mapping[str, int], merges: Sequence[Sequence[str]], unk_id: int) -> None:
        super().__init__()
        symbols: dict[str, int] = {}  # a merge may pass through strings that the vocabulary lacks

        def number(symbol: str) -> int:
            return symbols.setdefault(symbol, len(symbols) + 1)

        self.merges = Merges([(number(a), number(b), number(a + b)) for a, b in merges], in_rounds=True)
        letters = [symbol for symbol in (*symbols, *vocab) if len(symbol.removesuffix(WORD_END)) == 1]
        self.inner = {ord(letter): number(letter) for letter in letters if len(letter) == 1}
        self.last = {ord(letter[0]): number(letter) for letter in letters if len(letter) > 1}
        self.ids = [unk_id, *(vocab.get(symbol, unk_id) for symbol in symbols)]
        self.spaces = {ord(character): True for character in characters() if character.isspace()}

    def forward(self, codes: list[int]) -> list[int]:
        ids: list[int] = []
        word: list[int] = []
        for index, code in enumerate(codes):
            if code in self.spaces:
                continue
            if index + 1 < len(codes) and codes[index + 1] not in self.spaces:
                word.append(self.inner.get(code, 0))
            else:
                word.append(self.last.get(code, 0))
                ids += [self.ids[symbol] for symbol in self.merges(word)]
                word.clear()
        return ids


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
