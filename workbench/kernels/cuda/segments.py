"""Finding a program's rows from the offsets, on the device. Row numbers are 64-bit, and every grid has one axis,
since the other two end at 65,535."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Sizes change from batch to batch, and Triton would compile again whenever one became 1 or a multiple of 16.
jit = triton.jit(do_not_specialize=["rows", "segments", "max_length", "chunk", "count", "blocks", "steps"])
TILES = 128  # entries of the table for each program


def cdiv(size: int, step: int) -> int:
    """Like `power_of_2`, several microseconds quicker on the host than Triton's own."""
    return -(-size // step)


def power_of_2(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


@triton.jit
def bounds(offsets, segment, rows):
    """A segment's first row and its length: within 0..rows, whatever the offsets."""
    start = tl.minimum(tl.maximum(tl.load(offsets + segment).to(tl.int64), 0), rows)
    stop = tl.minimum(tl.maximum(tl.load(offsets + segment + 1).to(tl.int64), start), rows)
    return start, stop - start


@triton.jit
def search(offsets, target, segments, steps, TILE: tl.constexpr):
    """The last segment whose first row, or with a TILE whose first tile, is not past `target`."""
    low = target * 0
    high = low + segments
    for _ in range(steps):
        middle = (low + high) // 2
        key = tl.load(offsets + middle).to(tl.int64)
        if TILE:
            key = key // TILE + middle
        low, high = tl.where(key <= target, middle, low), tl.where(key <= target, high, middle)
    return low


@jit
def _tile_table(offsets, table, rows, segments, count, steps, TILE: tl.constexpr, TILES: tl.constexpr):
    tiles = tl.program_id(0).to(tl.int64) * TILES + tl.arange(0, TILES)
    segment = search(offsets, tiles, segments, steps, TILE)
    start, length = bounds(offsets, segment, rows)
    tl.store(table + 3 * tiles, start, tiles < count)
    tl.store(table + 3 * tiles + 1, length, tiles < count)
    tl.store(table + 3 * tiles + 2, tl.maximum(tiles - start // TILE - segment, 0) * TILE, tiles < count)


def tile_table(offsets: Tensor, rows: int, tile: int) -> Tensor:
    """(tiles, 3): for each tile of rows, its segment's first row, that segment's length, and its place in it.

    Segment s has the tiles from offsets[s] // tile + s on. That needs no running sum, and leaves each segment at most
    one tile too many, whose place is past its length.
    """
    segments = len(offsets) - 1
    count = rows // tile + segments
    table = offsets.new_empty(count, 3, dtype=torch.int64)
    steps = segments.bit_length()
    _tile_table[(cdiv(count, TILES),)](offsets.contiguous(), table, rows, segments, count, steps, tile, TILES)
    return table
