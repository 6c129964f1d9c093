"""Matmuls for each segment, summed in float32 and without TF32."""

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.cuda.segments import bounds, cdiv, jit, power_of_2, search

ROWS = 64


@triton.jit
def _block(matrix, down, height, across, WIDTH: tl.constexpr):
    return tl.load(matrix + down[:, None] * WIDTH + across, (down[:, None] < height) & (across < WIDTH), 0.0)


@jit
def _jagged_jagged(
    x, y, out, offsets, rows, max_length,
    M: tl.constexpr, N: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One (DOWN, ACROSS) tile of one segment's xᵀy."""
    program = tl.program_id(0).to(tl.int64)
    across = program % tl.cdiv(N, ACROSS) * ACROSS + tl.arange(0, ACROSS)[None, :]
    down = program // tl.cdiv(N, ACROSS) % tl.cdiv(M, DOWN) * DOWN + tl.arange(0, DOWN)
    segment = program // (tl.cdiv(N, ACROSS) * tl.cdiv(M, DOWN))
    start, length = bounds(offsets, segment, rows)
    kept = tl.minimum(length, max_length)
    # tl.dot needs 16 rows. For pooling's one, each thread keeps sums of its own until the end.
    sums = tl.zeros([ROWS if DOWN == 1 else DOWN, ACROSS], tl.float32)
    for at in range(0, kept, ROWS):
        a = _block(x + start * M, at + tl.arange(0, ROWS).to(tl.int64), kept, down[None, :], M)
        b = _block(y + start * N, at + tl.arange(0, ROWS).to(tl.int64), kept, across, N)
        if DOWN == 1:
            sums += a.to(tl.float32) * b.to(tl.float32)
        else:
            sums = tl.dot(tl.trans(a), b, sums, input_precision="ieee")
    result = tl.sum(sums, 0, keep_dims=True) if DOWN == 1 else sums
    places = out + (segment * M + down[:, None]) * N + across
    tl.store(places, result.to(out.dtype.element_ty), (down[:, None] < M) & (across < N))


@jit
def _jagged_dense(
    x, dense, out, offsets, rows, segments, max_length, steps,
    M: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One (ROWS, ACROSS) tile of one segment times its matrix. Tiles are numbered as in `tile_table`."""
    program = tl.program_id(0).to(tl.int64)
    tile = program // tl.cdiv(N, ACROSS)
    across = program % tl.cdiv(N, ACROSS) * ACROSS + tl.arange(0, ACROSS)[None, :]
    segment = search(offsets, tile, segments, steps, ROWS)
    start, length = bounds(offsets, segment, rows)
    first = tl.maximum(tile - start // ROWS - segment, 0) * ROWS
    if first < length:
        down, kept = first + tl.arange(0, ROWS), tl.minimum(length, max_length)
        sums = tl.zeros([ROWS, ACROSS], tl.float32)
        for at in range(0, M, DEPTH):
            inner = at + tl.arange(0, DEPTH).to(tl.int64)
            a = _block(x + start * M, down, kept, inner[None, :], M)
            b = _block(dense + segment * M * N, inner, M, across, N)
            sums = tl.dot(a, b, sums, input_precision="ieee")
        result = tl.where(down[:, None] < kept, sums, 0.0).to(out.dtype.element_ty)
        tl.store(out + (start + down[:, None]) * N + across, result, (down[:, None] < length) & (across < N))


def _side(size: int, most: int) -> int:
    return min(most, max(16, power_of_2(size)))


def jagged_jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    (rows, m), n, segments = x.shape, y.shape[1], len(offsets) - 1
    out = x.new_empty(segments, m, n)
    if out.numel():
        down, across = 1 if m <= 2 else _side(m, 64), _side(n, 64)
        step = _side(rows // segments, ROWS if down == 1 else 16)  # on a T4, a deeper tl.dot spills registers
        grid = (segments * cdiv(m, down) * cdiv(n, across),)
        tensors = x.contiguous(), y.contiguous(), out, offsets.contiguous()
        _jagged_jagged[grid](*tensors, rows, rows if max_length is None else max_length, m, n, down, across, step)
    return out


def jagged_dense_bmm(x: Tensor, dense: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    (rows, m), (segments, _, n) = x.shape, dense.shape
    out = x.new_empty(rows, n)
    if out.numel() and segments:
        across, step = _side(n, 64), _side(rows // segments, ROWS)
        grid = ((rows // step + segments) * cdiv(n, across),)
        tensors = x.contiguous(), dense.contiguous(), out, offsets.contiguous()
        sizes = rows, segments, rows if max_length is None else max_length, segments.bit_length()
        _jagged_dense[grid](*tensors, *sizes, m, n, 16, across, step)
    return out
