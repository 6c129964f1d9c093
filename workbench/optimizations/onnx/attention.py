"""Attention over padded rows, with its mask in the form that suits the graph's device.

ONNX Runtime's CUDA provider has a fused kernel, which keeps its scores in float32 and stores none. It takes no 2-D
key mask. It takes a bias, if the queries and the keys each number a multiple of 16, or else each row's length.

On a CPU, an encoder skips its padding by a loop over the rows, unless they are too short for that to pay.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.distances import relative_terms
from workbench.optimizations.onnx.graph import HALF, INT32, Value
from workbench.optimizations.onnx.rows import PackedRows
from workbench.runtime.ops import Attention, RelativeEmbeddings

ALIGNMENT = 16
FUSED_HEAD_STEP = 8  # the fused kernel's heads are a multiple of this wide
# The mask of a key that copies a real one. Its weight is then 1e-13 of that one's: lost in rounding, yet far from the
# denormal numbers that a stronger mask gives ONNX Runtime's softmax, and on which Intel CPUs stall.
COPY_MASK = -30.0
WIDEST_BAND = 128  # the widest window that is computed as a band; past it, most inputs are shorter than the band
BAND_QUERIES = 32
Mix = Callable[[Value, Value, Value], Value]  # from queries, keys and values
LayerMix: TypeAlias = Callable[[Value, Value, Value, RelativeEmbeddings | None], Value]


def over_rows(blocks: Blocks, op: Attention, rows: PackedRows) -> LayerMix:
    """Self-attention within each row, on (tokens, width) in and out. One serves every layer with the same window."""
    g, window, is_relative = blocks.g, op.window, op.relative is not None
    if window is not None and window <= WIDEST_BAND and not g.is_for_cuda:
        return _in_bands(blocks, op, rows, window)
    bias = _bias_by_distance(blocks, op, rows)
    if g.is_for_cuda:
        # With any other kernel, the lengths would be misread. This one is certain only in half precision.
        is_fused = blocks.kind == HALF and op.head_width % FUSED_HEAD_STEP == 0 and not (bias or is_relative)
        return _by_lengths(blocks, op, rows) if is_fused else _by_bias(blocks, op, rows, bias)

    def masked_keys(q: Value, k: Value, v: Value, relative: RelativeEmbeddings | None) -> Value:
        q, k, v = rows.spread(q), rows.spread_real(k), rows.spread_real(v)
        terms = _with_relative(blocks, op, bias, relative, q, k)
        masked = None if terms else COPY_MASK  # a bias could raise a copy above its original
        key_mask = rows.real.to(INT32)
        return rows.pack(blocks.attention(op, q, k, v, key_mask=key_mask, masked=masked, bias=terms)[0])

    if blocks.kind == HALF or op.bias is not None:
        return masked_keys
    is_alone = rows.is_one_full_row()

    def one_row(relative: RelativeEmbeddings | None, q: Value, k: Value, v: Value) -> Value:
        own = bias and g.Slice(bias, [0, 0], g.sizes(q.size(1), q.size(1)), [2, 3])
        return blocks.attention(op, q, k, v, bias=_with_relative(blocks, op, own, relative, q, k))[0]

    def many_rows(q: Value, k: Value, v: Value, relative: RelativeEmbeddings | None) -> Value:
        loops = rows.is_worth_a_loop() & ~rows.has_holes() if bias or is_relative else rows.is_worth_a_loop()
        looped = partial(rows.by_row, partial(one_row, relative), q, k, v)
        return g.branch(loops, lambda: [looped()], lambda: [masked_keys(q, k, v, relative)])[0]

    def attend(q: Value, k: Value, v: Value, relative: RelativeEmbeddings | None) -> Value:
        def alone() -> list[Value]:
            return [g.Squeeze(one_row(relative, *(part.unsqueeze(0) for part in (q, k, v))), [0])]

        return g.branch(is_alone, alone, lambda: [many_rows(q, k, v, relative)])[0]

    return attend


def is_seen(distances: Value, causal: bool, window: int | None) -> Value:
    """From each key's column minus each query's."""
    if window is None:
        return distances <= 0
    return (distances >= -window) & (distances <= (0 if causal else window))


def _bias_by_distance(blocks: Blocks, op: Attention, rows: PackedRows) -> Value | None:
    """(1, heads or 1, length, length)"""
    hides, table = op.causal or op.window is not None, op.bias
    if not hides and table is None:
        return None
    order = blocks.g.count_to(rows.ids.size(1))
    distances = order - order.unsqueeze(1)
    bias = None if table is None else blocks.distance_bias(table, distances)
    return blocks.hiding(is_seen(distances, op.causal, op.window).unsqueeze(0, 1), bias) if hides else bias


def _with_relative(
    blocks: Blocks, op: Attention, bias: Value | None, relative: RelativeEmbeddings | None, q: Value, k: Value
) -> Value | None:
    if not relative:
        return bias
    terms = relative_terms(blocks, op, relative, q, k)
    return terms + bias if bias else terms


def _in_bands(blocks: Blocks, op: Attention, rows: PackedRows, window: int) -> LayerMix:
    """Runs of packed queries, whatever their rows, each with the keys around it: so the time is linear in tokens."""
    g, length, causal = blocks.g, rows.ids.size(1), op.causal
    assert op.bias is None
    # Each token's column, with the rows laid end to end and more than a window apart.
    columns = rows.pack_ids(rows.columns + g.count_to(rows.ids.size(0)).unsqueeze(1) * (length + window))
    count, reach = columns.size(0), g.Min(length - 1, window)
    starts = g.Range(0, g.Squeeze(count), BAND_QUERIES).unsqueeze(1)
    queries = g.Min(starts + g.count_to(g.sizes(BAND_QUERIES)), count - 1)
    around = starts - reach + g.count_to(reach * (1 if causal else 2) + BAND_QUERIES)
    keys = g.Max(g.Min(around, count - 1), 0)
    is_key = keys.equals(around) & g.Gather(rows.pack_ids(rows.real), keys)
    distances = g.Gather(columns, keys).unsqueeze(1, 2) - g.Gather(columns, queries).unsqueeze(1, 3)
    bias = blocks.hiding(is_seen(distances, causal, window) & is_key.unsqueeze(1, 2))

    def attend(q: Value, k: Value, v: Value, relative: RelativeEmbeddings | None) -> Value:
        assert not relative
        mixed = blocks.attention(op, g.Gather(q, queries), g.Gather(k, keys), g.Gather(v, keys), bias=bias)[0]
        return g.Flatten(mixed, axis=2).part(0, 0, count)

    return attend


def _by_lengths(blocks: Blocks, op: Attention, rows: PackedRows) -> LayerMix:
    """Each row's real keys are moved to its start, so that a length says it all, whatever holes the mask had."""
    g, batch, length = blocks.g, rows.ids.size(0), rows.ids.size(1)
    starts = g.count_to(batch + 1) * length.on_device()  # of each row's queries, and of its keys
    lengths = g.Max(rows.lengths, 1)  # a row of nothing but padding still gives finite numbers
    mask, sources = g.Concat(lengths, starts, starts, axis=0).to(INT32), rows.real_tokens_first()

    def attend(q: Value, k: Value, v: Value, _: RelativeEmbeddings | None) -> Value:
        parts = rows.spread(q), g.Gather(k, sources), g.Gather(v, sources)
        return rows.pack(blocks.attention(op, *parts, key_mask=mask)[0])

    return attend


def _by_bias(blocks: Blocks, op: Attention, rows: PackedRows, bias: Value | None) -> LayerMix:
    g, batch, length = blocks.g, rows.ids.size(0), rows.ids.size(1)
    width = length + filler(length)
    hidden = blocks.hiding(rows.real.unsqueeze(1, 2), bias).expand(1, 1, length, 1)
    hidden = padded_bias(blocks, hidden, length, length)
    sources = g.Gather(rows.sources, g.Min(g.count_to(width), (length - 1).on_device()), axis=1)
    places = rows.pack_ids(g.count_to(batch * width).reshape(batch, width).part(1, 0, length))

    def attend(q: Value, k: Value, v: Value, relative: RelativeEmbeddings | None) -> Value:
        q, k, v = (g.Gather(part, sources) for part in (q, k, v))
        mixed = blocks.attention(op, q, k, v, bias=_with_relative(blocks, op, hidden, relative, q, k))[0]
        return g.Gather(g.Flatten(mixed, axis=2), places)

    return attend


def with_bias(blocks: Blocks, op: Attention, bias: Value, keys_are_padded: bool = False) -> Mix:
    """On (batch, length, width), for CUDA. `bias` is (batch, heads or 1, queries, keys), and hides all that is hidden.

    Keys and values that are `padded` once for many calls may be (batch, heads, keys, head).
    """
    queries, keys = bias.size(2), bias.size(3)
    bias = padded_bias(blocks, bias, queries, keys)

    def attend(q: Value, k: Value, v: Value) -> Value:
        k, v = (x if keys_are_padded else padded(x, keys) for x in (k, v))
        return blocks.attention(op, padded(q, queries), k, v, bias=bias, heads=op.key_heads)[0].part(1, 0, queries)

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
