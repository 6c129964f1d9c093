"""What each operator means, in plain PyTorch, one segment at a time. Autograd differentiates these by itself."""

import math

import torch
from torch import Tensor


def jagged_softmax(values: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    parts = [_resized(part[:max_length].softmax(0), len(part)) for part in _segments(values, offsets)]
    return torch.cat([values[:0], *parts]).to(values.dtype)


def jagged_softmax_backward(grad: Tensor, weights: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    parts = []
    for g, w in zip(_segments(grad, offsets), _segments(weights, offsets), strict=True):
        centred = g[:max_length] - (g * w)[:max_length].sum(0)
        parts.append(_resized(w[:max_length] * centred, len(w)))
    return torch.cat([grad[:0], *parts]).to(grad.dtype)


def jagged_to_padded_dense(values: Tensor, offsets: Tensor, max_length: int, padding_value: float = 0.0) -> Tensor:
    parts = [_resized(part, max_length, padding_value)[None] for part in _segments(values, offsets)]
    return torch.cat([values[:0].view(0, max_length, *values.shape[1:]), *parts]).to(values.dtype)


def dense_to_jagged(dense: Tensor, offsets: Tensor, rows: int | None = None) -> Tensor:
    parts = [_resized(part, length) for part, length in zip(dense, offsets.diff().tolist(), strict=True)]
    return torch.cat([dense[:0].flatten(0, 1), *parts])


def jagged_jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    pairs = zip(_segments(x, offsets), _segments(y, offsets), strict=True)
    parts = [(a[:max_length].T @ b[:max_length])[None] for a, b in pairs]
    return torch.cat([x[:0, :, None] * y[:0, None], *parts]).to(x.dtype)


def jagged_dense_bmm(x: Tensor, dense: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    """Each segment times its own matrix, which is what the gradients of `jagged_jagged_bmm` are."""
    pairs = zip(_segments(x, offsets), _widened(dense), strict=True)
    parts = [_resized(part[:max_length] @ matrix, len(part)) for part, matrix in pairs]
    return torch.cat([x.new_empty(0, dense.shape[2]), *parts]).to(x.dtype)


def jagged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool = False, scale: float | None = None
) -> Tensor:
    parts = []
    for queries, keys, values in zip(*(_segments(x, offsets) for x in (q, k, v)), strict=True):
        scores = torch.einsum("ihd,jhd->hij", queries, keys) * (q.shape[2] ** -0.5 if scale is None else scale)
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        parts.append(torch.einsum("hij,jhd->ihd", scores.softmax(2), values))
    return torch.cat([v[:0], *parts]).to(v.dtype)


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def _segments(values: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    return _widened(values).split(offsets.diff().tolist()) if len(offsets) > 1 else ()


def _resized(part: Tensor, length: int, fill: float = 0.0) -> Tensor:
    return torch.cat([part[:length], part.new_full((max(0, length - len(part)), *part.shape[1:]), fill)])
