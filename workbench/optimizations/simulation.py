"""A model that rounds as a lossy variant is meant to, in plain PyTorch. It shows how much error rounding explains."""

from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from workbench.kernels.encoder.int8 import Smoothing, quantize_tokens, quantize_weights
from workbench.models.copies import shared_copy
from workbench.models.parts import Dense, dense_of

Forward: TypeAlias = Callable[[Tensor], Tensor]


def simulated(model: PreTrainedModel, forward_for: Callable[[str, Dense], Forward | None]) -> PreTrainedModel:
    """A float32 copy. `forward_for` gets each linear layer with its name, and returns None to leave it as it is."""
    copy = shared_copy(model).to(torch.float32)
    for name, module in model.named_modules():
        if (layer := dense_of(module)) and (forward := forward_for(name, layer)):
            copy.get_submodule(name).forward = forward
    return copy


def int8_linear(layer: Dense, smoothing: Smoothing | None, narrow_weights: bool, narrow_tokens: bool) -> Forward:
    """It computes on the CPU, as every int8 back end does."""
    weight, bias = layer.weight.detach().cpu().float(), None if layer.bias is None else layer.bias.cpu().float()
    smoothing = smoothing or Smoothing(torch.zeros(weight.shape[1]), torch.ones(weight.shape[1]))
    weight, bias = smoothing.layer(weight, bias)
    levels, steps = quantize_weights(weight, narrow_weights)
    levels = levels.to(torch.int8)

    def forward(x: Tensor) -> Tensor:
        tokens = smoothing.inputs(x.cpu().reshape(-1, x.shape[-1]))
        rounded, scales = quantize_tokens(tokens, smoothing.zero_point, narrow_tokens)
        y = F.linear(rounded, levels.float()) * scales[:, None] * steps + bias
        return y.reshape(*x.shape[:-1], -1).to(x.device)

    return forward


def bf16_linear(layer: Dense) -> Forward:
    return lambda x: F.linear(x.bfloat16().float(), layer.weight.bfloat16().float(), layer.bias)
