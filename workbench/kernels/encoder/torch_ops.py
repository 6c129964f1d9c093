"""Operators on packed tokens in PyTorch's own terms: the CPU path, and the reference for the Triton kernels."""

import itertools
from collections.abc import Sequence
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.kernels.encoder import FULL_ATTENTION, AttentionSpec

WIDEST_HEAD = 128  # of Triton's attention; a wider one does not fit a T4's shared memory
_WINDOWED_QUERIES = 256  # at a time, so that a window makes attention linear in the length


class Segments:
    """Self-attention within each of some segments, none empty. One serves every layer, and keeps their masks.

    `columns` is each token's (tokens,) column in its padded row. Leave it out where no row has holes.
    """

    def __init__(self, lengths: Sequence[int], columns: Tensor | None = None) -> None:
        self.lengths, self._columns = lengths, columns
        self._terms: dict[tuple[AttentionSpec, int], Tensor] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec = FULL_ATTENTION) -> Tensor:
        """(tokens, heads, head) in and out; `k` and `v` may have fewer heads.

        Neighbouring segments of one length share a call, so sorted lengths are fastest.
        """
        out = q.new_empty(q.shape)
        start = 0
        for length, run in itertools.groupby(self.lengths):
            end = start + length * len(list(run))
            parts = [x[start:end].unflatten(0, (-1, length)).transpose(1, 2) for x in (out, q, k, v)]
            terms = self._terms_of(spec, start, end, length, q) if spec.by_distance else None
            if terms is None or spec.window is None:
                parts[0].copy_(_attend(parts[1:], terms, spec))
            else:
                for first in range(0, length, _WINDOWED_QUERIES):
                    own = slice(first, first + _WINDOWED_QUERIES)
                    near = slice(max(0, first - spec.window), own.stop + spec.window)
                    seen = [x[:, :, span] for x, span in zip(parts[1:], (own, near, near), strict=True)]
                    parts[0][:, :, own] = _attend(seen, terms[..., own, near], spec)
            start = end
        return out

    def _terms_of(self, spec: AttentionSpec, start: int, end: int, length: int, like: Tensor) -> Tensor:
        key = spec, 0 if self._columns is None else start
        if key not in self._terms:
            if self._columns is None:  # distances are the same in every row, so the longest row's serve all
                columns = torch.arange(max(self.lengths), device=like.device)[None]
            else:
                columns = self._columns[start:end].view(-1, length)
            self._terms[key] = _score_terms(spec, columns, like.dtype)
        return self._terms[key][..., :length, :length]


class PaddedSegments(Segments):
    """The same in one call, padded to the longest segment: on a GPU, a call for each length costs more."""

    def __init__(self, lengths: Sequence[int], columns: Tensor | None, device: torch.device) -> None:
        super().__init__(lengths, columns)
        sizes, steps = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
        self._real = (steps < sizes).to(device)
        self._sources = (sizes.cumsum(0) - sizes + steps.minimum(sizes - 1)).to(device)  # filler repeats the last
        self._places = (steps < sizes).flatten().nonzero()[:, 0].to(device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec = FULL_ATTENTION) -> Tensor:
        if (spec, 0) not in self._terms:
            columns = self._sources if self._columns is None else self._columns[self._sources]
            terms = _score_terms(spec, columns, q.dtype)
            self._terms[spec, 0] = terms.masked_fill(~self._real[:, None, None], -torch.inf)
        mixed = _attend([x[self._sources].transpose(1, 2) for x in (q, k, v)], self._terms[spec, 0], spec)
        return mixed.transpose(1, 2).flatten(0, 1)[self._places]


def segments_on(device: torch.device, lengths: Sequence[int], columns: Tensor | None) -> Segments:
    """Whichever of the two suits the device."""
    unpadded = device.type == "cpu" or min(lengths) == max(lengths)
    return Segments(lengths, columns) if unpadded else PaddedSegments(lengths, columns, device)


def _score_terms(spec: AttentionSpec, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """From (rows, length) columns, what is added to the scores: (rows, heads or 1, length, length)."""
    distances = columns[:, None, :] - columns[:, :, None]
    if spec.bias is None:
        terms = torch.zeros_like(distances, dtype=dtype)[:, None]
    else:
        reach = spec.bias.shape[1] // 2
        terms = spec.bias.to(dtype)[:, distances.clamp(-reach, reach) + reach].transpose(0, 1)
    if spec.window is not None:
        terms.masked_fill_((distances.abs() > spec.window)[:, None], -torch.inf)
    return terms.masked_fill_((distances > 0)[:, None], -torch.inf) if spec.causal else terms


def _attend(qkv: Sequence[Tensor], terms: Tensor | None, spec: AttentionSpec) -> Tensor:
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
    old_gpu = torch.cuda.get_device_capability(weight.device) < (8, 0)
    if weight.dtype == torch.float64 or (weight.dtype == torch.bfloat16 and old_gpu):
        return f"the Triton kernels do not take {weight.dtype} on this GPU"
    return f"the Triton kernels take heads up to {WIDEST_HEAD} wide" if head_width > WIDEST_HEAD else None
