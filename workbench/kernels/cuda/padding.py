"""Padding and unpadding. A segment is contiguous in both layouts, so each is a copy of flat blocks."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from workbench.kernels.cuda.segments import bounds, cdiv, jit, power_of_2

LARGEST_BLOCK = 4096  # values
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@jit
def _move(
    source, out, offsets, rows, max_length, blocks, fill,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PAD: tl.constexpr,
):  # fmt: skip
    """One block of a segment's padded form. When unpadding, also the zeros of a segment that is longer than that."""
    program = tl.program_id(0).to(tl.int64)
    segment = program // blocks
    start, length = bounds(offsets, segment, rows)
    jagged, dense, kept = start * WIDTH, segment * max_length * WIDTH, tl.minimum(length, max_length) * WIDTH
    if PAD:
        source, out, size = source + jagged, out + dense, max_length.to(tl.int64) * WIDTH
    else:
        source, out, size = source + dense, out + jagged, length * WIDTH
    for at in range(program % blocks * BLOCK, size, blocks.to(tl.int64) * BLOCK):
        places = at + tl.arange(0, BLOCK)
        values = tl.where(places < kept, tl.load(source + places, places < kept), fill)
        tl.store(out + places, values.to(out.dtype.element_ty), places < size)


def _run(source: Tensor, out: Tensor, offsets: Tensor, fill: int) -> Tensor:
    pad, bits = out.ndim == 3, _BITS[out.itemsize]
    (rows, width), (segments, length, _) = (source.shape, out.shape) if pad else (out.shape, source.shape)
    if out.numel() and segments:
        block = min(LARGEST_BLOCK, max(128, power_of_2(length * width)))
        blocks = max(1, cdiv(length * width, block))
        tensors = source.detach().contiguous().view(bits), out.view(bits), offsets.contiguous()
        _move[(segments * blocks,)](*tensors, rows, length, blocks, fill, width, block, pad)
    return out


@functools.lru_cache(64)
def _as_bits(value: str, dtype: torch.dtype) -> int:
    """The value comes in hexadecimal, since as keys 0.0 and -0.0 are the same."""
    return int(torch.tensor(float.fromhex(value), dtype=dtype, device="cpu").view(_BITS[dtype.itemsize]))


def jagged_to_padded_dense(values: Tensor, offsets: Tensor, max_length: int, padding_value: float = 0.0) -> Tensor:
    out = values.new_empty(len(offsets) - 1, max_length, values.shape[1])
    return _run(values, out, offsets, _as_bits(float(padding_value).hex(), values.dtype))


def dense_to_jagged(dense: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return _run(dense, dense.new_empty(rows, dense.shape[2]), offsets, 0)
