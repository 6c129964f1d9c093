"""Padding and unpadding. They only move bytes, so one compilation serves every dtype."""

import torch
from torch import Tensor

from workbench.errors import BadArgument
from workbench.kernels.cpu.launch import Job, allocate, launch
from workbench.runtime.kernels import language as k
from workbench.runtime.kernels.compiling import Kernel
from workbench.runtime.kernels.language import CACHE_LINE, INT8, Value
from workbench.runtime.kernels.steps import read

_ZEROS = torch.zeros(CACHE_LINE, dtype=torch.uint8, device="cpu")


def jagged_to_padded_dense(values: Tensor, offsets: Tensor, max_length: int, padding_value: float = 0.0) -> Tensor:
    rows, width = values.shape
    out = allocate(values.dtype, len(offsets) - 1, max_length, width)
    filler = torch.full((CACHE_LINE // values.itemsize,), padding_value, dtype=values.dtype, device="cpu")
    inputs, sizes = (values, filler), (max_length, width * values.itemsize)
    return launch(Kernel(_move, 1, (True,)), inputs, out, offsets, rows, max_length, sizes, by_rows=False)


def dense_to_jagged(dense: Tensor, offsets: Tensor, rows: int) -> Tensor:
    segments, length, width = dense.shape
    if segments != len(offsets) - 1:  # a call through `torch.ops` has had no other check
        raise BadArgument(f"dense has {segments} segments, but offsets mark {len(offsets) - 1}.")
    out, sizes = allocate(dense.dtype, rows, width), (length, width * dense.itemsize)
    return launch(Kernel(_move, 1, (False,)), (dense, _ZEROS), out, offsets, rows, length, sizes)


def _move(address: Value, pads: bool) -> None:
    job = read(Job, address)
    length, row_size = job.m, job.n
    for number, start, end, stop in job.segments():
        jagged, dense, size = start * row_size, number * length * row_size, (end - start) * row_size
        source, target = job.first + (jagged if pads else dense), job.out + (dense if pads else jagged)
        _copy(target, source, size)
        with k.when((rest := (length if pads else stop - start) * row_size - size) > 0):
            _copy(target + size, job.second, rest, repeats=True)


def _copy(target: Value, source: Value, size: Value, repeats: bool = False) -> None:
    """In the largest pieces that fit, of which the last overlaps the one before. A source that repeats is one piece."""
    for piece in (2**power for power in range(CACHE_LINE.bit_length())):
        with k.when((size >= piece) & (size < 2 * piece) if piece < CACHE_LINE else size >= piece):
            kind, last = k.vector(INT8, piece), size - piece
            for offset in k.loop(0, last, piece):
                k.store(target + offset, k.load(source if repeats else source + offset, kind))
            k.store(target + last, k.load(source if repeats else source + last, kind))
