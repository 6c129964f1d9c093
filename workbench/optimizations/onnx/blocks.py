"""A transformer's building blocks as ONNX nodes, at one precision. Activations are (tokens, width)."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workbench.errors import Unsupported
from workbench.models.parts import Attention, Dense, Head, Layer, Norm, Stack
from workbench.optimizations.onnx.graph import FLOAT, HALF, Graph, Value
from workbench.optimizations.onnx.int8 import Int8
from workbench.optimizations.quantization import Plan

PRECISIONS = ("fp32", "fp16", "int8")
ACTIVATIONS: dict[str, Callable[[Graph, Value], Value]] = {
    **dict.fromkeys(("gelu", "gelu_python"), lambda g, x: g.fuse("Gelu", x)),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), lambda g, x: g.fuse("FastGelu", x)),
    **dict.fromkeys(("silu", "swish"), lambda g, x: g.fuse("QuickGelu", x, alpha=1.0)),
    "quick_gelu": lambda g, x: g.fuse("QuickGelu", x, alpha=1.702),
    "relu": lambda g, x: g.Relu(x),
    "tanh": lambda g, x: g.Tanh(x),
}
# The features of an anatomy row that these blocks implement.
BLOCK_FEATURES = {"token_embeddings", "scale_embedding", "positions", "first_position", "embedding_norm", "final_norm"}
BLOCK_FEATURES |= {"norm_first", "norm_first_by", "scores_scaled", "wide_residual", "gate"}
Attend = Callable[[int, Attention, Value], Value]  # a layer's number, its block, and (tokens, width) in and out


class Blocks:
    def __init__(self, graph: Graph, precision: str, plan: Plan | None = None) -> None:
        self.g, self._int8 = graph, Int8(graph, plan) if precision == "int8" else None
        half = precision == "fp16"
        self.dtype, self.kind = (torch.float16, HALF) if half else (torch.float32, FLOAT)
        self.hidden = -6e4 if half else -1e9  # the score of a key that a query may not see; twice it would overflow

    def real(self, value: object) -> Value:
        """A constant in the activations' dtype."""
        return self.g.constant(np.asarray(value, np.float16 if self.kind == HALF else np.float32))

    def hiding(self, seen: Value, bias: Value | None = None) -> Value:
        """An attention bias that is `bias`, or zero, where a key is `seen`."""
        return self.g.Where(seen, bias or self.real(0), self.real(self.hidden))

    def weight(self, tensor: Tensor | None, wide: bool = False) -> Value | None:
        return None if tensor is None else self.g.weight(tensor, torch.float32 if wide else self.dtype)

    def lookup(self, table: Tensor | None, ids: Value) -> Value:
        return self.g.Gather(self.weight(table), ids)

    def linear(self, x: Value, layer: Dense, wide: bool = False, order: Tensor | None = None) -> Value:
        """With `wide`, it takes and gives float32. `order` is that of the layer's inputs, if they were reordered."""
        if self._int8 and self._int8.takes(layer):
            return self._int8.linear(x, layer, order)
        weight = self.g.packable(self.g.weight(layer.weight, torch.float32 if wide else self.dtype))
        return self.g.Gemm(x, weight, self.weight(layer.bias, wide), transB=1)

    def activate(self, x: Value, name: str) -> Value:
        if name not in ACTIVATIONS:
            raise Unsupported(f"The ONNX graph lacks the activation {name}.")
        return ACTIVATIONS[name](self.g, x)

    def norm(self, x: Value, norm: Norm) -> Value:
        g = self.g
        if norm.bias is not None:
            return g.LayerNormalization(x, self.weight(norm.weight), self.weight(norm.bias), epsilon=norm.eps)
        x = x.to(FLOAT)  # ONNX Runtime makes one operator of these six when it loads the file
        normed = x / g.Sqrt(g.ReduceMean(g.Pow(x, 2.0), [-1]) + norm.eps)
        return (normed * self.weight(norm.weight, wide=True)).to(self.kind)

    def embed(self, stack: Stack, ids: Value, positions: Value, types: Value | None = None) -> Value:
        """From three (tokens,) ids."""
        assert stack.token_embeddings is not None
        x = (self._int8 or self).lookup(stack.token_embeddings, ids)
        if stack.embed_scale != 1:
            x *= self.real(stack.embed_scale)
        if types:
            x += self.lookup(stack.token_types, types)
        if stack.positions is not None:
            x += self.lookup(stack.positions, positions + stack.paths.first_position)
        return self.norm(x, stack.embedding_norm) if stack.embedding_norm else x

    def distance_bias(self, table: Tensor, queries: Value, keys: Value) -> Value:
        """A (1, heads, queries, keys) bias, from a stack's table and the positions."""
        reach = table.shape[1] // 2
        distances = self.g.Clip(keys - queries.unsqueeze(1), -reach, reach)
        return self.g.Gather(self.weight(table), distances + reach, axis=1).unsqueeze(0)

    def attention(
        self,
        stack: Stack,
        query: Value,
        key: Value,
        value: Value,
        *,
        key_mask: Value | None = None,
        masked: float | None = None,
        bias: Value | None = None,
        past: tuple[Value, Value] | None = None,
    ) -> list[Value]:
        """(batch, length, width) in and out. With `past`, the grown keys and values follow the result.

        `masked`, or else `hidden`, is added to the scores of the keys that `key_mask` hides.
        """
        results = self.g.fuse(
            "MultiHeadAttention",
            *(query, key, value, None, key_mask, bias, *(past or ())),
            outputs=3 if past else 1,
            num_heads=stack.key_heads,
            scale=stack.head_width**-0.5 if stack.paths.scores_scaled else 1.0,
            mask_filter_value=masked or self.hidden,
        )
        return results if past else [results]

    def layers(self, stack: Stack, x: Value, attend: Attend, attend_across: Attend | None = None) -> Iterator[Value]:
        """Each layer's output in turn; the last has been through the final norm."""
        x = x.to(FLOAT) if stack.paths.wide_residual else x
        for index, layer in enumerate(stack.layers):
            for mix, block in ((attend, layer.attention), (attend_across, layer.cross_attention)):
                if mix and block:
                    assert block.norm
                    x = self._residual(stack, x, block.norm, partial(mix, index, block))
            x = self._residual(stack, x, layer.norm, partial(self._feed_forward, stack, layer))
            yield self.norm(x, stack.final_norm) if stack.final_norm and layer is stack.layers[-1] else x

    def head(self, stack: Stack, head: Head, x: Value) -> Value:
        """Its output, in float32."""
        x = x * self.real(stack.width**-0.5) if head.scaled else x
        for step in head.steps:
            if isinstance(step, str):
                x = self.activate(x, step)
            else:
                x = self.linear(x, step) if isinstance(step, Dense) else self.norm(x, step)
        x = x.to(FLOAT)
        return x + self.weight(head.bias, wide=True) if head.bias is not None and head.bias.any() else x

    def _residual(self, stack: Stack, x: Value, norm: Norm, body: Callable[[Value], Value]) -> Value:
        if stack.paths.norm_first:
            change = body(self.norm(x, norm))
            return x + (change.to(FLOAT) if stack.paths.wide_residual else change)
        weights = self.weight(norm.weight), self.weight(norm.bias)
        return self.g.fuse("SkipLayerNormalization", body(x), x, *weights, epsilon=norm.eps)

    def _feed_forward(self, stack: Stack, layer: Layer, x: Value) -> Value:
        wide = stack.paths.wide_residual
        inner = self.activate(self.linear(x, layer.gate or layer.up), stack.activation)
        inner = inner.to(FLOAT) if wide else inner
        if layer.gate:
            up = self.linear(x, layer.up)
            inner *= up.to(FLOAT) if wide else up
        return self.linear(inner, layer.down, wide)
