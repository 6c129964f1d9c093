"""The pass that lays out a list's weights for our kernels, and the way back from it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .. import ops
from ..kernels.attention import HEAD_STEP
from ..kernels.steps import Arena
from ..ops import Linear, Operator, OperatorList, Operators, Quantize, of_kind
from ..ops.panels import COLUMN_STEP, Panels, padded, round_up
from ..ops.passes import join_projections, rearrange

DEEPEST = 768  # inputs that a matmul in float sums at once, where it can stop, so that its panels stay in cache


class Heads:
    """Our kernels pad each head, and turn neighbouring values. Where a model turns two halves, they are interleaved."""

    def __init__(self, stack: OperatorList) -> None:
        sizes, rotary = stack.attention, stack.find(ops.Rotary)
        self.counts = sizes.heads, sizes.key_heads, sizes.key_heads
        self.width, self.padded_width = sizes.head_width, round_up(sizes.head_width, HEAD_STEP)
        halves, plain = 2 * rotary.pairs if rotary and rotary.frequencies is not None else 0, np.arange(self.width)
        self.order = np.concatenate([plain[:halves].reshape(2, halves // 2).T.ravel(), plain[halves:]])

    def laid_out(self, array: np.ndarray, turns: bool = False) -> np.ndarray:
        """Along the first axis. `turns` is for queries and keys."""
        heads = array.reshape(-1, self.width, *array.shape[1:])
        heads = padded(heads[:, self.order] if turns else heads, HEAD_STEP, *[1] * (array.ndim - 1))
        return heads.reshape(-1, *array.shape[1:])

    def restored(self, array: np.ndarray, turns: bool = False) -> np.ndarray:
        """From `laid_out`."""
        heads = array.reshape(-1, self.padded_width, *array.shape[1:])
        return heads[:, self.order.argsort() if turns else slice(self.width)].reshape(-1, *array.shape[1:])

    def split(self, joined: np.ndarray) -> list[np.ndarray]:
        """The model's own query, key and value, along the first axis."""
        query, key, value = np.split(joined, self.padded_width * np.cumsum(self.counts[:2]))
        return [self.restored(query, True), self.restored(key, True), self.restored(value)]


def packed(stack: OperatorList, arena: Arena, convert: Callable[[Any], np.ndarray] = np.asarray) -> OperatorList:
    """With NumPy's arrays, and `Panels` for all matrices but the head's. `convert` reads another kind of array."""
    heads, known = Heads(stack), dict[int, np.ndarray]()
    turned, plain = partial(heads.laid_out, turns=True), heads.laid_out
    changes: Any = {ops.QUERY: turned, ops.KEY: turned, ops.VALUE: plain, ops.CONTEXT: plain}

    def shared(array: Any) -> np.ndarray:
        if id(array) not in known:
            known[id(array)] = convert(array)
        return known[id(array)]

    def section(operators: Operators) -> Operators:
        """A matrix is converted only when its turn comes, so that few are held twice."""
        own = tuple(op.with_arrays(convert if isinstance(op, Linear) else shared) for op in operators)
        own = join_projections(tuple(rearrange(own, changes)), np) if of_kind(ops.Attention, own) else own
        return tuple(_packed(own, heads, arena))

    return replace(replace(stack, head=()).map(section), head=tuple(op.with_arrays(shared) for op in stack.head))


def with_panels(op: Linear, precision: str, arena: Arena) -> Linear:
    """A sum in float can be made in parts, unless something other than an addition follows it."""
    is_deep = op.output == ops.CHANGE or (op.output != ops.UP and op.weight.shape[1] > 2 * DEEPEST)
    deepest = DEEPEST if is_deep and precision != "int8" and not op.activation else None
    return replace(op, weight=Panels.of(op.weight, precision, deepest, arena.copy))


def _packed(operators: Operators, heads: Heads, arena: Arena) -> Iterator[Operator]:
    for op, rounding in _with_roundings(operators):
        if isinstance(op, Linear):
            yield with_panels(op, rounding.precision if rounding else "fp32", arena)
        elif isinstance(op, ops.HeadNorm):
            yield op.with_arrays(lambda values: values[heads.order])
        elif isinstance(op, ops.Embedding | ops.Positions):
            yield op.with_arrays(lambda table: padded(table, COLUMN_STEP) if table.ndim == 2 else table)
        else:
            yield op


def matrices(layer: Operators, heads: Heads) -> Iterator[np.ndarray]:
    """Those of a packed layer, in the model's own order and shapes. Any rounding stays in them."""
    for op, rounding in _with_roundings(layer):
        if not isinstance(op, Linear):
            continue
        matrix = op.weight.matrix() if op.scales is None else op.weight.matrix() * op.scales[:, None]
        if rounding and rounding.divisor is not None:
            matrix /= rounding.divisor + (rounding.divisor == 0)  # as it is in the padding of a head
        if op.output == ops.QKV:
            yield from heads.split(matrix)
        else:
            yield heads.restored(matrix.T).T if (rounding or op).inputs == (ops.CONTEXT,) else matrix


def _with_roundings(operators: Operators) -> Iterator[tuple[Operator, Quantize | None]]:
    """Each operator, with the one that rounded its input."""
    rounding = None
    for op in operators:
        yield op, rounding if ops.ROUNDED in op.inputs else None
        rounding = op if isinstance(op, Quantize) else rounding
