"""Matmuls for each segment. Blocks of rows are staged as float32, padded to whole vectors, and then multiplied
with the sums held in registers."""

from collections.abc import Iterator

from torch import Tensor

from workbench.kernels.cpu.arrays import MOST_LANES, Array, padded, vectors
from workbench.kernels.cpu.launch import Job, allocate, dtype_of, launch
from workbench.runtime.kernels import language as k
from workbench.runtime.kernels.compiling import Kernel
from workbench.runtime.kernels.language import FLOAT, Value, Variable, loop
from workbench.runtime.kernels.steps import read

BLOCK = 48  # rows, so that a staged block stays in the nearest cache
_TILE_ROWS, _TILE_VECTORS = 4, 2


def jagged_jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    (rows, m), n = x.shape, y.shape[-1]
    kernel, out = Kernel(_jagged_jagged, 1, (dtype_of(x, y, (rows, n)),)), allocate(x.dtype, len(offsets) - 1, m, n)
    return launch(kernel, (x, y), out, offsets, rows, max_length, (m, n), _scratch_values(m, n))


def jagged_dense_bmm(x: Tensor, dense: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    (rows, m), n = x.shape, dense.shape[-1]
    kernel, out = Kernel(_jagged_dense, 1, (dtype_of(x, dense, (len(offsets) - 1, m, n)),)), allocate(x.dtype, rows, n)
    return launch(kernel, (x, dense), out, offsets, rows, max_length, (m, n), _scratch_values(m, n))


def _scratch_values(m: int, n: int) -> int:
    return BLOCK * m + (BLOCK + m) * (n + MOST_LANES)


def _scratch(job: Job) -> tuple[Array, Array, Array]:
    """A block of rows of `m` values, a block of padded rows of `n`, and `m` such rows."""
    narrow = Array(job.own_scratch())
    wide = Array(narrow.at(BLOCK * job.m))
    return narrow, wide, Array(wide.at(BLOCK * padded(job.n)))


def _jagged_jagged(address: Value, dtype: str) -> None:
    job = read(Job, address)
    (x, y, out), m, n = (Array(tensor, dtype) for tensor in (job.first, job.second, job.out)), job.m, job.n
    x_block, y_block, sums = _scratch(job)
    for segment in job.segments():
        for row in loop(segment.start, segment.end, BLOCK):
            rows = k.minimum(segment.end - row, BLOCK)
            _stage(x, row * m, 1, rows * m, x_block)
            _stage(y, row * n, rows, n, y_block)
            _accumulate(sums, x_block, (1, m), y_block, m, rows, padded(n))
        _drain(sums, m, n, out, segment.number * m * n)


def _jagged_dense(address: Value, dtype: str) -> None:
    job = read(Job, address)
    (x, dense, out), m, n = (Array(tensor, dtype) for tensor in (job.first, job.second, job.out)), job.m, job.n
    x_block, sums, matrix = _scratch(job)
    for segment in job.segments():
        _stage(dense, segment.number * m * n, m, n, matrix)
        for row in loop(segment.start, segment.end, BLOCK):
            rows = k.minimum(segment.end - row, BLOCK)
            _stage(x, row * m, 1, rows * m, x_block)
            _accumulate(sums, x_block, (m, 1), matrix, rows, m, padded(n))
            _drain(sums, rows, n, out, row * n)
        out.clear(segment.end * n, segment.stop * n)


def _stage(source: Array, start: Value, rows: Value | int, width: Value, staged: Array) -> None:
    for row in loop(0, rows):
        for column, count in vectors(width):
            place = start + row * width + column
            staged[row * padded(width) + column] = source.load(place, count)
            k.prefetch(source.at(place + rows * width))


def _drain(sums: Array, rows: Value, width: Value, out: Array, start: Value) -> None:
    """Write the sums out, and clear them for the next matmul."""
    for row in loop(0, rows):
        for column, count in vectors(width):
            out.store(start + row * width + column, sums[row * padded(width) + column], count)
            sums[row * padded(width) + column] = k.constant(0.0)


def _accumulate(
    sums: Array, a: Array, strides: tuple[Value | int, Value | int], b: Array, rows: Value, depth: Value, width: Value
) -> None:
    """Add the product of `a`, which is (rows, depth) with these strides, and `b`, which is (depth, width)."""
    lanes = k.target().lanes
    for top, height in _tiles(rows, _TILE_ROWS, 1):
        for left, breadth in _tiles(width, _TILE_VECTORS * lanes, lanes):
            columns = range(0, breadth, lanes)
            totals = {(row, column): Variable(k.constant(0.0)) for row in range(height) for column in columns}
            for index in loop(0, depth):
                shared = {column: b[index * width + left + column] for column in columns}
                for (row, column), total in totals.items():
                    factor = k.load(a.at((top + row) * strides[0] + index * strides[1]), FLOAT)
                    total.set(k.fma(factor, shared[column], total))
            for (row, column), total in totals.items():
                sums[(top + row) * width + left + column] += total


def _tiles(count: Value, large: int, small: int) -> Iterator[tuple[Value, int]]:
    """A loop over each tile's start and size: large ones while they fit, and then small ones."""
    for start in loop(0, count - count % large, large):
        yield start, large
    for start in loop(count - count % large, count, small):
        yield start, small
