"""Attention over padded rows, with its mask in the form that suits the graph's device.

ONNX Runtime's CUDA provider has a fused kernel, which keeps its scores in float32 and stores none. It takes no 2-D
key mask. It takes a bias, if the queries and the keys each number a multiple of 16, or else each row's length.
"""

from collections.abc import Callable
from functools import partial

from workbench.models.parts import Stack
from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.graph import HALF, INT32, Value
from workbench.optimizations.onnx.rows import Rows

ALIGNMENT = 16
# The mask of a key that copies a real one. Its weight is then 1e-13 of that one's: lost in rounding, yet far from the
# denormal numbers that a stronger mask gives ONNX Runtime's softmax, and on which Intel CPUs stall.
COPY_MASK = -30.0
Mix = Callable[[Value, Value, Value], Value]  # from queries, keys and values


def over_rows(blocks: Blocks, stack: Stack, rows: Rows, bias: Value | None = None) -> Mix:
    """Self-attention within each row, on (tokens, width) in and out. One serves every layer that has the same `bias`.

    `bias` is (batch or 1, heads or 1, length, length), and need not hide the padding.
    """
    if blocks.g.is_for_cuda:
        # With any other kernel, the lengths would be misread. This one is certain only in half precision.
        is_fused = blocks.kind == HALF and stack.head_width % 8 == 0
        return _by_lengths(blocks, stack, rows) if is_fused and not bias else _by_bias(blocks, stack, rows, bias)

    def masked_keys(q: Value, k: Value, v: Value) -> Value:
        masked = None if bias else COPY_MASK  # a bias could raise a copy above its original
        parts = rows.spread(q), rows.spread_real(k), rows.spread_real(v)
        return rows.pack(blocks.attention(stack, *parts, key_mask=rows.key_mask, masked=masked, bias=bias)[0])

    def looped_if_long(*parts: Value) -> Value:
        looped = partial(rows.by_row, lambda *row: blocks.attention(stack, *row)[0], *parts)
        return blocks.g.branch(rows.is_worth_a_loop, lambda: [looped()], lambda: [masked_keys(*parts)])[0]

    return masked_keys if bias or blocks.kind == HALF else looped_if_long


def _by_lengths(blocks: Blocks, stack: Stack, rows: Rows) -> Mix:
    """Each row's real keys are moved to its start, so that a length says it all, whatever holes the mask had."""
    g, batch, length = blocks.g, rows.ids.size(0), rows.ids.size(1)
    starts = g.count_to(batch + 1) * length.on_device()  # of each row's queries, and of its keys
    lengths = g.Max(rows.lengths, 1)  # a row of nothing but padding still gives finite numbers
    mask, sources = g.Concat(lengths, starts, starts, axis=0).to(INT32), rows.real_tokens_first()

    def attend(q: Value, k: Value, v: Value) -> Value:
        parts = rows.spread(q), g.Gather(k, sources), g.Gather(v, sources)
        return rows.pack(blocks.attention(stack, *parts, key_mask=mask)[0])

    return attend


def _by_bias(blocks: Blocks, stack: Stack, rows: Rows, bias: Value | None) -> Mix:
    g, batch, length = blocks.g, rows.ids.size(0), rows.ids.size(1)
    width = length + filler(length)
    hidden = blocks.hiding(rows.real.unsqueeze(1, 2), bias).expand(1, 1, length, 1)
    hidden = padded_bias(blocks, hidden, length, length)
    sources = g.Gather(rows.sources, g.Min(g.count_to(width), (length - 1).on_device()), axis=1)
    places = rows.pack_ids(g.count_to(batch * width).reshape(batch, width).part(1, 0, length))

    def attend(*parts: Value) -> Value:
        mixed = blocks.attention(stack, *(g.Gather(part, sources) for part in parts), bias=hidden)[0]
        return g.Gather(g.Flatten(mixed, axis=2), places)

    return attend


def with_bias(blocks: Blocks, stack: Stack, bias: Value, keys_are_padded: bool = False) -> Mix:
    """On (batch, length, width), for CUDA. `bias` is (batch, heads or 1, queries, keys), and hides all that is hidden.

    Keys and values that are `padded` once for many calls may be (batch, heads, keys, head).
    """
    queries, keys = bias.size(2), bias.size(3)
    bias = padded_bias(blocks, bias, queries, keys)

    def attend(q: Value, k: Value, v: Value) -> Value:
        k, v = (x if keys_are_padded else padded(x, keys) for x in (k, v))
        return blocks.attention(stack, padded(q, queries), k, v, bias=bias)[0].part(1, 0, queries)

    return attend


def filler(size: Value) -> Value:
    """What a size lacks of a multiple of `ALIGNMENT`."""
    return (size + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT - size


def padded(x: Value, length: Value) -> Value:
    """(batch, length, width), with zeros up to a multiple of `ALIGNMENT`."""
    return x.graph.Pad(x, x.graph.sizes(0, 0, 0, 0, filler(length), 0))


def padded_bias(blocks: Blocks, bias: Value, queries: Value, keys: Value) -> Value:
    amounts = blocks.g.sizes(0, 0, 0, 0, 0, 0, filler(queries), filler(keys))
    return blocks.g.Pad(bias, amounts, blocks.real(blocks.hidden))
