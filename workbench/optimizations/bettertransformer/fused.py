"""The fast path of `nn.TransformerEncoderLayer`, called as an operator.

The module leaves that path, silently, under any forward hook, and refuses nested input with an odd number of heads.
The operator does neither.
"""

import sys
import warnings
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.models.parts import Stack
from workbench.optimizations.engine import Engine, LayerWeights
from workbench.optimizations.packing import Packing

# On a CPU the operator pads its attention to the longest row, so rows of like length go through together.
CPU_GROUP_TOKENS = 2048
CPU_GROUP_SHARE = 0.6


class FusedEngine(Engine):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self._tanh_gelu = stack.activation == "gelu" and self.device.type == "cuda"  # the operator's form there
        self._unfused_because = None
        if stack.activation not in ("gelu", "relu"):
            self._unfused_because = f"the fused layer lacks {stack.activation}"
        elif self._tanh_gelu and self.dtype.itemsize >= 4:
            self._unfused_because = "on CUDA the fused layer's GELU is the tanh form, which is too far off for float32"
        elif any(layer.attention_norm[2] != layer.norm[2] for layer in self.weights):
            self._unfused_because = "the fused layer takes one epsilon for both norms"
        with warnings.catch_warnings(action="ignore"):  # torch calls nested tensors a prototype, once, on the first
            torch.nested.nested_tensor([torch.zeros(1)])

    def describe(self) -> str:
        layers = f"{len(self.weights)} of {len(self.weights)} layers"
        if self._unfused_because:
            return f"{layers} with fused attention on nested tensors; the rest is unfused, as {self._unfused_because}."
        gelu = ", with tanh GELU" if self._tanh_gelu else ""
        grouped = ", rows grouped by length" if self.device.type == "cpu" else ""
        return f"{layers} as PyTorch's fused encoder layer on nested tensors{grouped}{gelu}."

    def groups(self, packing: Packing) -> Iterator[tuple[slice, list[int]]]:
        if self.device.type == "cpu":
            return packing.groups(CPU_GROUP_TOKENS, CPU_GROUP_SHARE)
        return packing.groups(sys.maxsize)

    def layers(self, tokens: Tensor, lengths: list[int]) -> Iterator[Tensor]:
        nested = _nest(tokens, lengths)
        for weights in self.weights:
            if self._unfused_because:
                nested = _nest(self._with_fused_attention(nested, weights), lengths)
            else:
                nested = self._fused(nested, weights)
            yield nested.values().view(tokens.shape)

    def _fused(self, nested: Tensor, weights: LayerWeights) -> Tensor:
        use_gelu, norm_first, eps = self.stack.activation == "gelu", False, weights.norm[2]
        return torch._transformer_encoder_layer_fwd(
            nested,
            self.stack.width,
            self.stack.heads,
            *weights.qkv,
            *weights.output,
            use_gelu,
            norm_first,
            eps,
            *weights.attention_norm[:2],
            *weights.norm[:2],
            *weights.up,
            *weights.down,
        )

    def _with_fused_attention(self, nested: Tensor, weights: LayerWeights) -> Tensor:
        width = self.stack.width
        mixed, _ = torch._native_multi_head_attention(
            nested, nested, nested, width, self.stack.heads, *weights.qkv, *weights.output, need_weights=False
        )
        x = self.add_norm(mixed.values().view(-1, width), nested.values().view(-1, width), *weights.attention_norm)
        return self.add_norm(F.linear(self.activate(F.linear(x, *weights.up)), *weights.down), x, *weights.norm)


def _nest(tokens: Tensor, lengths: list[int]) -> Tensor:
    """View (tokens, width) as a strided nested tensor, with no copy."""
    width = tokens.shape[1]
    sizes = torch.tensor([(length, width) for length in lengths], device="cpu")
    return torch._nested_view_from_buffer(
        tokens.view(-1), sizes, *torch._nested_compute_contiguous_strides_offsets(sizes)
    )
