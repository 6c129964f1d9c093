"""A saved operator list on our own kernels: from rows of token ids, images or audio to the model's outputs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from .. import ops
from ..cores import thread_count
from ..errors import BadArgument, Unsupported
from ..kernels import compiling, host
from ..kernels.steps import COLUMN, POSITION, TOKEN, TOKEN_FIELDS, TYPE
from ..kernels.target import Target
from ..kernels.threads import TURN, OwnThreads, Threads
from ..ops import OperatorList, Operators, storage
from ..ops.panels import Panels
from .front import Front, without_front
from .heads import Head
from .stack import OTHER_EMBEDDINGS, NativeStack
from .translation import word_embeddings


def own_threads(count: int | None) -> tuple[Target, Threads]:
    """This machine's target, and the runtime's own threads for it."""
    if not (target := host.host()):
        raise Unsupported(f"This model runs on our own kernels, but {host.missing()}. Ship its ONNX variant here.")
    return target, OwnThreads(target, thread_count(count))


class NativeModel:
    """Threads may share it, and a forked worker may go on using it."""

    def __init__(self, stack: OperatorList, target: Target, threads: Threads, pooling: Operators = ()) -> None:
        """`stack` is from `layout.packed`. `pooling` is an embedder's, and follows the list's own head."""
        self._threads, self._stack = threads, NativeStack(without_front(stack), target, threads)
        self._front = Front(stack.embeddings, self._stack, target, threads) if stack.has_front else None
        self._head = Head((*stack.head, *pooling), target, self._threads)
        self._words, positions = stack.find(ops.Embedding), stack.find(ops.Positions)
        self._longest, self._skipped_id = stack.longest, positions and positions.skipped_id

    @classmethod
    def load(
        cls, folder: Path, threads: int | None = None, pooling: Operators = (), cache: Path | None = None
    ) -> "NativeModel":
        """The weights are mapped from `folder`. Compiled kernels are kept in `cache`, where that can be written to."""
        with compiling.keeping_in(cache):
            return cls(storage.load(folder), *own_threads(threads), pooling)

    def describe(self) -> str:
        return f"{self._stack}, on {self._threads.count} thread{'s' * (self._threads.count > 1)}"

    def __call__(self, ids: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None = None) -> list[np.ndarray]:
        """For each row, (outputs,) if the model pools it, and else (tokens, outputs)."""
        lengths = [len(row) for row in ids]
        spans = list(pairwise(accumulate(lengths, initial=0)))
        if not spans:
            return []
        if not min(lengths) or max(lengths) > (self._longest or max(lengths)):
            raise BadArgument(f"A row must have from 1 to {self._longest or 'any number of'} tokens.")
        table = self._table(ids, types, spans)
        with self._turn():
            if self._words and isinstance(self._words.tokens, Panels):
                hidden = self._stack.run(table, lengths, word_embeddings(self._words, table[TOKEN]), OTHER_EMBEDDINGS)
            else:
                hidden = self._stack.run(table, lengths)
            outputs = self._head(hidden, ids)
        return list(outputs) if self._head.pools else [outputs[start:stop] for start, stop in spans]

    def on_arrays(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The same, for a model with a front end. `Front.encode` has the shape of an input."""
        if not self._front:
            raise BadArgument("This model takes token ids, and no images or audio.")
        with self._turn():
            states = [buffers[ops.HIDDEN] for buffers in self._front.encode(inputs, self._head.reads_first_only)]
            outputs = [self._head(rows, [range(len(rows))]) for rows in states]
        return [rows[0] for rows in outputs] if self._head.pools else outputs

    def _turn(self) -> AbstractContextManager[object]:
        """Callers wait for the threads here, where they hold no buffers yet."""
        return TURN if self._threads.count > 1 else nullcontext()

    def _table(
        self, ids: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None, spans: list[tuple[int, int]]
    ) -> np.ndarray:
        if not (words := self._words):
            raise BadArgument("This model takes images or audio, and no token ids.")
        table = np.zeros((len(TOKEN_FIELDS), spans[-1][1]), np.int32)
        for number, (start, stop) in enumerate(spans):
            row = table[:, start:stop]
            row[TOKEN], row[COLUMN : POSITION + 1] = ids[number], np.arange(stop - start)
            if types is not None:
                row[TYPE] = types[number]
            if self._skipped_id is not None:
                row[POSITION] = ops.positions_after(self._skipped_id, row[TOKEN, None] != self._skipped_id)[0]
        largest = table[TOKEN : TYPE + 1].view(np.uint32).max(axis=1).tolist()  # as unsigned, negatives are huge
        for name, found, rows in zip(("token id", "token type"), largest, (words.tokens, words.types), strict=True):
            if rows is not None and found >= len(rows):
                raise BadArgument(f"A {name} is outside this model's range of 0 to {len(rows) - 1}.")
        return table
