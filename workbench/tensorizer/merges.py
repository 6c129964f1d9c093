"""Byte-pair encoding of one word: the adjacent pair of lowest rank is merged, until no pair has a rank."""

from collections.abc import Sequence
from typing import Final

from torch import nn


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
