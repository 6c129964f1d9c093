"""From a packed list's operators to the steps of our kernels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from .. import ops
from ..errors import Unsupported
from ..kernels import attention, tokens
from ..kernels.embedding import look_up
from ..kernels.functions import ACTIVATIONS
from ..kernels.linear import Write, linear
from ..kernels.program import Workspace
from ..kernels.steps import POSITION, TOKEN, TYPE, Arena, Step
from ..kernels.target import Target
from ..ops import Add, Attention, HeadNorm, Linear, Multiply, Norm, Operator, OperatorList, Quantize, Rotary, of_kind
from ..ops.backend import Backend
from ..ops.panels import COLUMN_STEP, round_up
from . import layout

KERNELS = Backend(
    "our kernels",
    {ops.Embedding, ops.Positions, ops.Neighbours, Norm, HeadNorm, Quantize, Linear, Rotary, Attention, Add, Multiply}
    | {ops.LayerScale},
    "factor types languages row_scales first skipped_id clamps "
    "frequencies table limit scale causal window bias relative fills_cache",
    ACTIVATIONS,
)
# A program's buffers. NARROW has embeddings before their projection. The next four are a decoder's alone, and those
# from ANGLES on hold the rotary angles, one for each set of them.
HIDDEN, QKV, CONTEXT, NORMED, ROUNDED, INNER, NARROW, NEIGHBOURS = range(8)
BUCKET_BIASES, KEYS, MEMORY, SLOT_LISTS, ANGLES = range(8, 13)
_BUFFERS = {ops.HIDDEN: HIDDEN, ops.QKV: QKV, ops.CONTEXT: CONTEXT, ops.ROUNDED: ROUNDED, ops.INNER: INNER}
_BUFFERS |= {ops.NORMED: NORMED, ops.CHANGE: NORMED}  # a block has read its norm before it writes its change
_BUFFERS |= {ops.ENCODED: HIDDEN, ops.BUCKET_BIASES: BUCKET_BIASES, layout.ACROSS: QKV}


class Translator:
    """It holds what its steps point to, apart from the list's own arrays. `widths` and `scratch` are a `Program`'s."""

    scratch = NORMED, ROUNDED, INNER

    def __init__(self, stack: OperatorList, target: Target) -> None:
        self.arena, self.heads, self._target = Arena(), layout.Heads(stack), target
        self.precision = max((op.precision for op in of_kind(Quantize, stack)), default="fp32")  # int8, if any is
        self._rotaries = {op.angles_id: op for op in of_kind(Rotary, stack)}
        narrow = [op.weight.shape[1] for op in of_kind(Linear, stack.embeddings)]
        self.words = NARROW if narrow else HIDDEN

        head, outputs = self.heads.padded_width, {ops.INNER: 0, ops.BUCKET_BIASES: 0}
        for op in of_kind(Linear, chain(*stack.layers)):
            outputs[op.output] = max(outputs.get(op.output, 0), len(op.weight))
        context, inner = self.heads.counts[0] * head, outputs[ops.INNER]
        self.widths = {HIDDEN: stack.width, QKV: sum(self.heads.counts) * head, CONTEXT: context, NORMED: stack.width}
        self.widths |= {INNER: inner, ROUNDED: rounded_width(max(stack.width, context, inner))}
        self.widths |= {NARROW: sum(narrow), NEIGHBOURS: 3 * stack.width * bool(stack.after_first_layer)}
        self.widths |= {BUCKET_BIASES: outputs[ops.BUCKET_BIASES]}
        self.widths |= {ANGLES + number: 2 * head for number in range(len(self._rotaries))}

    def __str__(self) -> str:
        return f"our own {self.precision} kernels for {self._target}"

    def steps(
        self, operators: Iterable[Operator], cached: Callable[[Any], Iterable[Step]] | None = None
    ) -> Iterator[Step]:
        """Neighbouring operators share a step where one kernel does both.

        `cached` is a decoder's. It gives the steps for an attention, or those that keep the encoder's keys or values.
        """
        arena = self.arena
        rounding: Quantize | None = None
        rest: Any = list(operators)
        while rest:
            match rest:
                case [ops.Embedding() as op, *rest]:
                    if isinstance(op.tokens, np.ndarray):
                        scales = (op.factor or 1.0) * (1.0 if op.row_scales is None else op.row_scales)
                        yield look_up(arena, self.words, TOKEN, op.tokens, scales, adds=False)
                    if op.types is not None:
                        yield look_up(arena, self.words, TYPE, op.types)
                case [ops.Positions() as op, Add(), *rest]:
                    yield look_up(arena, self.words, POSITION, op.weight, first=op.first)
                case [Linear(inputs=(ops.HIDDEN,), output=ops.HIDDEN) as op, *rest]:
                    yield from linear(arena, self._target, op, (NARROW, HIDDEN), None, "set")
                case [ops.Neighbours(), Linear() as op, Add(), *rest]:
                    yield from linear(arena, self._target, op, (NEIGHBOURS, HIDDEN), None, "add")
                case [HeadNorm() as norm, Rotary() as rotary, *rest]:
                    yield self._on_heads(norm.output, norm, rotary)
                case [HeadNorm() as norm, *rest]:
                    yield self._on_heads(norm.output, norm, None)
                case [Rotary() as rotary, *rest]:
                    yield self._on_heads(rotary.output, None, rotary)
                case [Norm(output=ops.CHANGE) as norm, Add(), *rest]:
                    yield tokens.add_normed(arena, (NORMED, HIDDEN), norm)
                case [ops.LayerScale() as scale, Add(), *rest]:
                    yield tokens.add_scaled(arena, (NORMED, HIDDEN), scale.weight)
                case [Norm() as norm, Quantize() as rounding, Linear() as op, *_]:
                    yield tokens.prepare(arena, op.weight.shape[1], (*_buffers(norm), ROUNDED), norm, rounding)
                    rest = rest[2:]
                case [Norm() as norm, *rest]:
                    yield tokens.prepare(arena, len(norm.weight), (*_buffers(norm), ROUNDED), norm, None)
                case [Quantize() as rounding, Linear() as op, *_]:
                    source, rest = _BUFFERS[rounding.inputs[0]], rest[1:]
                    yield tokens.prepare(arena, op.weight.shape[1], (source, source, ROUNDED), None, rounding)
                case [Linear() as op, Add() | Multiply() as then, *rest]:
                    write: Write = "add" if isinstance(then, Add) else "multiply"
                    yield from self._linear(replace(op, output=then.output), rounding, write)
                case [Linear(output=layout.REMEMBERED) as op, *rest] if cached:
                    yield from chain(self._linear(replace(op, output=ops.QKV), rounding, "set"), cached(op))
                case [Linear() as op, *rest]:
                    yield from self._linear(op, rounding, "set")
                case [Attention() as op, *rest]:
                    yield from cached(op) if cached else [self.attention(op)]
                case _:
                    raise Unsupported(f"Our kernels have no step that starts with {type(rest[0]).__name__}.")

    def attention(self, op: Attention) -> Step:
        may_round = self.precision != "fp32" and self._target.has_int16
        return attention.attention(self.arena, (QKV, CONTEXT), op, may_round)

    def write_angles(self, space: Workspace, positions: np.ndarray) -> None:
        for number, rotary in enumerate(self._rotaries.values()):
            self._write_angles(rotary, positions, space.rows[ANGLES + number][: len(positions)])

    def _linear(self, op: Linear, rounding: Quantize | None, write: Write) -> Iterator[Step]:
        rounding = rounding if ops.ROUNDED in op.inputs else None
        return linear(self.arena, self._target, op, _buffers(op), rounding, write)

    def _on_heads(self, buffer: str, norm: Norm | None, rotary: Rotary | None) -> Step:
        """On the query's, the key's or the value's part of QKV."""
        place, heads = (ops.QUERY, ops.KEY, ops.VALUE).index(buffer), self.heads
        start, stop = (heads.padded_width * sum(heads.counts[:end]) for end in (place, place + 1))
        angles = ANGLES + list(self._rotaries).index(rotary.angles_id) if rotary else None
        return tokens.rotate(self.arena, QKV, range(start, stop, heads.padded_width), heads.width, norm, angles)

    def _write_angles(self, op: Rotary, positions: np.ndarray, rows: np.ndarray) -> None:
        """For each token, a padded head of cosines, and one of signed sines. Past the pairs, nothing turns."""
        if op.frequencies is None:
            sin, cos = np.split(op.table[positions], 2, axis=1)
        else:
            turns = positions[:, None].astype(np.float32) * op.frequencies
            cos, sin = np.cos(turns) * np.float32(op.scale), np.sin(turns) * np.float32(op.scale)
        head, turned = self.heads.padded_width, 2 * op.pairs
        rows[:, :turned:2], rows[:, 1:turned:2], rows[:, turned:head] = cos, cos, 1
        rows[:, head : head + turned : 2], rows[:, head + 1 : head + turned : 2] = -sin, sin


def word_embeddings(op: ops.Embedding, ids: np.ndarray) -> np.ndarray:
    """From a table that is `Panels`, as a generator's is, since its output layer may share it."""
    return op.tokens.rows(ids) * np.float32(op.factor or 1)


def rounded_width(inputs: int) -> int:
    """In float32 values, a row that holds so many in bfloat16, or twice in int8 with a scale in each half."""
    return round_up(inputs) // 2 + COLUMN_STEP


def _buffers(op: Operator) -> tuple[int, int]:
    return _BUFFERS[op.inputs[0]], _BUFFERS[op.output]
