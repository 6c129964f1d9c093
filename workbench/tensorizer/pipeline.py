"""A tokenizer's pipeline: added tokens such as `<mask>`, a normaliser, and a model that cuts the rest into pieces."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from workbench.tensorizer.text import code_points, trie
from workbench.tensorizer.torchscript import exported
from workbench.tensorizer.unicode import matching


class Added(NamedTuple):
    content: str
    id: int
    lstrip: bool  # whether it takes the white space before it
    rstrip: bool
    normalized: bool  # whether it is looked for after the normaliser


class Tokenizer(nn.Module):
    """`normalizer` maps code points to code points, `model` maps those to ids, and `pieces` names each id."""

    def __init__(
        self, normalizer: nn.Module, model: nn.Module, added: Sequence[Added], pieces: list[str], takes: str
    ) -> None:
        super().__init__()
        self.normalizer, self.model, self.pieces, self.takes = normalizer, model, pieces, takes
        self.raw_tokens = AddedTokens([token for token in added if not token.normalized])
        self.normalized_tokens = AddedTokens(
            [
                token._replace(content="".join(map(chr, normalizer(code_points(token.content)))))
                for token in added
                if token.normalized
            ]
        )

    @exported
    def input_type(self) -> str:
        """`text` for raw text, or `tokens` for words that are already split: the argument of `tensorize` to fill."""
        return self.takes

    @exported
    def tokenize(self, text: str) -> list[str]:
        """The pieces of a text, or of one word."""
        return [self.pieces[number] for number in self.forward(text)]

    def forward(self, text: str) -> list[int]:
        """The ids of those pieces."""
        ids: list[int] = []
        for stretch, raw_token in self.raw_tokens(code_points(text)):
            for codes, normalized_token in self.normalized_tokens(self.normalizer(stretch)):
                ids += self.model(codes)
                if normalized_token >= 0:
                    ids.append(normalized_token)
            if raw_token >= 0:
                ids.append(raw_token)
        return ids


class Unchanged(nn.Module):
    """The normaliser of a tokenizer that has none."""

    def forward(self, codes: list[int]) -> list[int]:
        return codes


class AddedTokens(nn.Module):
    edges: dict[int, int]
    tokens: dict[int, tuple[int, bool, bool]]
    openers: list[int]

    def __init__(self, added: Sequence[Added]) -> None:
        super().__init__()
        self.edges, ends = trie(token.content for token in added)
        self.tokens = {end: (token.id, token.lstrip, token.rstrip) for end, token in zip(ends, added, strict=True)}
        self.openers = sorted({ord(token.content[0]) for token in added if token.content})
        self.spaces = dict.fromkeys(matching(r"\s"), True)

    def forward(self, codes: list[int]) -> list[tuple[list[int], int]]:
        """Each stretch of plain text, with the id of the token that ends it, or -1. The longest match wins."""
        if not any([opener in codes for opener in self.openers]):  # noqa: C419  (TorchScript has no generators)
            return [(codes, -1)]
        stretches: list[tuple[list[int], int]] = []
        start, at = 0, 0
        while at < len(codes):
            node, end = self._match(codes, at)
            if node > 0:
                number, lstrip, rstrip = self.tokens[node]
                while lstrip and at > start and codes[at - 1] in self.spaces:
                    at -= 1
                stretches.append((codes[start:at], number))
                start = max(start, end)
                while rstrip and start < len(codes) and codes[start] in self.spaces:
                    start += 1
            at = end
        stretches.append((codes[start:], -1))
        return stretches

    def _match(self, codes: list[int], at: int) -> tuple[int, int]:
        """The node of the longest token that starts here, or 0, and where to look next."""
        found, end = 0, at + 1
        node = self.edges.get(codes[at], 0)
        while node > 0:
            at += 1
            if node in self.tokens:
                found, end = node, at
            node = self.edges.get(node << 21 | codes[at], 0) if at < len(codes) else 0
        return found, end
