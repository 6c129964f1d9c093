"""The linear layers that calibration would keep in float32, rounded more finely instead.

On a short text a matmul waits on memory, so a float32 layer costs as much as three in int8. ONNX Runtime's
`MatMulNBits` gives each block of a token's values, and each block of an output's weights, a scale of its own. That
removes most of the error, at a quarter of the bytes. On long inputs it is about as fast as float32, so it is only for
these few layers.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from workbench.models.anatomy.parts import linears_in
from workbench.optimizations.quantization import LinearGroup, Plan, Quantizer
from workbench.optimizations.simulation import quantize_blocks
from workbench.runtime.ops import Linear, Quantize

# A layer whose ordinary int8 would add more error than this, squared and relative, stays in float32 all the same.
MOST_ERROR = 0.01
BLOCK_SIZES = (32, 64, 128, 256)  # that the operator has fast kernels for


class InBlocks(Quantize):
    """Only smooths, since the linear layers after it round their input themselves."""


def block_size(inputs: int) -> int | None:
    """None where only many small blocks would divide the inputs, which is slower than float32."""
    size = math.gcd(inputs, max(BLOCK_SIZES))
    return size if size in BLOCK_SIZES and size >= min(inputs, 128) else None


class EncoderPlan(Plan):
    """`in_blocks` names the layers that are rounded in blocks."""

    def __init__(self, groups: Iterable[LinearGroup], root: nn.Module) -> None:
        inputs = {op.name: op.weight.shape[1] for op in linears_in(root)}
        self.in_blocks: list[str] = []
        changed = []
        for group in groups:
            if group.in_float and group.error <= MOST_ERROR and block_size(inputs[group.modules[0]]):
                self.in_blocks += group.modules
                group = replace(group, in_float=False)
            changed.append(group)
        super().__init__(changed, root)


def layers_in_blocks(plan: Plan | None) -> list[str]:
    return plan.in_blocks if isinstance(plan, EncoderPlan) else []


class FileQuantizer(Quantizer):
    """A layer that is rounded in blocks gets (outputs, blocks) scales."""

    def rounding(self, op: Linear) -> Quantize | None:
        rounding = super().rounding(op)
        if rounding and op.name in layers_in_blocks(self.plan):
            return self._known.setdefault(rounding, InBlocks(**vars(rounding)))
        return rounding

    def rounded(self, op: Linear, rounding: Quantize, head_width: int = 0) -> Linear:
        if not isinstance(rounding, InBlocks):
            return super().rounded(op, rounding, head_width)
        smoothed = Quantizer(self.plan, rounds=False).rounded(op, rounding)
        if not self.rounds:
            return smoothed
        inputs = op.weight.shape[1]
        levels, scales = quantize_blocks(smoothed.weight, inputs // (block_size(inputs) or inputs))
        return replace(smoothed, weight=levels.flatten(1).to(torch.int8), scales=scales)
