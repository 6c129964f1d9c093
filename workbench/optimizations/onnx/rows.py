"""Dropping the padding inside a graph, and putting it back."""

from collections.abc import Callable

from workbench.optimizations.onnx.graph import FLOAT, INT32, INT64, Value

SHORTEST_LOOPED = 32  # tokens in a padded row; on fewer, a turn of the loop costs more than the attention


class PackedRows:
    """Moves values between (batch, length, ...) and (tokens, ...).

    With `keeps_first`, the first position of a row is kept even if it is padding: no key looks at it, but poolers read
    it. A row of nothing but padding always keeps it.
    """

    def __init__(self, ids: Value, mask: Value, keeps_first: bool = True) -> None:
        self.g = g = ids.graph
        self.ids, self.real = ids, ~mask.equals(0)
        self.lengths = g.ReduceSum(self.real.to(INT32), [1], keepdims=0).to(INT64)
        self.columns = g.count_to(ids.size(1)).expand(g.Shape(ids))
        self._keeps_padding = ~self.real.part(1, 0, 1) if keeps_first else self.lengths.equals(0).unsqueeze(1)
        kept = (self.real | (self.columns.equals(0) & self._keeps_padding)).reshape(-1)
        self._places = g.NonZero(kept).reshape(-1)  # (tokens,): where each packed token came from
        self.sources = (g.CumSum(kept.to(INT64), 0) - 1).reshape(g.Shape(ids))  # (batch, length): the reverse

    def by_row(self, mix: Callable[..., Value], *parts: Value) -> Value:
        """Join `mix` of each row's (1, length, width) share of some packed parts."""
        g = self.g
        ends = g.CumSum(self.lengths, 0)

        def step(state: dict[str, Value]) -> tuple[Value, dict[str, Value]]:
            end, row = g.Gather(ends, state["row"]), state["row"] + 1
            mixed = mix(*(part.part(0, state["start"], end).unsqueeze(0) for part in parts))
            return row < ends.size(0), {"row": row, "start": end, "done": g.SequenceInsert(state["done"], mixed)}

        done = g.loop({"row": [0], "start": [0], "done": g.SequenceEmpty()}, step)["done"]
        return g.Squeeze(g.ConcatFromSequence(done, axis=1), [0])

    def is_worth_a_loop(self) -> Value:
        """Not where a row keeps a position that is padding, as that is then a query and no key."""
        return ~self._keeps_padding.any(0).reshape(1) & (self.ids.size(1) >= SHORTEST_LOOPED)

    def is_one_full_row(self) -> Value:
        """Whether the batch is one text with no padding, as a query is. Its packed tokens are then its row."""
        return self.lengths.part(0, 0, 1).equals(self.g.Size(self.ids))

    def has_holes(self) -> Value:
        """Whether there is padding between the tokens of any row."""
        before = self.g.CumSum(self.real.to(INT64), 1)
        return (~self.real & (before > 0) & (before < self.lengths.unsqueeze(1))).reshape(-1).any(0)

    def pack(self, values: Value) -> Value:
        """(batch, length, width) becomes (tokens, width)."""
        return self.g.Gather(self.g.Flatten(values, axis=2), self._places)

    def pack_ids(self, ids: Value) -> Value:
        return self.g.Gather(ids.reshape(-1), self._places)

    def real_tokens_first(self) -> Value:
        """(batch, length): the packed place of each row's real tokens, in order, and then of its last one again."""
        last = self.g.Gather(self.sources, [-1], axis=1)
        return self.g.Min(last + 1 - self.lengths.unsqueeze(1) + self.columns, last)

    def spread(self, tokens: Value) -> Value:
        """A padded position repeats the token before it."""
        return self.g.Gather(tokens, self.sources)

    def spread_real(self, tokens: Value) -> Value:
        """A padded position, even the first, repeats the last real token of its row."""
        last = self.g.Gather(self.sources, [-1], axis=1)
        return self.g.Gather(tokens, self.g.Where(self.real, self.sources, last))

    def spread_with_zeros(self, tokens: Value) -> Value:
        return self.g.Gather(self.g.Pad(tokens, [1, 0, 0, 0]), (self.sources + 1) * self.real.to(INT64))

    def means(self, tokens: Value) -> Value:
        """Of each row's real tokens, in float32."""
        sums = self.g.ReduceSum(self.spread_with_zeros(tokens.to(FLOAT)), [1], keepdims=0)
        return sums / self.g.Max(self.lengths, 1).to(FLOAT).unsqueeze(1)

    def lasts(self, tokens: Value, skipped_id: int | None) -> Value:
        """Each row's last token with another id, as a decoder's classifier finds it."""
        columns = self.columns if skipped_id is None else self.columns * (~self.ids.equals(skipped_id)).to(INT64)
        places = self.g.GatherElements(self.sources, self.g.ArgMax(columns.to(FLOAT), axis=1), axis=1)
        return self.g.Gather(tokens, places.reshape(-1))

    def firsts(self, tokens: Value) -> Value:
        return self.g.Gather(tokens, self.g.Gather(self.sources, 0, axis=1))
