"""A model that rounds as a lossy variant is meant to, in plain PyTorch. It shows how much error rounding explains."""

from collections.abc import Callable, Collection
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from workbench.kernels.encoder.int8 import LEAST_SCALE, quantize_tokens, smoothed
from workbench.models.anatomy.parts import linears_in
from workbench.models.copies import shared_copy
from workbench.optimizations.quantization import Quantizer
from workbench.runtime.ops import Linear, Quantize


def simulated(
    model: PreTrainedModel,
    quantizer: Quantizer,
    names: Collection[str],
    part: Callable[[PreTrainedModel], nn.Module] = lambda model: model,
    narrow_tokens: bool = False,
) -> PreTrainedModel:
    """A float32 copy, which rounds the linear layers with these names in the module that `part` finds."""
    copy = shared_copy(model).to(torch.float32)
    for op in linears_in(part(model)):
        if op.name in names and (rounding := quantizer.rounding(op)):
            forward = partial(_forward, quantizer.rounded(op, rounding), rounding, narrow_tokens)
            part(copy).get_submodule(op.name).forward = forward
    return copy


def quantize_blocks(rows: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    """From (rows, inputs): (rows, blocks, block size) levels from -127 to 127, and (rows, blocks) scales."""
    parts = rows.unflatten(1, (blocks, -1))
    scales = (parts.abs().amax(dim=2) / 127).clamp(min=LEAST_SCALE)
    return (parts / scales[..., None]).round_(), scales


def _forward(op: Linear, rounding: Quantize, narrow: bool, x: Tensor) -> Tensor:
    """It computes on the CPU, as every int8 back end does."""
    if rounding.precision == "bf16":
        return F.linear(x.bfloat16().float(), op.weight.bfloat16().float(), op.bias)
    tokens = smoothed(x.cpu().flatten(0, -2), rounding)
    if op.scales.ndim == 2:  # a scale for each block
        levels, scales = quantize_blocks(tokens, op.scales.shape[1])
        weight = op.weight.view(*op.scales.shape, -1) * op.scales[..., None]
        y = F.linear((levels * scales[..., None]).flatten(1), weight.flatten(1))
    elif rounding.twice:  # which leaves next to no error in the tokens
        y = F.linear(tokens, op.weight.float()) * op.scales
    else:
        levels, scales = quantize_tokens(tokens, rounding.zero_point, narrow)
        y = F.linear(levels, op.weight.float()) * scales[:, None] * op.scales
    return (y if op.bias is None else y + op.bias).unflatten(0, x.shape[:-1]).to(x.device)
