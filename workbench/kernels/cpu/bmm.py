"""Matmuls for each segment. Blocks of rows are staged as float32, padded to whole vectors, and then multiplied
with the sums held in registers."""

from numpy import int64, ndarray
from torch import Tensor

from workbench.kernels.cpu.launch import bounds, compute, helper, kernel
from workbench.kernels.cpu.simd import LANES, broadcast, fma, get, load, prefetch, put, splat, store

BLOCK = 48  # rows, so that a staged block stays in the nearest cache
_ONE = int64(1)  # Numba would compile a function again for a literal 1


@helper
def _padded(width: int) -> int:
    return (width + LANES - 1) // LANES * LANES


@helper
def _stage(source: ndarray, at: int, rows: int, width: int, staged: ndarray, stride: int) -> None:
    for row in range(rows):
        for c in range(0, width, LANES):
            put(staged, row * stride + c, load(source, at + row * width + c, width - c, 0))
            prefetch(source, at + (row + rows) * width + c)


@helper
def _drain(sums: ndarray, rows: int, width: int, out: ndarray, at: int) -> None:
    """Write the sums out, and clear them for the next matmul."""
    for row in range(rows):
        for c in range(0, width, LANES):
            store(out, at + row * width + c, width - c, get(sums, row * _padded(width) + c))
            put(sums, row * _padded(width) + c, splat(0))


@kernel
def _accumulate(sums: ndarray, a: ndarray, b: ndarray, rows: int, depth: int, n: int, down: int, along: int) -> None:
    """sums[i, :] += Σ a[i × down + k × along] b[k, :], where sums and b have rows of `n`, a multiple of the lanes."""
    tiled = rows - rows % 4
    for i in range(0, tiled, 4):
        for c in range(0, n, LANES):
            s0 = s1 = s2 = s3 = splat(0)
            for k in range(depth):
                shared, at = get(b, k * n + c), i * down + k * along
                s0, s1 = fma(broadcast(a, at), shared, s0), fma(broadcast(a, at + down), shared, s1)
                s2, s3 = fma(broadcast(a, at + 2 * down), shared, s2), fma(broadcast(a, at + 3 * down), shared, s3)
            at = i * n + c
            put(sums, at, get(sums, at) + s0)
            put(sums, at + n, get(sums, at + n) + s1)
            put(sums, at + 2 * n, get(sums, at + 2 * n) + s2)
            put(sums, at + 3 * n, get(sums, at + 3 * n) + s3)
    for i in range(tiled, rows):
        for c in range(0, n, LANES):
            s0 = splat(0)
            for k in range(depth):
                s0 = fma(broadcast(a, i * down + k * along), get(b, k * n + c), s0)
            put(sums, i * n + c, get(sums, i * n + c) + s0)


@kernel
def _jagged_jagged(
    first: int, last: int, edges: ndarray, x: ndarray, y: ndarray, out: ndarray, a: ndarray, b: ndarray, sums: ndarray,
    m: int, n: int, max_length: int,
) -> None:  # fmt: skip
    for segment in range(first, last):
        start, end, _ = bounds(edges, segment, len(x) // m, max_length)
        for row in range(start, end, BLOCK):
            rows = min(BLOCK, end - row)
            _stage(x, row * m, _ONE, rows * m, a, _ONE)
            _stage(y, row * n, rows, n, b, _padded(n))
            _accumulate(sums, a, b, m, rows, _padded(n), _ONE, m)
        _drain(sums, m, n, out, segment * m * n)


@kernel
def _jagged_dense(
    first: int, last: int, edges: ndarray, x: ndarray, dense: ndarray, out: ndarray,
    a: ndarray, b: ndarray, sums: ndarray, m: int, n: int, max_length: int,
) -> None:  # fmt: skip
    for segment in range(first, last):
        start, end, stop = bounds(edges, segment, len(out) // n, max_length)
        _stage(dense, segment * m * n, m, n, b, _padded(n))
        for row in range(start, end, BLOCK):
            rows = min(BLOCK, end - row)
            _stage(x, row * m, _ONE, rows * m, a, _ONE)
            _accumulate(sums, a, b, rows, m, _padded(n), m, _ONE)
            _drain(sums, rows, n, out, row * n)
        for at in range(end * n, stop * n):
            out[at] = 0


def jagged_jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    (rows, m), n = x.shape, y.shape[1]
    scratch = [BLOCK * m + LANES, BLOCK * (n + LANES), m * (n + LANES)]
    kept = rows if max_length is None else max_length
    return compute(_jagged_jagged, [x, y], (len(offsets) - 1, m, n), offsets, scratch, m, n, kept)


def jagged_dense_bmm(x: Tensor, dense: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    (rows, m), n = x.shape, dense.shape[2]
    scratch = [BLOCK * m + LANES, m * (n + LANES), BLOCK * (n + LANES)]
    kept = rows if max_length is None else max_length
    return compute(_jagged_dense, [x, dense], (rows, n), offsets, scratch, m, n, kept)
