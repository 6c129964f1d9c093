"""A model that rounds as a lossy variant is meant to, in plain PyTorch. It shows how much error rounding explains."""

from collections.abc import Callable, Collection
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from workbench.kernels.encoder.int8 import quantize_tokens, smoothed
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


def _forward(op: Linear, rounding: Quantize, narrow: bool, x: Tensor) -> Tensor:
    """It computes on the CPU, as every int8 back end does."""
    if rounding.precision == "bf16":
        return F.linear(x.bfloat16().float(), op.weight.bfloat16().float(), op.bias)
    levels, scales = quantize_tokens(smoothed(x.cpu().flatten(0, -2), rounding), rounding.zero_point, narrow)
    y = F.linear(levels, op.weight.float()) * scales[:, None] * op.scales
    return (y if op.bias is None else y + op.bias).unflatten(0, x.shape[:-1]).to(x.device)
