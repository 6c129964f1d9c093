"""SentencePiece's unigram model: each word is cut into its most likely pieces."""

import math
from collections.abc import Iterable, Sequence

from torch import nn

from workbench.tensorizer.text import trie, walk
from workbench.tensorizer.unicode import matching

UNKNOWN_PENALTY = 10.0  # under the least likely piece


class Unigram(nn.Module):
    """`uncut` are the ids of pieces that are their own best cut. A word that is one of them skips the search."""

    whole: dict[int, int]

    def __init__(
        self, vocab: Sequence[tuple[str, float]], uncut: Iterable[int], unk_id: int, word_start: str, add_prefix: bool
    ) -> None:
        super().__init__()
        self.edges, ends = trie(piece for piece, _ in vocab)
        # By node. One at which no piece ends never wins, and its id is the unknown token's.
        self.scores, self.ids = [-math.inf] * (len(self.edges) + 1), [unk_id] * (len(self.edges) + 1)
        for number, (node, (_, score)) in enumerate(zip(ends, vocab, strict=True)):
            if node:
                self.scores[node], self.ids[node] = float(score), number
        self.whole = {ends[number]: number for number in uncut}
        self.unk_id, self.unk_score = unk_id, min(score for _, score in vocab) - UNKNOWN_PENALTY
        self.word_start, self.add_prefix = ord(word_start), add_prefix
        self.boundaries = dict.fromkeys((*matching(r"\s"), self.word_start), True)

    def forward(self, codes: list[int]) -> list[int]:
        boundaries, edges, whole = self.boundaries, self.edges, self.whole
        ids: list[int] = []
        start, marked = 0, False
        ends: list[int] = []
        for index, code in enumerate(codes):
            if code in boundaries:
                ends.append(index)
        ends.append(len(codes))
        for end in ends:
            if marked or end > start:
                word = codes[start:end]
                if marked or self.add_prefix:
                    word.insert(0, self.word_start)
                node = walk(edges, word)
                if node in whole:
                    ids.append(whole[node])
                else:
                    ids += self._cut(word)
            start, marked = end + 1, end < len(codes) and codes[end] == self.word_start
        return ids

    def _cut(self, word: list[int]) -> list[int]:
        """Viterbi's search. A walk down the trie is no longer than the longest piece, so the time is linear."""
        edges, scores, size = self.edges, self.scores, len(word)
        # For each place: the best score of the text before it, and where its last piece starts and which node that is.
        best, starts, nodes = [-math.inf] * (size + 1), [0] * (size + 1), [0] * (size + 1)
        best[0] = 0.0
        word.append(0x1FFFFF)  # no character, so every walk ends here
        for start in range(size):
            before, end = best[start], start + 1
            node = edges.get(word[start], 0)
            if scores[node] == -math.inf and before + self.unk_score > best[end]:
                best[end], starts[end], nodes[end] = before + self.unk_score, start, 0
            while node > 0:
                score = before + scores[node]
                if score > best[end]:
                    best[end], starts[end], nodes[end] = score, start, node
                node = edges.get(node << 21 | word[end], 0)
                end += 1

        ids: list[int] = []
        end = size
        while end > 0:
            number = self.ids[nodes[end]]
            if number != self.unk_id or len(ids) == 0 or ids[-1] != number:  # unknowns in a row are one token
                ids.append(number)
            end = starts[end]
        ids.reverse()
        return ids
