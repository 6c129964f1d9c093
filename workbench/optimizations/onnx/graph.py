"""A small language for writing ONNX graphs: `g.Gather(x, i)` adds a node, and arithmetic on values adds more."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

FLOAT, HALF, BOOL = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BOOL
INT32, INT64 = TensorProto.INT32, TensorProto.INT64
RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's fused operators
_SMALL = 16  # numbers in a constant
Shape = Sequence[int | str]


def _operator(name: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        return self.graph.node(name, *((other, self) if reflected else (self, other)))

    return apply


class Value:
    """A tensor in a graph. A Python int beside it becomes int64, and a float becomes float32."""

    __array_ufunc__ = None  # so that `array + value` comes here

    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph, self.name = graph, name

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__ = __floordiv__ = _operator("Div")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, equals = _operator("And"), _operator("Or"), _operator("Equal")

    def __invert__(self) -> "Value":
        return self.graph.Not(self)

    def to(self, kind: int) -> "Value":
        return self.graph.Cast(self, to=kind)

    def size(self, axis: int) -> "Value":
        """The length of one axis, with shape (1,)."""
        return self.graph.Shape(self, start=axis, end=axis + 1 or None)

    def on_device(self) -> "Value":
        """A size, for arithmetic with tensors. CUDA has sizes on the host, and `Range` takes one over with no copy."""
        g = self.graph
        return g.Range(g.Squeeze(self), g.Squeeze(self + 1), 1) if g.is_for_cuda else self

    def reshape(self, *sizes: "int | Value") -> "Value":
        """A size of 0 keeps that axis."""
        return self.graph.Reshape(self, self.graph.sizes(*sizes))

    def expand(self, *sizes: "int | Value") -> "Value":
        return self.graph.Expand(self, self.graph.sizes(*sizes))

    def unsqueeze(self, *axes: int) -> "Value":
        return self.graph.Unsqueeze(self, list(axes))

    def part(self, axis: int, start: "int | Value", end: "int | Value" = 2**62) -> "Value":
        return self.graph.Slice(self, self.graph.sizes(start), self.graph.sizes(end), [axis])

    def extended(self, fill: int, before: "int | Value" = 0, after: "int | Value" = 0) -> "Value":
        """Int64 (batch, beams, length), with more tokens at either end. `Pad` has no int64 kernel on CUDA."""
        rows, filler = self.graph.Shape(self, end=2), self.graph.constant(fill)
        left, right = ([filler.expand(rows, count)] if count else [] for count in (before, after))
        return self.graph.Concat(*left, self, *right, axis=2)

    def unless(self, excess: "Value", message: str) -> "Value":
        """Itself, of shape (batch, length). Where a size `excess` is over 0, the run fails with the message."""
        g = self.graph
        return g.Reshape(self, g.sizes(self.size(0), self.size(1) + g.Max(excess, 0)), name=message)

    def pick(self, indices: "Value") -> "Value":
        """(batch, n, length) and (batch, m) give (batch, m, length)."""
        g, indices = self.graph, indices.unsqueeze(2)
        if g.is_for_cuda:  # where GatherND copies its strides to the GPU
            return g.GatherElements(self, indices.expand(1, 1, self.size(2)), axis=1)
        return g.GatherND(self, indices, batch_dims=1)

    def cumsum(self, axis: int) -> "Value":
        return self.graph.CumSum(self, axis)

    def any(self, axis: int) -> "Value":
        """Keeps the axis."""
        return self.graph.ReduceMax(self.to(FLOAT), [axis]) > 0.0


class Size:
    """A whole number that a loop needs both for shapes and for arithmetic, kept as the length of a tensor's axis.

    CUDA computes on the host only what follows from a shape in the same loop body. Any other number would be copied
    between the host and the GPU on every step.
    """

    def __init__(self, tensor: Value, axis: int = 0) -> None:
        self._tensor, self._axis = tensor, axis
        self.value = self.for_shapes().on_device()  # (1,)

    def for_shapes(self) -> Value:
        return self._tensor.size(self._axis)


class Graph:
    def __init__(self, device: str = "cpu", first_number: int = 0) -> None:
        """It is written to be fast on `device`, cpu or cuda. Values are named by numbers, from `first_number` on."""
        self.is_for_cuda = device == "cuda"
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.nodes: list[onnx.NodeProto] = []  # of the branch or loop body being written, or else of the graph
        self.constants: list[TensorProto] = []
        self.weights: dict[str, Callable[[], Tensor]] = {}  # made one at a time, as the file is written
        self.fused = Counter[str]()
        self._known: dict[object, Value] = {}
        self._own = self._known, self.constants  # of the body being written
        self._count, self._depth = first_number, 0

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any) -> Any:
        """Add a node, and return its output, or a list of them. None skips an optional input or attribute."""
        names = ["" if value is None else self.constant(value).name for value in inputs]
        results = [self._fresh(operator) for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, [r.name for r in results], domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def fuse(self, operator: str, *inputs: Any, **options: Any) -> Any:
        self.fused[operator] += 1
        return self.node(operator, *inputs, domain=RUNTIME_DOMAIN, **options)

    def constant(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        key = array.dtype.str, array.shape, array.tobytes()
        # A body has its own small constants: CUDA would copy an outer one on each step, if it needs it on both sides.
        known, constants = self._own if array.size <= _SMALL else (self._known, self.constants)
        if key not in known:
            known[key] = self._fresh("constant")
            constants.append(numpy_helper.from_array(array, known[key].name))
        return known[key]

    def weight(self, tensor: Tensor, form: torch.dtype | str, make: Callable[[Tensor], Tensor] | None = None) -> Value:
        """A weight in the dtype `form`, or as `make` reworks it. A tied weight is stored once for each form."""
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), form
        if key not in self._known:
            self._known[key] = self._fresh("weight")
            convert = make or (lambda source: source.to(form))
            self.weights[self._known[key].name] = lambda: convert(tensor.detach().cpu())
        return self._known[key]

    def packable(self, matrix: Value) -> Value:
        """ONNX Runtime repacks a matmul's weights for speed only if they lie at most one graph further out.

        In a nested loop, a reshape that changes nothing is folded into a weight of that loop's own when the file loads.
        """
        return matrix.reshape(0, 0) if self._depth > 1 else matrix

    def sizes(self, *parts: int | Value) -> Value:
        """A shape, from ints and from values of shape (1,)."""
        if not any(isinstance(part, Value) for part in parts):
            return self.constant(list(parts))
        pieces = [part if isinstance(part, Value) else self.constant([part]) for part in parts]
        return pieces[0] if len(pieces) == 1 else self.Concat(*pieces, axis=0)

    def count_to(self, size: Value) -> Value:
        """0, 1, … up to a size of shape (1,)."""
        return self.Range(0, self.Squeeze(size), 1)

    def input(self, name: str, kind: int, shape: Shape) -> Value:
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return Value(self, name)

    def optional_input(
        self,
        name: str,
        kind: int,
        shape: Shape,
        default: Callable[[], Any],
        given: Callable[[Value], Value] | None = None,
    ) -> Value:
        """An input that callers may leave out. Its value is `given(input)` or `default()`; only one is computed."""
        self.inputs.append(
            helper.make_value_info(name, helper.make_optional_type_proto(helper.make_tensor_type_proto(kind, shape)))
        )
        value, use = Value(self, name), given or (lambda tensor: tensor)
        return self.branch(
            self.OptionalHasElement(value), lambda: [use(self.OptionalGetElement(value))], lambda: [default()]
        )[0]

    def output(self, name: str, value: Value, kind: int, shape: Shape) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]
    ) -> list[Value]:
        bodies, before, most = {}, self.fused, Counter[str]()
        for name, write in (("then_branch", then), ("else_branch", otherwise)):
            self.fused = before.copy()
            with self._scope():
                bodies[name] = self._body(name, [], write())
            most |= self.fused
        self.fused = most  # only one branch runs
        results = self.If(condition, outputs=len(bodies["then_branch"].output), **bodies)
        return results if isinstance(results, list) else [results]

    def loop(
        self, state: Mapping[str, Any], step: Callable[[dict[str, Value]], tuple[Value, Mapping[str, Value]]]
    ) -> dict[str, Value]:
        """Replace the state by `step(state)`, at least once, and again while the flag that it returns is true."""
        current = {name: self._fresh(name) for name in state}
        inputs = [
            helper.make_tensor_value_info(self._fresh("iteration").name, INT64, []),
            helper.make_tensor_value_info(self._fresh("going").name, BOOL, []),
            *(helper.make_empty_tensor_value_info(value.name) for value in current.values()),
        ]
        with self._scope():
            going, following = step(current)
            body = self._body("step", inputs, [self.Squeeze(going), *(following[name] for name in state)])
        return dict(zip(state, self.Loop(None, True, *state.values(), outputs=len(state), body=body), strict=True))

    def _fresh(self, hint: str) -> Value:
        self._count += 1
        return Value(self, f"{hint}_{self._count}")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = self.nodes, self._own, self._depth
        self.nodes, self._own, self._depth = [], ({}, []), self._depth + 1
        try:
            yield
        finally:
            self.nodes, self._own, self._depth = outer

    def _body(self, name: str, inputs: list[onnx.ValueInfoProto], results: Sequence[Any]) -> onnx.GraphProto:
        own = {output for node in self.nodes for output in node.output}
        outputs = []
        for result in map(self.constant, results):  # each must be written by a node of its own in this body
            outputs.append(result.name if result.name in own else self.Identity(result).name)
            own.discard(result.name)
        described = [helper.make_empty_tensor_value_info(output) for output in outputs]
        return helper.make_graph(self.nodes, name, inputs, described, self._own[1])
