"""int8 arithmetic in plain PyTorch: how weights are rounded, and the reference for the kernels that round tokens.

A token's levels are unsigned, with a scale of its own and a zero point fixed for the layer. A weight's are signed, with
a scale for each output. VNNI sums their products in 32 bits. Without it, x86 has only an instruction that adds pairs of
products in 16 bits and saturates, so there the levels are `narrow`, by two rules:

- Two neighbouring weights of one sign add up to 128 at most, so that no pair of products saturates.
- Each run of 16 products is summed in 16 bits too, which takes a quarter fewer instructions. The sum may wrap on its
  way, but by the Cauchy-Schwarz inequality it ends in range if the norms of the two runs multiply to under 2**15.

Real weights and tokens are near these limits anyway, so the scales grow little.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.runtime.ops import LEAST_SCALE, NARROW_BLOCK, NARROW_TOKEN_NORM, Quantize

# A block of neighbouring inputs makes two runs: the first pair of every four, and the second.
WEIGHT_NORM = 161.0  # of a run. Rounding adds 2 at most to it and to a token's, and 163 × 200 is under 2**15.


def smoothed(x: Tensor, rounding: Quantize) -> Tensor:
    """What is rounded in place of (tokens, inputs)."""
    return x if rounding.center is None else (x - rounding.center) / rounding.divisor


def quantize_weights(weight: Tensor, narrow: bool = False) -> tuple[Tensor, Tensor]:
    """From (outputs, inputs): int8 levels from -127 to 127, and (outputs,) scales."""
    scales = weight.abs().amax(dim=1) / 127
    if narrow:
        runs = _runs(weight)
        pairs = (runs[..., 0] + runs[..., 1]).abs_().flatten(1).amax(dim=1) / 127  # rounding adds 1 at most
        scales = scales.maximum(pairs).maximum(_largest_norm(runs) / WEIGHT_NORM)
    scales = scales.clamp(min=LEAST_SCALE)
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def quantize_tokens(x: Tensor, zero_point: int, narrow: bool = False) -> tuple[Tensor, Tensor]:
    """From (tokens, inputs): levels that are from 0 to 255 once `zero_point` is added, and (tokens,) scales."""
    scales = torch.maximum(x.amax(dim=1) / (255 - zero_point), x.amin(dim=1) / -zero_point)
    if narrow:
        scales = scales.maximum(_largest_norm(_runs(x)) / NARROW_TOKEN_NORM)
    scales = scales.clamp(min=LEAST_SCALE)
    return (x / scales[:, None]).round_(), scales


def _runs(rows: Tensor) -> Tensor:
    """(rows, blocks, 8, runs, pair)"""
    return F.pad(rows, (0, -rows.shape[1] % NARROW_BLOCK)).unflatten(1, (-1, NARROW_BLOCK // 4, 2, 2))


def _largest_norm(runs: Tensor) -> Tensor:
    squares = runs.square().flatten(3).sum(dim=2)
    return (squares[..., ::2] + squares[..., 1::2]).flatten(1).amax(dim=1).sqrt()
