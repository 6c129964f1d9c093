"""Operators on packed tokens in PyTorch's own terms: the CPU path, and the twins of the Triton kernels."""

import itertools
import platform
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def attention(qkv: Tensor, lengths: Sequence[int], heads: int) -> Tensor:
    """Self-attention within each segment: (tokens, 3 × width) becomes (tokens, width).

    Neighbouring segments of one length share a call, so sorted lengths are fastest.
    """
    head = qkv.shape[1] // (3 * heads)
    out = qkv.new_empty(len(qkv), heads * head)
    start = 0
    for length, run in itertools.groupby(lengths):
        count = len(list(run))
        end = start + count * length
        q, k, v = qkv[start:end].view(count, length, 3, heads, head).permute(2, 0, 3, 1, 4)
        out[start:end].view(count, length, heads, head).copy_(F.scaled_dot_product_attention(q, k, v).transpose(1, 2))
        start = end
    return out


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Layer norm of `x + residual`, both (tokens, width). `x` is used as scratch space."""
    return F.layer_norm(x.add_(residual), weight.shape, weight, bias, eps)


def uses_onednn(weight: Tensor) -> bool:
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, through oneDNN where it applies: F.linear's MKL is slower on few rows, and on AMD processors."""
    if uses_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
