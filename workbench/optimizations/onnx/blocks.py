"""A transformer's building blocks as ONNX nodes, at one precision. Activations are (tokens, width)."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from workbench.errors import Unsupported
from workbench.models.parts import Attention, Head, Layer, Stack
from workbench.optimizations.onnx.graph import FLOAT, HALF, Graph, Value

PRECISIONS = ("fp32", "fp16", "int8")
ACTIVATIONS: dict[str, Callable[[Graph, Value], Value]] = {
    **dict.fromkeys(("gelu", "gelu_python"), lambda g, x: g.fuse("Gelu", x)),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), lambda g, x: g.fuse("FastGelu", x)),
    **dict.fromkeys(("silu", "swish"), lambda g, x: g.fuse("QuickGelu", x, alpha=1.0)),
    "quick_gelu": lambda g, x: g.fuse("QuickGelu", x, alpha=1.702),
    "relu": lambda g, x: g.Relu(x),
    "tanh": lambda g, x: g.Tanh(x),
}
Attend = Callable[[int, Attention, Value], Value]  # a layer's number, its block, and (tokens, width) in and out


class Blocks:
    def __init__(self, graph: Graph, precision: str) -> None:
        self.g, self.precision = graph, precision
        half = precision == "fp16"
        self.dtype, self.kind = (torch.float16, HALF) if half else (torch.float32, FLOAT)
        self.hidden = -3e4 if half else -1e9  # the score of a key that a query may not see

    def real(self, value: object) -> Value:
        """A constant in the activations' dtype."""
        return self.g.constant(np.asarray(value, np.float16 if self.kind == HALF else np.float32))

    def weight(self, tensor: Tensor | None) -> Value | None:
        return None if tensor is None else self.g.weight(tensor, self.dtype)

    def lookup(self, table: nn.Embedding, ids: Value) -> Value:
        return self.g.Gather(self.weight(table.weight), ids)

    def linear(self, x: Value, layer: nn.Linear) -> Value:
        g, bias = self.g, self.weight(layer.bias)
        if self.precision != "int8" or min(layer.weight.shape) < 16:  # a few labels' worth of weights is no saving
            return g.Gemm(x, self.weight(layer.weight), bias, transB=1)
        levels = g.weight(layer.weight, "levels", lambda w: (w.float() / _steps(w)[:, None]).round().T.to(torch.int8))
        return g.fuse("DynamicQuantizeMatMul", x, levels, g.weight(layer.weight, "steps", _steps), None, bias)

    def activate(self, x: Value, name: str) -> Value:
        if name not in ACTIVATIONS:
            raise Unsupported(f"The ONNX graph lacks the activation {name}.")
        return ACTIVATIONS[name](self.g, x)

    def norm(self, x: Value, norm: nn.LayerNorm) -> Value:
        return self.g.LayerNormalization(x, self.weight(norm.weight), self.weight(norm.bias), epsilon=norm.eps)

    def attention(
        self,
        heads: int,
        query: Value,
        key: Value,
        value: Value,
        *,
        key_mask: Value | None = None,
        bias: Value | None = None,
        past: tuple[Value, Value] | None = None,
    ) -> list[Value]:
        """(batch, length, width) in and out. With `past`, the grown keys and values follow the result."""
        results = self.g.fuse(
            "MultiHeadAttention",
            *(query, key, value, None, key_mask, bias, *(past or ())),
            outputs=3 if past else 1,
            num_heads=heads,
            mask_filter_value=self.hidden,
        )
        return results if past else [results]

    def layers(self, stack: Stack, x: Value, attend: Attend, attend_across: Attend | None = None) -> Iterator[Value]:
        """Each layer's output in turn; the last has been through the final norm."""
        for index, layer in enumerate(stack.layers):
            x = self._block(stack, x, layer.attention.norm, self._attender(attend, index, layer.attention))
            if attend_across and layer.cross_attention:
                across = self._attender(attend_across, index, layer.cross_attention)
                x = self._block(stack, x, layer.cross_attention.norm, across)
            x = self._block(stack, x, layer.norm, self._feed_forward(stack, layer))
            yield self.norm(x, stack.final_norm) if stack.final_norm and layer is stack.layers[-1] else x

    def head(self, head: Head, x: Value) -> Value:
        for step in head.steps:
            if isinstance(step, str):
                x = self.activate(x, step)
            elif type(step) is nn.Linear:
                x = self.linear(x, step)
            elif type(step) is nn.LayerNorm:
                x = self.norm(x, step)
            else:
                raise Unsupported(f"The model's head holds a {type(step).__name__}, which the ONNX graph lacks.")
        return x.to(FLOAT)

    def _block(self, stack: Stack, x: Value, norm: nn.LayerNorm, body: Callable[[Value], Value]) -> Value:
        if stack.norm_first:
            return x + body(self.norm(x, norm))
        weights = self.weight(norm.weight), self.weight(norm.bias)
        return self.g.fuse("SkipLayerNormalization", body(x), x, *weights, epsilon=norm.eps)

    def _attender(self, attend: Attend, index: int, block: Attention) -> Callable[[Value], Value]:
        return lambda x: self.linear(attend(index, block, x), block.output)

    def _feed_forward(self, stack: Stack, layer: Layer) -> Callable[[Value], Value]:
        return lambda x: self.linear(self.activate(self.linear(x, layer.up), stack.activation), layer.down)


def _steps(weight: Tensor) -> Tensor:
    """One quantization step for each output. 64 levels a side: with more, sums saturate on x86 without VNNI."""
    return weight.float().abs().amax(dim=1).clamp(min=1e-12) / 64
