"""An operator list as ONNX nodes, at one precision. Activations are (tokens, width)."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from workbench.errors import Unsupported
from workbench.optimizations.onnx.graph import FLOAT, HALF, Graph, Value
from workbench.optimizations.onnx.int8 import UNROUNDED, Int8, Part, Split
from workbench.optimizations.quantization import Plan
from workbench.runtime import ops
from workbench.runtime.ops import HIDDEN, Attention, Norm, Operator, OperatorList
from workbench.runtime.ops.backend import Backend
from workbench.runtime.ops.passes import fuse_add_norm

PRECISIONS = ("fp32", "fp16", "int8")
_ACTIVATIONS: dict[str, Callable[[Graph, Value], Value]] = {
    "gelu": lambda g, x: g.fuse("Gelu", x),
    "gelu_new": lambda g, x: g.fuse("FastGelu", x),
    "silu": lambda g, x: g.fuse("QuickGelu", x, alpha=1.0),
    "quick_gelu": lambda g, x: g.fuse("QuickGelu", x, alpha=1.702),
    "relu": lambda g, x: g.Relu(x),
    "tanh": lambda g, x: g.Tanh(x),
}
# The operators that depend on how a graph lays out its rows. Each function takes the operator and then its inputs.
Translations: TypeAlias = Mapping[type[Operator], Callable[..., Value]]


def graph_backend(kinds: set[type[Operator]], options: str = "") -> Backend:
    """What `Blocks.translate` has, with what one kind of graph adds."""
    shared = {ops.Embedding, ops.Positions, Norm, ops.Linear, ops.Add, ops.Multiply, ops.Scale, ops.Output}
    return Backend("the ONNX graph", shared | kinds, f"factor softcap offset {options}", _ACTIVATIONS)


class Blocks:
    def __init__(self, graph: Graph, precision: str, plan: Plan | None = None) -> None:
        self.g, self._is_int8, half = graph, precision in ("int8", UNROUNDED), precision == "fp16"
        self._int8 = Int8(graph, plan, rounds=precision == "int8")
        self.dtype, self.kind = (torch.float16, HALF) if half else (torch.float32, FLOAT)
        self.hidden = -6e4 if half else -1e9  # the score of a key that a query may not see; twice it would overflow

    def prepared(self, stack: OperatorList) -> OperatorList:
        """In this precision, and ready to be translated."""
        stack = self._int8.rounded(stack) if self._is_int8 else stack
        # On a CPU in float32, ONNX Runtime's SkipLayerNormalization is slower than a sum and then a norm.
        return stack.map_layers(fuse_add_norm) if self.g.is_for_cuda or self.kind == HALF else stack

    def layers(self, stack: OperatorList, x: Value, own: Translations, **memory: Value) -> Iterator[Value]:
        """Each layer's output in turn; the last has been through the final norm."""
        embedded, x = x, self._widened(x) if any(op.wide for op in stack.layers[0]) else x
        for index, layer in enumerate(stack.layers):
            x = self.run(layer, {HIDDEN: x, **memory}, own)
            x = x if index else self.run(stack.after_first_layer, {HIDDEN: x, ops.EMBEDDED: embedded}, own)
            yield self.run(stack.final, {HIDDEN: x}) if index == len(stack.layers) - 1 else x

    def run(self, operators: ops.Operators, buffers: dict[str, Any], own: Translations | None = None) -> Any:
        """Write the nodes of a section, which change `buffers`. Returns HIDDEN."""
        for op in operators:
            buffers[op.output] = (own or {}).get(type(op), self.translate)(op, *(buffers[name] for name in op.inputs))
        return buffers.get(HIDDEN)

    def translate(self, op: Operator, x: Any, other: Any = None) -> Any:
        g = self.g
        match op:
            case ops.Linear() if op.scales is not None:
                return self.activate(self._int8.linear(op, *x), op.activation)
            case ops.Linear():
                weights = g.packable(self.weight(op.weight, op.wide)), self.weight(op.bias, op.wide)
                return self.activate(g.Gemm(self._widened(x) if op.wide else x, *weights, transB=1), op.activation)
            case ops.Quantize():
                return self._int8.quantize(op, x)
            case Split():
                return g.Split(x, list(op.widths), axis=1, outputs=len(op.widths))
            case Part():
                return x[op.index]
            case Norm() if other:
                weights = self.weight(op.weight), self.weight(op.bias)
                return g.fuse("SkipLayerNormalization", other, x, *weights, epsilon=op.eps)
            case Norm():
                return self.norm(op, x)
            case ops.Add():
                return x + (self._widened(other) if op.wide else other)
            case ops.Multiply():
                return self._widened(x) * self._widened(other) if op.wide else x * other
            case ops.Scale():
                return x * self.real(op.factor)
            case ops.Embedding():
                x = g.Gather(self.weight(op.tokens), x) if op.row_scales is None else self._int8.lookup(op, x)
                x = x * self.real(op.factor) if op.factor else x
                return x if op.types is None else x + g.Gather(self.weight(op.types), other)
            case ops.Positions():
                rows = x + op.first
                return g.Gather(self.weight(op.weight), g.Min(rows, len(op.weight) - 1) if op.clamps else rows)
            case ops.Output():
                x = x.to(FLOAT)
                x = g.Tanh(x / float(op.softcap)) * float(op.softcap) if op.softcap else x
                return x + self.weight(op.offset, wide=True) if op.offset is not None and op.offset.any() else x
        raise Unsupported(f"The ONNX graph lacks the operator {type(op).__name__}.")

    def real(self, value: object) -> Value:
        """A constant in the activations' dtype."""
        return self.g.constant(np.asarray(value, np.float16 if self.kind == HALF else np.float32))

    def hiding(self, seen: Value, bias: Value | None = None) -> Value:
        """An attention bias that is `bias`, or zero, where a key is `seen`."""
        return self.g.Where(seen, bias or self.real(0), self.real(self.hidden))

    def weight(self, tensor: Tensor | None, wide: bool = False) -> Any:
        return None if tensor is None else self.g.weight(tensor, torch.float32 if wide else self.dtype)

    def activate(self, x: Value, name: str | None) -> Value:
        return _ACTIVATIONS[name](self.g, x) if name else x

    def norm(self, op: Norm, x: Value) -> Value:
        g = self.g
        if op.bias is not None:
            return g.LayerNormalization(x, self.weight(op.weight), self.weight(op.bias), epsilon=op.eps)
        x = x.to(FLOAT)  # ONNX Runtime makes one operator of these six when it loads the file
        normed = x / g.Sqrt(g.ReduceMean(g.Pow(x, 2.0), [-1]) + op.eps)
        normed *= self.weight(op.weight, wide=True)
        return normed if op.wide else normed.to(self.kind)

    def by_head(self, op: Attention, x: Value) -> Value:
        """(batch, length, width) becomes (batch, heads, length, head)."""
        return self.g.Transpose(x.reshape(0, 0, -1, op.head_width), perm=[0, 2, 1, 3])

    def distance_bias(self, table: Tensor, distances: Value) -> Value:
        """A (1, heads, queries, keys) bias, from attention's table and each key's column minus each query's."""
        reach = table.shape[1] // 2
        return self.g.Gather(self.weight(table), self.g.Clip(distances, -reach, reach) + reach, axis=1).unsqueeze(0)

    def attention(
        self,
        op: Attention,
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
            num_heads=heads or op.heads,
            scale=op.score_scale,
            mask_filter_value=masked or self.hidden,
        )
        return results if past else [results]

    def _widened(self, x: Value) -> Value:
        return x.to(FLOAT) if self.kind == HALF else x


class Heads:
    """The norms and rotations of queries and keys at (batch, length) positions, which give (batch, length, width)."""

    def __init__(self, blocks: Blocks, positions: Value) -> None:
        self._blocks, self._g, self._positions = blocks, blocks.g, positions
        self._angles: dict[int, tuple[Value, ...]] = {}
        self.in_rows: set[Value] = set()  # the values that have that shape

    @property
    def translations(self) -> Translations:
        return {ops.HeadNorm: self._norm, ops.Rotary: self._rotate}

    @cached_property
    def shape(self) -> Value:
        return self._g.sizes(self._g.Shape(self._positions), -1)

    def as_rows(self, x: Value) -> Value:
        if x not in self.in_rows:
            self.in_rows.add(x := x.reshape(self.shape))
        return x

    def _norm(self, op: Norm, x: Value) -> Value:
        return self.as_rows(self._blocks.norm(op, x.reshape(-1, len(op.weight))))

    def _rotate(self, op: ops.Rotary, x: Value) -> Value:
        g, positions = self._g, self._positions
        if op.angles_id not in self._angles:
            angles = positions.reshape(-1, 1).to(FLOAT) * g.constant(op.frequencies.float().cpu().numpy())
            turns = ((turn(angles) * op.scale).to(self._blocks.kind) for turn in (g.Cos, g.Sin))
            self._angles[op.angles_id] = g.count_to(angles.size(0)).reshape(g.Shape(positions)), *turns
        part = {"rotary_embedding_dim": 2 * op.pairs, "num_heads": op.heads} if 2 * op.pairs < op.head_width else {}
        self.in_rows.add(x := g.fuse("RotaryEmbedding", self.as_rows(x), *self._angles[op.angles_id], **part))
        return x
