"""A transformer's building blocks as ONNX nodes, at one precision. Activations are (tokens, width)."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workbench.errors import Unsupported
from workbench.models.parts import Attention, Dense, Head, Layer, Norm, Stack
from workbench.models.positions import Rotary
from workbench.optimizations.onnx.graph import FLOAT, HALF, Graph, Value
from workbench.optimizations.onnx.int8 import UNROUNDED, Int8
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
BLOCK_FEATURES |= {"norm_first", "norm_adds_one", "output_norm", "down_norm", "score_scale", "wide_residual", "gate"}
BLOCK_FEATURES |= {"embedding_projection", "clamps_positions", "sinusoidal"}
# And those of self-attention that a text encoder and a decoder both implement.
ATTENTION_FEATURES = {"causal", "window", "relative_bias", "query_norm", "key_norm", "positions_skip_padding"}
ATTENTION_FEATURES |= {"rotary", "rotary_if", "partial_rotary", "rotary_limit"}
Attend = Callable[[int, Attention, Value], Value]  # a layer's number, its block, and (tokens, width) in and out


class Blocks:
    def __init__(self, graph: Graph, precision: str, plan: Plan | None = None) -> None:
        self.g, self._int8 = graph, Int8(graph, plan, precision == "int8") if precision in ("int8", UNROUNDED) else None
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

    def norm(self, x: Value, norm: Norm, wide: bool = False) -> Value:
        """With `wide`, a root-mean-square norm gives float32."""
        g = self.g
        if norm.bias is not None:
            return g.LayerNormalization(x, self.weight(norm.weight), self.weight(norm.bias), epsilon=norm.eps)
        x = x.to(FLOAT)  # ONNX Runtime makes one operator of these six when it loads the file
        normed = x / g.Sqrt(g.ReduceMean(g.Pow(x, 2.0), [-1]) + norm.eps)
        normed *= self.weight(norm.weight, wide=True)
        return normed if wide else normed.to(self.kind)

    def project(self, stack: Stack, x: Value, layer: Dense, head_norm: Norm | None, rows: Value) -> Value:
        """Queries, keys or values, in the shape `rows`."""
        x = self.linear(x, layer)
        return (self.norm(x.reshape(-1, stack.head_width), head_norm) if head_norm else x).reshape(rows)

    def by_head(self, stack: Stack, x: Value) -> Value:
        """(batch, length, width) becomes (batch, heads, length, head)."""
        return self.g.Transpose(x.reshape(0, 0, -1, stack.head_width), perm=[0, 2, 1, 3])

    def rotations(self, stack: Stack, positions: Value) -> Callable[[Layer, Value, Value], tuple[Value, Value]]:
        """What turns a layer's (batch, length, width) queries and keys, at (batch, length) positions."""
        g, tables = self.g, {}
        for rotary in dict.fromkeys(layer.rotary for layer in stack.layers if layer.rotary):
            assert isinstance(rotary, Rotary)
            angles = positions.reshape(-1, 1).to(FLOAT) * g.constant(rotary.frequencies.float().cpu().numpy())
            own_row = g.count_to(angles.size(0)).reshape(g.Shape(positions))
            tables[id(rotary)] = own_row, *((turn(angles) * rotary.scale).to(self.kind) for turn in (g.Cos, g.Sin))

        def turn(layer: Layer, x: Value, heads: int) -> Value:
            if not layer.rotary:
                return x
            part = {"rotary_embedding_dim": 2 * layer.rotary.pairs, "num_heads": heads}
            return g.fuse("RotaryEmbedding", x, *tables[id(layer.rotary)], **part if stack.paths.partial_rotary else {})

        return lambda layer, q, k: (turn(layer, q, stack.heads), turn(layer, k, stack.key_heads))

    def embed(self, stack: Stack, ids: Value, positions: Value, types: Value | None = None) -> Value:
        """From three (tokens,) ids."""
        assert stack.token_embeddings is not None
        x = (self._int8 or self).lookup(stack.token_embeddings, ids)
        if stack.embed_scale != 1:
            x *= self.real(stack.embed_scale)
        if types:
            x += self.lookup(stack.token_types, types)
        return self.positioned(stack, x, positions)

    def positioned(self, stack: Stack, x: Value, positions: Value) -> Value:
        """The rest of the embeddings."""
        if stack.positions is not None:
            rows, last = positions + stack.paths.first_position, len(stack.positions) - 1
            x += self.lookup(stack.positions, self.g.Min(rows, last) if stack.paths.clamps_positions else rows)
        if stack.embedding_projection:
            x = self.linear(x, stack.embedding_projection)
        return self.norm(x, stack.embedding_norm) if stack.embedding_norm else x

    def distance_bias(self, table: Tensor, distances: Value) -> Value:
        """A (1, heads, queries, keys) bias, from a stack's table and each key's column minus each query's."""
        reach = table.shape[1] // 2
        return self.g.Gather(self.weight(table), self.g.Clip(distances, -reach, reach) + reach, axis=1).unsqueeze(0)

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
        heads: int | None = None,
    ) -> list[Value]:
        """(batch, length, width) in and out. With `past`, the grown keys and values follow the result.

        `masked`, or else `hidden`, is added to the scores of the keys that `key_mask` hides.
        """
        results = self.g.fuse(
            "MultiHeadAttention",
            *(query, key, value, None, key_mask, bias, *(past or ())),
            outputs=3 if past else 1,
            num_heads=heads or stack.heads,
            scale=stack.score_scale,
            mask_filter_value=masked or self.hidden,
        )
        return results if past else [results]

    def layers(
        self,
        stack: Stack,
        x: Value,
        attend: Attend,
        attend_across: Attend | None = None,
        after_first: Callable[[Value], Value] | None = None,
    ) -> Iterator[Value]:
        """Each layer's output in turn; the last has been through the final norm."""
        x = x.to(FLOAT) if stack.paths.wide_residual else x
        for index, layer in enumerate(stack.layers):
            for mix, block in ((attend, layer.attention), (attend_across, layer.cross_attention)):
                if mix and block:
                    x = self._residual(stack, x, block.norm, partial(mix, index, block), block.output_norm)
            x = self._residual(stack, x, layer.norm, partial(self._feed_forward, stack, layer), layer.down_norm)
            x = after_first(x) if after_first and not index else x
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
        x = self.g.Tanh(x / float(head.softcap)) * float(head.softcap) if head.softcap else x
        return x + self.weight(head.bias, wide=True) if head.bias is not None and head.bias.any() else x

    def _residual(
        self, stack: Stack, x: Value, norm: Norm | None, body: Callable[[Value], Value], output_norm: Norm | None
    ) -> Value:
        if stack.paths.norm_first:
            change, wide = body(self.norm(x, norm) if norm else x), stack.paths.wide_residual
            change = self.norm(change, output_norm, wide) if output_norm else change
            return x + (change.to(FLOAT) if wide else change)
        assert norm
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
