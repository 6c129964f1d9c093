"""A text encoder as a graph. Only attention, on short rows or on a GPU, sees the padding."""

from collections.abc import Callable
from functools import cached_property, partial

from transformers import PreTrainedModel

from workbench.models.parts import Attention, Stack, encoder_of, head_of
from workbench.models.sentences import Pooling
from workbench.optimizations.onnx.blocks import BLOCK_FEATURES, Blocks
from workbench.optimizations.onnx.graph import FLOAT, INT32, INT64, Graph, Value
from workbench.optimizations.onnx.pooling import add_embedding
from workbench.optimizations.quantization import Plan
from workbench.tasks import task_of

TEXT_FEATURES = BLOCK_FEATURES | {"positions_skip_padding", "relative_bias"}
ROWS = ("batch", "length")
# The mask of a key that copies a real one. Its weight is then 1e-13 of that one's: lost in rounding, yet far from the
# denormal numbers that a stronger mask gives ONNX Runtime's softmax, and on which Intel CPUs stall.
COPY_MASK = -30.0
SHORTEST_LOOPED = 32  # tokens in a padded row; on fewer, a turn of the loop costs more than the attention


class Rows:
    """Moves values between (batch, length, ...) and (tokens, ...).

    The first position of a row is kept even if it is padding: no key looks at it, but poolers read it.
    """

    def __init__(self, ids: Value, mask: Value) -> None:
        self.g = g = ids.graph
        self.ids, self.real = ids, ~mask.equals(0)
        self.key_mask = self.real.to(INT32)
        self.columns = g.count_to(ids.size(1)).expand(g.Shape(ids))
        kept = (self.real | self.columns.equals(0)).reshape(-1)
        self._places = g.NonZero(kept).reshape(-1)  # (tokens,): where each packed token came from
        self._sources = (g.CumSum(kept.to(INT64), 0) - 1).reshape(g.Shape(ids))  # (batch, length): the reverse
        self._real_sources = g.Where(self.real, self._sources, g.Gather(self._sources, [-1], axis=1))

    def by_row(self, mix: Callable[..., Value], *parts: Value) -> Value:
        """Join `mix` of each row's (1, length, width) share of some packed parts."""
        g = self.g
        ends = g.CumSum(g.ReduceSum(self.real.to(INT64), [1], keepdims=0), 0)

        def step(state: dict[str, Value]) -> tuple[Value, dict[str, Value]]:
            end, row = g.Gather(ends, state["row"]), state["row"] + 1
            mixed = mix(*(part.part(0, state["start"], end).unsqueeze(0) for part in parts))
            return row < ends.size(0), {"row": row, "start": end, "done": g.SequenceInsert(state["done"], mixed)}

        done = g.loop({"row": [0], "start": [0], "done": g.SequenceEmpty()}, step)["done"]
        return g.Squeeze(g.ConcatFromSequence(done, axis=1), [0])

    @cached_property
    def is_worth_a_loop(self) -> Value:
        """Not where a row starts with padding, as its first position is then a query and no key."""
        return ~(~self.real.part(1, 0, 1)).any(0).reshape(1) & (self.ids.size(1) >= SHORTEST_LOOPED)

    def pack(self, values: Value, *width: int) -> Value:
        return self.g.Gather(values.reshape(-1, *width), self._places)

    def spread(self, tokens: Value) -> Value:
        """A padded position repeats the token before it."""
        return self.g.Gather(tokens, self._sources)

    def spread_real(self, tokens: Value) -> Value:
        """A padded position, even the first, repeats the last real token of its row."""
        return self.g.Gather(tokens, self._real_sources)

    def spread_with_zeros(self, tokens: Value) -> Value:
        return self.g.Gather(self.g.Pad(tokens, [1, 0, 0, 0]), (self._sources + 1) * self.real.to(INT64))

    def firsts(self, tokens: Value) -> Value:
        return self.g.Gather(tokens, self.g.Gather(self._sources, 0, axis=1))


def encode_text(blocks: Blocks, stack: Stack, rows: Rows, types: Value | None = None) -> list[Value]:
    """The packed hidden states after the embeddings and after each layer."""
    g, positions, bias = blocks.g, rows.columns, None
    if stack.skipped_id is not None:
        counted = (~rows.ids.equals(stack.skipped_id)).to(INT64)
        positions = g.CumSum(counted, 1) * counted + stack.skipped_id
    if stack.distance_bias is not None:
        order = g.count_to(rows.ids.size(1))
        bias = blocks.distance_bias(stack.distance_bias, order, order)

    def padded(q: Value, k: Value, v: Value) -> Value:
        masked = None if bias else COPY_MASK  # a distance bias could raise a copy above its original
        parts = rows.spread(q), rows.spread_real(k), rows.spread_real(v)
        mixed = blocks.attention(stack, *parts, key_mask=rows.key_mask, masked=masked, bias=bias)[0]
        return rows.pack(mixed, stack.heads * stack.head_width)

    def attend(_: int, block: Attention, x: Value) -> Value:
        qkv = [blocks.linear(x, part) for part in (block.query, block.key, block.value)]
        if bias or not blocks.attends_by_row:
            return blocks.linear(padded(*qkv), block.output)
        looped = partial(rows.by_row, lambda *row: blocks.attention(stack, *row)[0], *qkv)
        return blocks.linear(
            g.branch(rows.is_worth_a_loop, lambda: [looped()], lambda: [padded(*qkv)])[0], block.output
        )

    x = blocks.embed(stack, rows.pack(rows.ids), rows.pack(positions), types and rows.pack(types))
    return [x, *blocks.layers(stack, x, attend)]


def encoder_graph(
    model: PreTrainedModel, precision: str, plan: Plan | None, pooling: Pooling | None, every_layer: bool = False
) -> Graph:
    """The model with its head. With `every_layer`, the outputs are its hidden states instead."""
    g, stack, head, task = Graph(), encoder_of(model), head_of(model), task_of(model)
    blocks, types = Blocks(g, precision, plan), None
    rows = Rows(g.input("input_ids", INT64, ROWS), g.input("attention_mask", INT64, ROWS))
    if stack.token_types is not None:
        types = g.optional_input("token_type_ids", INT64, ROWS, lambda: rows.ids * 0)
    states = encode_text(blocks, stack, rows, types)

    shown = {f"hidden_state_{index}": state for index, state in enumerate(states)} if every_layer else {}
    for name, state in (shown or ({"last_hidden_state": states[-1]} if not task.has_head else {})).items():
        hidden = rows.spread_with_zeros(state.to(FLOAT))
        g.output(name, hidden, FLOAT, (*ROWS, stack.width))
        if pooling and not every_layer:
            add_embedding(pooling, hidden, rows.real, stack.width)
    if head is None or every_layer:
        return g
    if head.first_token:
        pooled = blocks.head(stack, head, rows.firsts(states[-1]))
        g.output("logits" if task.has_head else "pooler_output", pooled, FLOAT, ("batch", head.width))
        return g
    logits = rows.spread_with_zeros(blocks.head(stack, head, states[-1]))
    if task.outputs[1:]:
        for index, name in enumerate(task.outputs):
            g.output(name, g.Gather(logits, index, axis=2), FLOAT, ROWS)
    else:
        g.output("logits", logits, FLOAT, (*ROWS, head.width))
    return g
