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

from workbench.runtime.ops import Attention

TILE = 64  # query rows in an entry of the tile table
_LOG2_E = tl.constexpr(math.log2(math.e))  # the kernel's exponentials are base 2


@triton.jit
def _attention(
    queries,
    keys,
    values,
    out,
    bias,
    buckets,
    to_positions,
    from_positions,
    tiles,
    columns,
    scale,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    REACH: tl.constexpr,
    BUCKETS: tl.constexpr,
    LANES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """QUERIES of a tile, for one head, against the keys of its segment, with a running softmax.

    GROUP query heads share a key head. WINDOW is -1 where there is none. REACH, if not -1, is that of `bias`; or with
    BUCKETS, that of `buckets`, which pick from each query's and each key's (heads, BUCKETS) scores for positions.
    """
    tile, head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    start = tl.load(tile).to(tl.int64)
    length = tl.load(tile + 1).to(tl.int32)
    first = tl.load(tile + 2).to(tl.int32) + tl.program_id(2) * QUERIES
    if first < length:
        lanes = tl.arange(0, LANES)[None, :]
        own = first + tl.arange(0, QUERIES)
        real_queries = (own[:, None] < length) & (lanes < HEAD)
        q = tl.load(queries + (start + own[:, None]) * Q_STRIDE + head * HEAD + lanes, real_queries, 0.0)
        low, high = 0, length
        if CAUSAL:
            high = tl.minimum(high, first + QUERIES)
        if WINDOW >= 0:  # holes only lengthen distances, so these bounds hold with them too
            low, high = tl.maximum(0, first - WINDOW), tl.minimum(high, first + QUERIES + WINDOW)
        if WINDOW >= 0 or REACH >= 0:
            own_columns = tl.load(columns + start + own, own < length, 0).to(tl.int32)

        peak = tl.full([QUERIES], float("-inf"), tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, LANES], tl.float32)
        for block in range(low, high, KEYS):
            others = block + tl.arange(0, KEYS)
            real_keys = (others[:, None] < length) & (lanes < HEAD)
            rows, cells = start + others[:, None], head // GROUP * HEAD + lanes
            k = tl.load(keys + rows * K_STRIDE + cells, real_keys, 0.0)
            v = tl.load(values + rows * V_STRIDE + cells, real_keys, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * (scale * _LOG2_E)
            seen = others[None, :] < length
            if CAUSAL:
                seen = seen & (others[None, :] <= own[:, None])
            if WINDOW >= 0 or REACH >= 0:
                distances = tl.load(columns + start + others, others < length, 0).to(tl.int32)[None, :]
                distances = distances - own_columns[:, None]
                if WINDOW >= 0:
                    seen = seen & (tl.abs(distances) <= WINDOW)
                if REACH >= 0:
                    entries = REACH + tl.minimum(tl.maximum(distances, -REACH), REACH)
                    if BUCKETS:
                        picked, first_row = tl.load(buckets + entries).to(tl.int32), (start * HEADS + head) * BUCKETS
                        real, step = seen & (own[:, None] < length), HEADS * BUCKETS
                        terms = tl.load(to_positions + first_row + (own[:, None] * step + picked), real, 0.0)
                        more = tl.load(from_positions + first_row + (others[None, :] * step + picked), real, 0.0)
                        scores += (terms.to(tl.float32) + more.to(tl.float32)) * (scale * _LOG2_E)
                    else:
                        scores += tl.load(bias + head * (2 * REACH + 1) + entries).to(tl.float32) * _LOG2_E
            scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # a window may hide a whole block
            weights = tl.exp2(scores - shift[:, None])
            decay = tl.exp2(peak - shift)
            total = total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision=PRECISION)
            peak = new_peak

        target = out + ((start + own[:, None]) * HEADS + head) * HEAD + lanes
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


def attention_settings(q: Tensor, k: Tensor, v: Tensor, spec: Attention, major: int) -> dict[str, int | str]:
    """The kernel's constants, for a GPU of that major compute capability.

    The blocks are the largest that spill no registers under Triton 3.6 and 3.9, and fit the least shared memory of
    each generation.
    """
    _, heads, head = q.shape
    lanes = max(16, triton.next_power_of_2(head))  # tl.dot needs 16
    is_half, is_narrow = q.dtype.itemsize == 2, lanes <= 64
    queries, keys, warps, stages = TILE, 16, 4, 2
    if major < 8:  # tl.dot has no tensor cores there
        warps = 8
    elif spec.relative:
        queries, stages = 16 if major == 9 else 32, 1
    elif is_half:
        keys = 64 if is_narrow or (major == 9 and not spec.by_distance) else 32
        if spec.bias is not None and major != 9:  # a block of the bias takes registers too
            keys //= 2
        stages = 3 if is_narrow and spec.bias is None else 2
    elif not is_narrow:
        queries = 16
    by_distance = spec.relative.buckets if spec.relative else spec.bias
    return {
        "Q_STRIDE": q.stride(0),
        "K_STRIDE": k.stride(0),
        "V_STRIDE": v.stride(0),
        "HEADS": heads,
        "GROUP": heads // k.shape[1],
        "HEAD": head,
        "CAUSAL": spec.causal,
        "WINDOW": -1 if spec.window is None else spec.window,
        "REACH": -1 if by_distance is None else by_distance.shape[-1] // 2,
        "BUCKETS": spec.relative.keys.shape[1] if spec.relative else 0,
        "LANES": lanes,
        "QUERIES": queries,
        "KEYS": keys,
        "PRECISION": "ieee" if is_half or major < 8 else "tf32x3",  # three matmuls on tensor cores give float32's
        "num_warps": warps,
        "num_stages": stages,
    }


def major_capability(device: torch.device) -> int:
    """Triton's interpreter, on a CPU, stands in for Ampere."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 8


class Tiles:
    """Self-attention within each segment: the Triton version of `torch_ops.Segments`.

    `table` is a `tile_table`. It may end in rows of zeros, which do nothing. Tokens in no segment are left unwritten.
    `columns`, each token's column in its padded row, is needed for all that goes by distance.
    """

    def __init__(self, table: Tensor, columns: Tensor | None = None) -> None:
        self._table, self._columns = table, columns

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spec: Attention) -> Tensor:
        """(tokens, heads, head) in and out; `k` and `v` may have fewer heads."""
        q, k, v = (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in (q, k, v))
        assert self._columns is not None or not spec.by_distance
        out, scale = q.new_empty(q.shape), q.shape[2] ** -0.5 if spec.scale is None else float(spec.scale)
        bias = q if spec.bias is None else spec.bias.contiguous()  # what is absent is never read
        columns = self._table if self._columns is None else self._columns
        relative = [columns, q, q]
        if embeddings := spec.relative:
            assert spec.bias is None
            relative = [embeddings.buckets, _by_head(q, embeddings.keys), _by_head(k, embeddings.queries)]
        settings = attention_settings(q, k, v, spec, major_capability(q.device))
        grid = len(self._table), q.shape[1], TILE // int(settings["QUERIES"])
        with torch.cuda.device_of(q):  # Triton launches on the current device
            _attention[grid](q, k, v, out, bias, *relative, self._table, columns, scale, **settings)
        return out


def _by_head(x: Tensor, embeddings: Tensor) -> Tensor:
    """(tokens, heads, head) times (heads, buckets, head) is a contiguous (tokens, heads, buckets)."""
    out = x.new_empty(*x.shape[:2], embeddings.shape[1])
    torch.bmm(x.detach().transpose(0, 1), embeddings.detach().mT, out=out.transpose(0, 1))
    return out


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Layer norm of `x + residual`, both contiguous (tokens, width), written over `x`."""
    with torch.cuda.device_of(x):
        _add_norm[(len(x),)](x, residual, weight, bias, eps, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return x
