"""Padding and unpadding. They only move bytes, so one compilation serves every dtype."""

import torch
from numpy import ndarray
from torch import Tensor

from workbench.kernels.cpu.launch import allocate, bounds, kernel, share_out
from workbench.kernels.cpu.simd import copy

FILLER = 1024  # values of padding that are copied at a time


@kernel
def _move(
    first: int, last: int, edges: ndarray, source: ndarray, out: ndarray, filler: ndarray,
    rows: int, length: int, row_bytes: int, pad: bool,
) -> None:  # fmt: skip
    for segment in range(first, last):
        start, end, stop = bounds(edges, segment, rows, length)
        jagged, dense, size = start * row_bytes, segment * length * row_bytes, (end - start) * row_bytes
        to, limit = (dense, dense + length * row_bytes) if pad else (jagged, stop * row_bytes)
        copy(out, to, source, jagged if pad else dense, size)
        for at in range(to + size, limit, len(filler)):
            copy(out, at, filler, 0, min(len(filler), limit - at))


def _run(source: Tensor, out: Tensor, offsets: Tensor, fill: float) -> Tensor:
    if out.numel():
        pad = out.ndim == 3
        jagged, dense = (source, out) if pad else (out, source)
        filler = torch.tensor(fill, dtype=out.dtype, device="cpu").expand(FILLER)
        arrays = [_bytes(x) for x in (source, out, filler)]
        sizes = len(jagged), dense.shape[1], out.shape[-1] * out.itemsize
        share_out(lambda *share: _move(*share, *arrays, *sizes, pad), offsets, 2 * out.numel(), even=pad)
    return out


def _bytes(tensor: Tensor) -> ndarray:
    plain = tensor.detach().contiguous()
    return (plain.view(torch.int16) if plain.itemsize == 2 else plain).numpy().ravel().view("uint8")


def jagged_to_padded_dense(values: Tensor, offsets: Tensor, max_length: int, padding_value: float = 0.0) -> Tensor:
    return _run(values, allocate(values.dtype, len(offsets) - 1, max_length, values.shape[1]), offsets, padding_value)


def dense_to_jagged(dense: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return _run(dense, allocate(dense.dtype, rows, dense.shape[2]), offsets, 0)
