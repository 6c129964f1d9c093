"""Jagged softmax and its gradient, which share a shape: gather a statistic for each column, then write with it.

`_whole` takes segments up to a chunk long. Its lanes are (segment, column) pairs, so a program holds several short
segments, and it keeps their first tile of rows in registers: a segment that fits is read once.
`_split` takes longer ones, a chunk for each program, in two launches: one gathers, and one merges and writes.

Forward, x is the values, and the statistics are a running peak and the sum of exponentials under it. Backward, x is the
gradient, y is the forward's output, and the statistic is the sum of their products.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.cuda.segments import bounds, cdiv, jit, power_of_2, search
from workbench.kernels.offsets import known_longest

SHORTEST_CHUNK = 512  # rows


@triton.jit
def _tile(base, at, count, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """The places of a tile of rows from `at` on, and which of them come before row `count`."""
    down = tl.arange(0, ROWS)[:, None]
    return base + at * WIDTH + down.to(tl.int64) * WIDTH, down < tl.minimum(tl.maximum(count - at, 0), ROWS).to(
        tl.int32
    )


@triton.jit
def _read(x, y, places, real, BACKWARD: tl.constexpr):
    a = tl.load(x + places, real, 0.0 if BACKWARD else float("-inf")).to(tl.float32)
    b = a
    if BACKWARD:
        b = tl.load(y + places, real, 0.0).to(tl.float32)
    return a, b


@triton.jit
def _raise(a, peak, total):
    """The exponentials of a tile under the new peak, that peak, and the old total rescaled to it."""
    higher = tl.maximum(peak, tl.max(a, 0, keep_dims=True))
    shift = tl.where(higher == float("-inf"), 0.0, higher)  # a later row may still be finite
    return tl.exp(a - shift), higher, total * tl.exp(peak - shift)


@triton.jit
def _gather(
    x, y, base, first, last, kept, peak, total, WIDTH: tl.constexpr, ROWS: tl.constexpr, BACKWARD: tl.constexpr
):
    for at in range(first, last, ROWS):
        places, real = _tile(base, at, kept, WIDTH, ROWS)
        a, b = _read(x, y, places, real, BACKWARD)
        if BACKWARD:
            terms = a * b
        else:
            terms, peak, total = _raise(a, peak, total)
        total += tl.sum(terms, 0, keep_dims=True)
    return peak, total


@triton.jit
def _write(
    x, y, out, base, first, last, kept, length, peak, total,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    for at in range(first, last, ROWS):
        places, real = _tile(base, at, kept, WIDTH, ROWS)
        a, b = _read(x, y, places, real, BACKWARD)
        result = b * (a - total) if BACKWARD else tl.exp(a - peak) * (1 / total)
        _, owned = _tile(base, at, length, WIDTH, ROWS)
        tl.store(out + places, tl.where(real, result, 0.0).to(out.dtype.element_ty), owned)


@jit
def _whole(
    x, y, out, offsets, rows, segments, max_length, chunk,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    lanes = program * LANES + tl.arange(0, LANES)[None, :]
    if WIDTH % LANES == 0:  # all lanes share a segment, so its bounds are scalars
        start, length = bounds(offsets, program // (WIDTH // LANES), rows)
        length = tl.where(length <= chunk, length, 0)
        longest = length
    else:
        start, length = bounds(offsets, tl.minimum(lanes // WIDTH, segments - 1), rows)
        length = tl.where((length <= chunk) & (lanes // WIDTH < segments), length, 0)
        longest = tl.max(length)
    base, kept, first = start * WIDTH + lanes % WIDTH, tl.minimum(length, max_length), tl.full([], ROWS, tl.int64)
    if longest > 0:
        places, real = _tile(base, 0, kept, WIDTH, ROWS)
        a, b = _read(x, y, places, real, BACKWARD)
        early_peak, total = tl.full([1, LANES], float("-inf"), tl.float32), tl.zeros([1, LANES], tl.float32)
        if BACKWARD:
            terms = a * b
        else:
            terms, early_peak, total = _raise(a, early_peak, total)
        total = tl.sum(terms, 0, keep_dims=True)
        last = tl.minimum(longest, max_length)
        peak, total = _gather(x, y, base, first, last, kept, early_peak, total, WIDTH, ROWS // 2, BACKWARD)
        result = b * (a - total) if BACKWARD else terms * (tl.exp(early_peak - peak) / total)
        _, owned = _tile(base, 0, length, WIDTH, ROWS)
        tl.store(out + places, tl.where(real, result, 0.0).to(out.dtype.element_ty), owned)
        _write(x, y, out, base, first, longest, kept, length, peak, total, WIDTH, ROWS // 2, BACKWARD)


@jit
def _split(
    x, y, out, offsets, peaks, totals, rows, segments, max_length, chunk, steps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, BACKWARD: tl.constexpr, WRITE: tl.constexpr,
):  # fmt: skip
    """Slot s belongs to the segment that holds row s × chunk. A segment's first slot also takes the rows before it."""
    program = tl.program_id(0).to(tl.int64)
    if WRITE:  # begin with the rows that were read last, and are still in the cache
        program = tl.num_programs(0) - 1 - program
    slot = program // tl.cdiv(WIDTH, LANES)
    columns = program % tl.cdiv(WIDTH, LANES) * LANES + tl.arange(0, LANES)[None, :]
    start, length = bounds(offsets, search(offsets, slot * chunk, segments, steps, 0), rows)
    if length > chunk:
        first_slot, inside = tl.cdiv(start, chunk), columns < WIDTH
        first = tl.where(slot <= first_slot, 0, slot * chunk - start)
        last = tl.minimum((slot + 1) * chunk - start, length)
        base, owned = start * WIDTH + columns, tl.where(inside, last, 0)
        kept = tl.minimum(owned, max_length)
        peak, total = tl.full([1, LANES], float("-inf"), tl.float32), tl.zeros([1, LANES], tl.float32)
        if WRITE:
            end_slot = tl.cdiv(start + length, chunk)
            for at in range(first_slot, end_slot, ROWS // 4):
                places, real = _tile(columns, at, tl.where(inside, end_slot, 0), WIDTH, ROWS // 4)
                terms = tl.load(totals + places, real, 0.0)
                if not BACKWARD:
                    weights, peak, total = _raise(tl.load(peaks + places, real, float("-inf")), peak, total)
                    terms *= weights
                total += tl.sum(terms, 0, keep_dims=True)
            _write(x, y, out, base, first, last, kept, owned, peak, total, WIDTH, ROWS, BACKWARD)
        else:
            last = tl.minimum(last, max_length)
            peak, total = _gather(x, y, base, first, last, kept, peak, total, WIDTH, ROWS, BACKWARD)
            tl.store(peaks + slot * WIDTH + columns, peak, inside)
            tl.store(totals + slot * WIDTH + columns, total, inside)


def _run(x: Tensor, y: Tensor, offsets: Tensor, max_length: int | None, backward: bool) -> Tensor:
    out = x.new_empty(x.shape)
    (rows, width), segments = x.shape, len(offsets) - 1
    if not (out.numel() and segments):
        return out
    # Every program of a split segment merges all its slots, which with this chunk is cheaper than the program's rows.
    chunk = max(SHORTEST_CHUNK, power_of_2(2 * math.isqrt(rows)))
    splits = (known_longest(offsets, rows) or rows) > chunk
    tensors = x, y, out, offsets.contiguous()
    sizes = rows, segments, rows if max_length is None else min(rows, max_length), chunk if splits else rows

    # Half again the mean length holds most segments. 32 lanes fill a memory transaction. A thread has 32 values.
    down = min(256, max(16, power_of_2(3 * rows // (2 * segments))))
    lanes = min(max(32, 2048 // down), 4 * power_of_2(width))
    grid = (cdiv(segments * width, lanes),)
    _whole[grid](*tensors, *sizes, width, down, lanes, backward, num_warps=max(1, down * lanes // 1024))
    if splits:
        lanes, slots, steps = min(32, power_of_2(width)), cdiv(rows, chunk), segments.bit_length()
        partial = [x.new_empty(slots, width, dtype=torch.float32) for _ in range(2)]
        for write in (False, True):
            tile = min(512, 4096 // lanes), lanes
            _split[(slots * cdiv(width, lanes),)](*tensors, *partial, *sizes, steps, width, *tile, backward, write)
    return out


def jagged_softmax(values: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    values = values.contiguous()
    return _run(values, values, offsets, max_length, backward=False)


def jagged_softmax_backward(grad: Tensor, weights: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    return _run(grad.contiguous(), weights.contiguous(), offsets, max_length, backward=True)
