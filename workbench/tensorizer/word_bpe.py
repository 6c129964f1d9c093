"""XLM's BPE, over the characters of words that are already split."""

from collections.abc import Mapping, Sequence

from torch import nn

from workbench.tensorizer.merges import Merges
from workbench.tensorizer.unicode import characters

WORD_END = "</w>"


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
