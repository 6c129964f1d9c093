"""Triton kernels for packed tokens. They accumulate in float32, and their grids suit capture in a CUDA graph."""

# A kernel's arguments are Triton's pointers and scalars, which have no Python type.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 64  # query rows for each program


@triton.jit
def _attention(
    qkv,
    tiles,
    out,
    scale,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One tile of queries, for one head, against every key of its segment, with a running softmax."""
    tile = tiles + 3 * tl.program_id(0)
    start = tl.load(tile).to(tl.int64)
    length = tl.load(tile + 1).to(tl.int32)
    first = tl.load(tile + 2).to(tl.int32)
    if first < length:
        columns = tl.arange(0, COLUMNS)[None, :]
        segment = qkv + start * (3 * WIDTH) + tl.program_id(1) * HEAD
        queries = first + tl.arange(0, QUERIES)[:, None]
        real_queries = (queries < length) & (columns < HEAD)
        q = tl.load(segment + queries * (3 * WIDTH) + columns, real_queries, 0.0)

        peak = tl.full([QUERIES], float("-inf"), tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, COLUMNS], tl.float32)
        for block in range(0, length, KEYS):
            keys = block + tl.arange(0, KEYS)
            real_keys = (keys[:, None] < length) & (columns < HEAD)
            rows = segment + keys[:, None] * (3 * WIDTH) + columns
            k = tl.load(rows + WIDTH, real_keys, 0.0)
            v = tl.load(rows + 2 * WIDTH, real_keys, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            scores = tl.where(keys[None, :] < length, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
            peak = new_peak

        target = out + start * WIDTH + tl.program_id(1) * HEAD + queries * WIDTH + columns
        tl.store(target, (mixed / total[:, None]).to(out.dtype.element_ty), real_queries)


@triton.jit
def _add_norm(x, residual, weight, bias, eps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """One token: the sum, its mean and its variance, from one read."""
    columns = tl.arange(0, COLUMNS)
    real = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    summed = tl.load(x + row, real, 0.0).to(tl.float32) + tl.load(residual + row, real, 0.0).to(tl.float32)
    centred = tl.where(real, summed - tl.sum(summed) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    scaled = normed * tl.load(weight + columns, real).to(tl.float32) + tl.load(bias + columns, real).to(tl.float32)
    tl.store(x + row, scaled.to(x.dtype.element_ty), real)


def tile_table(lengths: np.ndarray) -> np.ndarray:
    """(tiles, 3): for each tile of queries, its segment's first token, that segment's length, and its place in it."""
    counts = -(-lengths // TILE)
    table = np.array([lengths.cumsum() - lengths, lengths, counts.cumsum() - counts]).T.repeat(counts, axis=0)
    table[:, 2] = (np.arange(len(table)) - table[:, 2]) * TILE
    return table


def attention_settings(width: int, heads: int, dtype: torch.dtype) -> dict[str, int]:
    """Block sizes that fit the 64 KiB of shared memory on a T4, for heads up to 128 wide."""
    columns = max(16, triton.next_power_of_2(width // heads))  # tl.dot needs 16
    small = dtype.itemsize * columns <= 128
    return {
        "WIDTH": width,
        "HEAD": width // heads,
        "COLUMNS": columns,
        "QUERIES": TILE,
        "KEYS": 64 if small else 16,
        "num_warps": 4,
        "num_stages": 3 if small and dtype.itemsize == 2 else 2,
    }


def attention(qkv: Tensor, tiles: Tensor, heads: int) -> Tensor:
    """Self-attention within each segment: (tokens, 3 × width) becomes (tokens, width).

    `tiles` is a `tile_table`. It may end in rows of zeros, which do nothing. Tokens in no segment are left unwritten.
    """
    width = qkv.shape[1] // 3
    out = qkv.new_empty(len(qkv), width)
    scale = math.log2(math.e) / math.sqrt(width // heads)  # the kernel's exponentials are base 2
    _attention[len(tiles), heads](qkv, tiles, out, scale, **attention_settings(width, heads, qkv.dtype))
    return out


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Layer norm of `x + residual`, both contiguous (tokens, width), written over `x`."""
    _add_norm[(len(x),)](x, residual, weight, bias, eps, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return x
