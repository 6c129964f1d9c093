"""A list's embeddings and layers as one program of our kernels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np

from .. import ops
from ..errors import Unsupported
from ..kernels import attention, tokens
from ..kernels.embedding import look_up
from ..kernels.functions import ACTIVATIONS
from ..kernels.linear import Write, linear
from ..kernels.program import Program
from ..kernels.steps import COLUMN, POSITION, TOKEN, TYPE, Arena, Step
from ..kernels.target import Target
from ..kernels.threads import Threads
from ..ops import Add, Attention, HeadNorm, Linear, Multiply, Norm, Operator, OperatorList, Quantize, Rotary, of_kind
from ..ops.backend import Backend
from ..ops.panels import round_up
from .layout import Heads

KERNELS = Backend(
    "our kernels",
    {ops.Embedding, ops.Positions, ops.Neighbours, Norm, HeadNorm, Quantize, Linear, Rotary, Attention, Add, Multiply},
    "factor types languages row_scales first skipped_id clamps "
    "frequencies table limit scale causal window bias relative fills_cache",
    ACTIVATIONS,
)
# Where a run may start or stop: before the words are looked up, after that, and before the first layer.
WORDS, OTHER_EMBEDDINGS, LAYERS = range(3)
# The program's buffers. Those from ANGLES on hold the rotary angles, one for each set of them.
HIDDEN, QKV, CONTEXT, NORMED, ROUNDED, INNER, NARROW, NEIGHBOURS, ANGLES = range(9)
_BUFFERS = {ops.HIDDEN: HIDDEN, ops.QKV: QKV, ops.CONTEXT: CONTEXT, ops.ROUNDED: ROUNDED, ops.INNER: INNER}
_BUFFERS |= {ops.NORMED: NORMED, ops.CHANGE: NORMED}  # a block has read its norm before it writes its change


def unsupported_reason(stack: OperatorList) -> str | None:
    """Why our kernels cannot run a list or an outline up to its head, if they cannot."""
    if missing := KERNELS.lacks(replace(stack, head=())):
        return f"they lack {missing}"
    if stack.attention.head_width > attention.WIDEST_HEAD:
        return f"they take heads up to {attention.WIDEST_HEAD} wide"
    return None


class NativeStack:
    """It runs a list that `layout.packed` has made. Where `Embedding.tokens` is None, the caller looks up the words."""

    def __init__(self, stack: OperatorList, target: Target, threads: Threads) -> None:
        if reason := unsupported_reason(stack):
            raise Unsupported(f"Our kernels cannot run this model, as {reason}.")
        self.stack, self._target, self._arena, self._heads = stack, target, Arena(), Heads(stack)
        self._rotaries = {op.angles_id: op for op in of_kind(Rotary, stack)}
        self._sees_holes = any(op.by_distance or op.causal for op in of_kind(Attention, stack))
        narrow = [op.weight.shape[1] for op in of_kind(Linear, stack.embeddings)]  # before a projection
        self._words, self._width = NARROW if narrow else HIDDEN, stack.width

        embeddings = list(self._steps(stack.embeddings))
        words = int(any(op.tokens is not None for op in of_kind(ops.Embedding, stack.embeddings)))
        layers = {layer: list(self._steps(layer)) for layer in dict.fromkeys(stack.layers)}  # a shared one once
        first, *others = map(layers.__getitem__, stack.layers)
        sections = [embeddings[:words], embeddings[words:], [*first, *self._steps(stack.after_first_layer)], *others]
        sections.append(list(self._steps(stack.final)))
        self._starts = [0, *accumulate(map(len, sections))]

        head, context = self._heads.padded_width, self._heads.counts[0] * self._heads.padded_width
        inner = max(len(op.weight) for op in of_kind(Linear, chain(*stack.layers)) if op.output == ops.INNER)
        widths = {HIDDEN: stack.width, QKV: sum(self._heads.counts) * head, CONTEXT: context, NORMED: stack.width}
        widths |= {INNER: inner, ROUNDED: round_up(max(stack.width, context, inner)) // 2}
        widths |= {NARROW: narrow[0]} if narrow else {}
        widths |= {NEIGHBOURS: 3 * stack.width} if stack.after_first_layer else {}
        widths |= {ANGLES + number: 2 * head for number in range(len(self._rotaries))}
        self._program = Program(target, threads, list(chain(*sections)), widths, scratch=(NORMED, ROUNDED, INNER))

    def __str__(self) -> str:
        precision = max((op.precision for op in of_kind(Quantize, self.stack)), default="fp32")  # int8, if any is
        return f"our own {precision} kernels for {self._target}"

    def run(
        self,
        table: np.ndarray,
        lengths: Sequence[int],
        given: np.ndarray | None = None,
        start: int = WORDS,
        stop: int | None = None,
        kept: list[np.ndarray] | None = None,
    ) -> np.ndarray:
        """The hidden states, as (tokens, width), of rows that lie end to end. `table` is as (fields, tokens).

        `given` is what comes before the section `start`. `kept` gets the last layer's keys and values.
        """
        count, stop = table.shape[1], len(self._starts) - 1 if stop is None else stop
        segments = attention.segments(lengths, table[COLUMN] if self._sees_holes else None)
        with self._program.workspace(count) as space:
            hidden = space.rows[HIDDEN][:count, : self._width]
            if given is not None:
                rows = space.rows[HIDDEN if start >= LAYERS else self._words][:count]
                rows[:, : given.shape[1]], rows[:, given.shape[1] :] = given, 0
            for number, rotary in enumerate(self._rotaries.values()):
                self._write_angles(rotary, table[POSITION], space.rows[ANGLES + number][:count])
            if self.stack.after_first_layer and start <= LAYERS < stop:  # it reads the first layer's input
                self._program.run(space, range(self._starts[start], self._starts[LAYERS]), segments, table)
                start = LAYERS
                space.rows[NEIGHBOURS][:count, : 3 * self._width] = _neighbours(hidden, table[COLUMN], lengths)
            self._program.run(space, range(self._starts[start], self._starts[stop]), segments, table)
            if kept is not None:
                joined = space.rows[QKV][:count, : sum(self._heads.counts) * self._heads.padded_width]
                _, keys, values = self._heads.split(joined.T)
                kept += [part.T.copy().reshape(count, -1, self._heads.width) for part in (keys, values)]
            return hidden.copy()

    def _steps(self, operators: Iterable[Operator]) -> Iterator[Step]:
        """Neighbouring operators share a step where one kernel does both."""
        arena = self._arena
        rounding: Quantize | None = None
        rest: Any = list(operators)
        while rest:
            match rest:
                case [ops.Embedding() as op, *rest]:
                    if op.tokens is not None:
                        scales = (op.factor or 1.0) * (1.0 if op.row_scales is None else op.row_scales)
                        yield look_up(arena, self._words, TOKEN, op.tokens, scales, adds=False)
                    if op.types is not None:
                        yield look_up(arena, self._words, TYPE, op.types)
                case [ops.Positions() as op, Add(), *rest]:
                    yield look_up(arena, self._words, POSITION, op.weight, first=op.first)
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
                case [Linear() as op, *rest]:
                    yield from self._linear(op, rounding, "set")
                case [Attention() as op, *rest]:
                    yield attention.attention(arena, (QKV, CONTEXT), op)
                case _:
                    raise Unsupported(f"Our kernels have no step that starts with {type(rest[0]).__name__}.")

    def _linear(self, op: Linear, rounding: Quantize | None, write: Write) -> Iterator[Step]:
        rounding = rounding if ops.ROUNDED in op.inputs else None
        return linear(self._arena, self._target, op, _buffers(op), rounding, write)

    def _on_heads(self, buffer: str, norm: Norm | None, rotary: Rotary | None) -> Step:
        """On the query's, the key's or the value's part of QKV."""
        place, heads = (ops.QUERY, ops.KEY, ops.VALUE).index(buffer), self._heads
        start, stop = (heads.padded_width * sum(heads.counts[:end]) for end in (place, place + 1))
        angles = ANGLES + list(self._rotaries).index(rotary.angles_id) if rotary else None
        return tokens.rotate(self._arena, QKV, range(start, stop, heads.padded_width), heads.width, norm, angles)

    def _write_angles(self, op: Rotary, positions: np.ndarray, rows: np.ndarray) -> None:
        """For each token, a padded head of cosines, and one of signed sines. Past the pairs, nothing turns."""
        if op.frequencies is None:
            sin, cos = np.split(op.table[positions], 2, axis=1)
        else:
            turns = positions[:, None].astype(np.float32) * op.frequencies
            cos, sin = np.cos(turns) * np.float32(op.scale), np.sin(turns) * np.float32(op.scale)
        head, turned = self._heads.padded_width, 2 * op.pairs
        rows[:, :turned:2], rows[:, 1:turned:2], rows[:, turned:head] = cos, cos, 1
        rows[:, head : head + turned : 2], rows[:, head + 1 : head + turned : 2] = -sin, sin


def _buffers(op: Operator) -> tuple[int, int]:
    return _BUFFERS[op.inputs[0]], _BUFFERS[op.output]


def _neighbours(x: np.ndarray, columns: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    touch = np.diff(columns) == 1  # each token and the next
    touch[np.cumsum(lengths)[:-1] - 1] = False
    before, after = (np.where(touch[:, None], rows, 0) for rows in (x[:-1], x[1:]))
    return np.hstack([np.pad(before, [(1, 0), (0, 0)]), x, np.pad(after, [(0, 1), (0, 0)])])
