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
from ..ops.panels import COLUMN_STEP, Panels, exact_precision, padded, round_up
from ..ops.passes import join_projections, rearrange

# A decoder's buffers here: the query of cross-attention, the keys or values that it will read, and the logits.
ACROSS, REMEMBERED, LOGITS = "across", "remembered", "logits"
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
    changes: Any = {
        ops.QUERY: turned,
        ops.KEY: turned,
        ops.VALUE: plain,
        ops.CONTEXT: plain,
        ACROSS: plain,
        REMEMBERED: plain,
    }

    def shared(array: Any) -> np.ndarray:
        if id(array) not in known:
            known[id(array)] = convert(array)
        return known[id(array)]

    def section(operators: Operators) -> Operators:
        """A matrix is converted only when its turn comes, so that few are held twice."""
        own = tuple(op.with_arrays(convert if isinstance(op, Linear) else shared) for op in operators)
        own = tuple(rearrange(tuple(_with_cross_attention_apart(own)), changes))
        own = join_projections(own, np) if of_kind(ops.Attention, own) else own
        return tuple(_packed(own, heads, arena))

    return replace(replace(stack, head=()).map(section), head=tuple(op.with_arrays(shared) for op in stack.head))


def packed_decoder(
    stack: OperatorList, inside: OperatorList, arena: Arena, convert: Callable[[Any], np.ndarray] = np.asarray
) -> OperatorList:
    """`inside` is its layers and its memory, from `packed`. This adds the two ends, with the output layer.

    Its table of words becomes `Panels`, which an output layer that is tied to it shares.
    """
    (words, *others), (ending,) = stack.embeddings, of_kind(ops.Output, stack.head)
    assert isinstance(words, ops.Embedding)
    *final, output = (op for op in (*stack.final, *stack.head) if not isinstance(op, ops.Scale | ops.Output))
    assert isinstance(output, Linear)
    if scale := stack.find(ops.Scale):  # the last norm takes it over
        final[0] = final[0].with_arrays(lambda values: values * scale.factor)
    if ending.offset is not None:
        offset = ending.offset.reshape(-1)
        output = replace(output, bias=offset if output.bias is None else output.bias + offset)
    rest = replace(stack, embeddings=tuple(others), final=(*final, replace(output, output=LOGITS)), head=())
    done = packed(replace(rest, memory=(), layers=stack.layers[:1]), arena, convert)
    *final, packed_output = done.final
    assert isinstance(packed_output, Linear)
    if words.tokens is output.weight:
        words = replace(words, tokens=packed_output.weight)
    else:
        words = replace(words, tokens=with_panels(Linear(convert(words.tokens), None), None, arena).weight)
    head = packed_output, ops.Output(ending.softcap)
    return replace(inside, embeddings=(words, *done.embeddings), final=tuple(final), head=head)


def with_panels(op: Linear, precision: str | None, arena: Arena) -> Linear:
    """`precision` is that of its rounded input. With none, it takes the narrowest that holds its weights exactly.

    A sum in float can be made in parts, unless something other than an addition follows it.
    """
    precision = precision or exact_precision(op.weight)
    is_deep = op.output == ops.CHANGE or (op.output != ops.UP and op.weight.shape[1] > 2 * DEEPEST)
    deepest = DEEPEST if is_deep and precision != "int8" and not op.activation else None
    return replace(op, weight=Panels.of(op.weight, precision, deepest, arena.copy))


def _packed(operators: Operators, heads: Heads, arena: Arena) -> Iterator[Operator]:
    for op, rounding in _with_roundings(operators):
        if isinstance(op, Linear):
            yield with_panels(op, rounding.precision if rounding else None, arena)
        elif isinstance(op, ops.HeadNorm):
            yield op.with_arrays(lambda values: values[heads.order])
        elif isinstance(op, ops.Embedding | ops.Positions):
            yield op.with_arrays(lambda table: padded(table, COLUMN_STEP) if table.ndim == 2 else table)
        else:
            yield op


def matrices(section: Operators, heads: Heads) -> Iterator[np.ndarray]:
    """Those of a packed section, in the model's own order and shapes. Any rounding stays in them."""
    for op, rounding in _with_roundings(section):
        if not isinstance(op, Linear):
            continue
        matrix = op.weight.matrix() if op.scales is None else op.weight.matrix() * op.scales[:, None]
        if rounding and rounding.divisor is not None:
            matrix /= rounding.divisor + (rounding.divisor == 0)  # as it is in the padding of a head
        if op.output == ops.QKV:
            yield from heads.split(matrix)
        elif op.output in (ACROSS, REMEMBERED):
            yield heads.restored(matrix)
        else:
            yield heads.restored(matrix.T).T if (rounding or op).inputs == (ops.CONTEXT,) else matrix


def _with_cross_attention_apart(operators: Operators) -> Iterator[Operator]:
    for op, following in zip(operators, (*operators[1:], None), strict=False):
        if isinstance(following, ops.Attention) and following.across:
            yield replace(op, output=ACROSS)
        else:
            yield replace(op, output=REMEMBERED) if op.output.startswith(ops.MEMORY) else op


def _with_roundings(operators: Operators) -> Iterator[tuple[Operator, Quantize | None]]:
    """Each operator, with the one that rounded its input."""
    rounding = None
    for op in operators:
        yield op, rounding if ops.ROUNDED in op.inputs else None
        rounding = op if isinstance(op, Quantize) else rounding
