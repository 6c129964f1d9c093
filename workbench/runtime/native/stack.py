"""An encoder's embeddings and layers as one program of our kernels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np

from .. import ops
from ..errors import Unsupported
from ..kernels import attention
from ..kernels.program import Program
from ..kernels.steps import COLUMN, POSITION
from ..kernels.target import Target
from ..kernels.threads import Threads
from ..ops import Attention, OperatorList, of_kind
from .translation import CONTEXT, HIDDEN, KERNELS, NEIGHBOURS, QKV, Translator

# Where a run may start or stop: before the words are looked up, after that, and before the first layer.
WORDS, OTHER_EMBEDDINGS, LAYERS = range(3)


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
        self.stack, self._width, self._translator = stack, stack.width, Translator(stack, target)
        self._sees_holes = any(op.by_distance or op.causal for op in of_kind(Attention, stack))
        steps = self._translator.steps
        embeddings = list(steps(stack.embeddings))
        words = int(any(isinstance(op.tokens, np.ndarray) for op in of_kind(ops.Embedding, stack.embeddings)))
        layers = {layer: list(steps(layer)) for layer in dict.fromkeys(stack.layers)}  # a shared one once
        first, *others = map(layers.__getitem__, stack.layers)
        sections = [embeddings[:words], embeddings[words:], [*first, *steps(stack.after_first_layer)], *others]
        sections.append(list(steps(stack.final)))
        self._starts = [0, *accumulate(map(len, sections))]
        self._program = Program(target, threads, list(chain(*sections)), self._translator.widths, Translator.scratch)
        self._after_attention = 1 + max(number for number, step in enumerate(chain(*sections)) if step.mixes_tokens)

    def __str__(self) -> str:
        return str(self._translator)

    def run(
        self,
        table: np.ndarray,
        lengths: Sequence[int],
        given: np.ndarray | None = None,
        start: int = WORDS,
        stop: int | None = None,
        kept: list[np.ndarray] | None = None,
        first_only: bool = False,
    ) -> np.ndarray:
        """The hidden states, as (tokens, width), of rows that lie end to end. `table` is as (fields, tokens).

        `given` is what comes before the section `start`. `kept` gets the last layer's keys and values.
        With `first_only`, only each row's first token goes on after the last attention, and is returned.
        """
        count, stop = table.shape[1], len(self._starts) - 1 if stop is None else stop
        segments = attention.segments(lengths, table[COLUMN] if self._sees_holes else None)
        with self._program.workspace(count) as space:
            hidden = space.rows[HIDDEN][:count, : self._width]
            if given is not None:
                space.fill(HIDDEN if start >= LAYERS else self._translator.words, given)
            self._translator.write_angles(space, table[POSITION])
            if self.stack.after_first_layer and start <= LAYERS < stop:  # it reads the first layer's input
                self._program.run(space, range(self._starts[start], self._starts[LAYERS]), segments, table)
                start = LAYERS
                space.fill(NEIGHBOURS, _neighbours(hidden, table[COLUMN], lengths))
            begin = self._starts[start]
            if first_only:
                self._program.run(space, range(begin, begin := self._after_attention), segments, table)
                firsts = np.cumsum(lengths) - lengths
                for rows in (space.rows[HIDDEN], space.rows[CONTEXT]):
                    rows[: len(firsts)] = rows[firsts]
                table, hidden = table[:, firsts], hidden[: len(firsts)]
            self._program.run(space, range(begin, self._starts[stop]), segments, table)
            if kept is not None:
                heads = self._translator.heads
                joined = space.rows[QKV][:count, : sum(heads.counts) * heads.padded_width]
                _, keys, values = heads.split(joined.T)
                kept += [part.T.copy().reshape(count, -1, heads.width) for part in (keys, values)]
            return hidden.copy()


def _neighbours(x: np.ndarray, columns: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    touch = np.diff(columns) == 1  # each token and the next
    touch[np.cumsum(lengths)[:-1] - 1] = False
    before, after = (np.where(touch[:, None], rows, 0) for rows in (x[:-1], x[1:]))
    return np.hstack([np.pad(before, [(1, 0), (0, 0)]), x, np.pad(after, [(0, 1), (0, 0)])])
