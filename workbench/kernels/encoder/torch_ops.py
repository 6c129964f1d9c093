"""Operators on packed tokens in PyTorch's own terms: the CPU path, and the reference for the Triton kernels."""

import itertools
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.kernels.compiling import is_before_ampere
from workbench.runtime.ops import Attention

WIDEST_HEAD = 128  # of Triton's attention; a wider one spills registers
_WINDOWED_QUERIES = 256  # at a time, so that a window makes attention linear in the length
_Terms: TypeAlias = tuple[Tensor, Tensor | None]  # what is added to the scores; and the buckets of relative embeddings


class Segments:
    """Self-attention within each of some segments, none empty. One serves every layer, and keeps their masks.

    `columns` is each token's (tokens,) column in its padded row. Leave it out where no row has holes.
    """

    def __init__(self, lengths: Sequence[int], columns: Tensor | None = None) -> None:
        self.lengths, self._columns = lengths, columns
        self._terms: dict[tuple[object, ...], _Terms] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spec: Attention) -> Tensor:
        """(tokens, heads, head) in and out; `k` and `v` may have fewer heads.

        Neighbouring segments of one length share a call, so sorted lengths are fastest.
        """
        out = q.new_empty(q.shape)
        start = 0
        for length, run in itertools.groupby(self.lengths):
            end = start + length * len(list(run))
            parts = [x[start:end].unflatten(0, (-1, length)).transpose(1, 2) for x in (out, q, k, v)]
            is_within_window = self._columns is None and length <= (spec.window or 0) + 1
            if not spec.by_distance or (is_within_window and spec.bias is None and spec.relative is None):
                parts[0].copy_(_attend(parts[1:], None, spec))
            elif spec.window is None:
                parts[0].copy_(_attend(parts[1:], self._terms_of(spec, start, end, *parts[1:3]), spec))
            else:
                terms = self._terms_of(spec, start, end, *parts[1:3])
                for first in range(0, length, _WINDOWED_QUERIES):
                    own = slice(first, first + _WINDOWED_QUERIES)
                    near = slice(max(0, first - spec.window), own.stop + spec.window * (not spec.causal))
                    seen = [x[:, :, span] for x, span in zip(parts[1:], (own, near, near), strict=True)]
                    parts[0][:, :, own] = _attend(seen, terms[..., own, near], spec)
            start = end
        return out

    def _terms_of(self, spec: Attention, start: int, end: int, q: Tensor, k: Tensor) -> Tensor:
        key, length = (*_mask_key(spec), 0 if self._columns is None else start), q.shape[2]
        if key not in self._terms:
            if self._columns is None:  # distances are the same in every row, so the longest row's serve all
                columns = torch.arange(max(self.lengths), device=q.device)[None]
            else:
                columns = self._columns[start:end].view(-1, length)
            self._terms[key] = _score_terms(spec, columns, q.dtype)
        terms, buckets = self._terms[key]
        terms = terms[..., :length, :length]
        if buckets is None:
            return terms
        farthest = length if self._columns is None else None
        return _relative_terms(q, k, spec, buckets[..., :length, :length], farthest).add_(terms)


class PaddedSegments(Segments):
    """The same in one call, padded to the longest segment: on a GPU, a call for each length costs more."""

    def __init__(self, lengths: Sequence[int], columns: Tensor | None, device: torch.device) -> None:
        super().__init__(lengths, columns)
        sizes, steps = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
        self._real = (steps < sizes).to(device)
        self._sources = (sizes.cumsum(0) - sizes + steps.minimum(sizes - 1)).to(device)  # filler repeats the last
        self._places = (steps < sizes).flatten().nonzero()[:, 0].to(device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spec: Attention) -> Tensor:
        if (key := _mask_key(spec)) not in self._terms:
            columns = self._sources if self._columns is None else self._columns[self._sources]
            terms, buckets = _score_terms(spec, columns, q.dtype)
            self._terms[key] = terms.masked_fill(~self._real[:, None, None], -torch.inf), buckets
        (terms, buckets), rows = self._terms[key], [x[self._sources].transpose(1, 2) for x in (q, k, v)]
        if buckets is not None:
            terms = _relative_terms(rows[0], rows[1], spec, buckets).add_(terms)
        return _attend(rows, terms, spec).transpose(1, 2).flatten(0, 1)[self._places]


def segments_on(device: torch.device, lengths: Sequence[int], columns: Tensor | None) -> Segments:
    """Whichever of the two suits the device."""
    unpadded = device.type == "cpu" or min(lengths) == max(lengths)
    return Segments(lengths, columns) if unpadded else PaddedSegments(lengths, columns, device)


def _mask_key(spec: Attention) -> tuple[object, ...]:
    """Equal for the layers that can share their `_score_terms`."""
    return spec.causal, spec.window, id(spec.bias), spec.relative and id(spec.relative.buckets)


def _score_terms(spec: Attention, columns: Tensor, dtype: torch.dtype) -> _Terms:
    """From (rows, length) columns; each is (rows, heads or 1, length, length)."""
    distances = columns[:, None, :] - columns[:, :, None]
    if spec.bias is None:
        terms = torch.zeros_like(distances, dtype=dtype)[:, None]
    else:
        terms = _by_distance(spec.bias.to(dtype), distances).transpose(0, 1)
    if spec.window is not None:
        terms.masked_fill_((distances.abs() > spec.window)[:, None], -torch.inf)
    if spec.causal:
        terms.masked_fill_((distances > 0)[:, None], -torch.inf)
    return terms, None if spec.relative is None else _by_distance(spec.relative.buckets, distances)[:, None]


def _by_distance(table: Tensor, distances: Tensor) -> Tensor:
    reach = table.shape[-1] // 2
    return table[..., distances.clamp(-reach, reach) + reach]


def _relative_terms(q: Tensor, k: Tensor, spec: Attention, buckets: Tensor, farthest: int | None = None) -> Tensor:
    """What relative embeddings add to the scores of (rows, heads, length, head) queries and keys.

    With a bound on the distances, the buckets beyond it are not computed.
    """
    assert spec.relative
    middle, shape = spec.relative.keys.shape[1] // 2, (*q.shape[:3], -1)
    near = slice(max(0, middle - (farthest or middle)), middle + (farthest or middle) + 1)
    buckets = (buckets - near.start).expand(shape)
    to_positions = (q @ spec.relative.keys[:, near].mT).gather(3, buckets)
    from_positions = (spec.relative.queries[:, near] @ k.mT).gather(2, buckets)
    return to_positions.add_(from_positions).mul_(spec.scale or q.shape[3] ** -0.5)


def _attend(qkv: Sequence[Tensor], terms: Tensor | None, spec: Attention) -> Tensor:
    q, k, v = qkv
    causal, grouped = spec.causal and terms is None, q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, terms, is_causal=causal, scale=spec.scale, enable_gqa=grouped)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Layer norm of `x + residual`, both (tokens, width). `x` is used as scratch space."""
    return F.layer_norm(x.add_(residual), weight.shape, weight, bias, eps)


def triton_unsupported_reason(weight: Tensor, head_width: int) -> str | None:
    """Why a model with such weights cannot take the Triton kernels, if it cannot."""
    if not weight.is_cuda:
        return "this is not a GPU"
    if not find_spec("triton"):
        return "Triton is not installed"
    if is_before_ampere(weight.device):
        return "Triton has no tensor cores on a GPU before Ampere"
    if weight.dtype == torch.float64:
        return f"the Triton kernels do not take {weight.dtype}"
    return f"the Triton kernels take heads up to {WIDEST_HEAD} wide" if head_width > WIDEST_HEAD else None
