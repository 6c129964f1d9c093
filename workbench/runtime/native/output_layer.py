"""A decoder's output layer, which can be most of the bytes that a step reads.

Only a few tokens can come next. So a copy in int8 scores them all, with a bound on its error, and the layer itself
then computes only the stretches of the vocabulary that may hold one of those few.
"""

import numpy as np

from .. import ops
from ..kernels import tokens
from ..kernels.linear import linear
from ..kernels.program import Program
from ..kernels.steps import Arena
from ..kernels.target import Target
from ..kernels.threads import Threads
from ..ops import Linear, Operators, Quantize
from ..ops.panels import COLUMN_STEP, padded, round_up
from .translation import rounded_width

MARGIN = 4.0  # every logit that is within so much of the best estimate is exact
_SOURCE, _ROUNDED, _LOGITS, _CHOSEN = range(4)
_NO_SEGMENTS = np.zeros((0, 4), np.int64)


class OutputLayer:
    def __init__(self, head: Operators, target: Target, threads: Threads) -> None:
        screen, layer, ending = head
        assert isinstance(screen, ops.Screen) and isinstance(layer, Linear) and isinstance(ending, ops.Output)
        (self._vocabulary, width), self._softcap, self._head = layer.weight.shape, ending.softcap, head
        self._errors = padded(screen.errors, COLUMN_STEP).reshape(-1, COLUMN_STEP).max(axis=1)
        self._starts, self._arena = np.arange(0, self._vocabulary, COLUMN_STEP), (arena := Arena())

        rounding, copy = Quantize(narrow=True, twice=True), Linear(screen.weight, layer.bias, scales=screen.scales)
        steps = [tokens.prepare(arena, width, (_SOURCE, _SOURCE, _ROUNDED), None, rounding)]
        steps += linear(arena, target, copy, (_ROUNDED, _LOGITS), rounding, "set")
        self._estimate = range(len(steps))
        steps += linear(arena, target, layer, (_SOURCE, _LOGITS), None, "set", _CHOSEN)
        self._compute = range(self._estimate.stop, len(steps))
        widths = {_SOURCE: 0, _ROUNDED: rounded_width(width), _LOGITS: 0, _CHOSEN: 0}
        self._program = Program(target, threads, steps, widths, [_ROUNDED])

    def exact(self, hidden: np.ndarray) -> np.ndarray:
        """From (rows, width) to (rows, vocabulary)."""
        logits = self._blank(hidden)
        self._run(self._compute, hidden, logits, np.arange(len(self._starts)))
        return self._capped(logits[:, : self._vocabulary])

    def screened(self, hidden: np.ndarray, exact_from: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The logits, and each row's floor. Any logit that is only an estimate lies under that, and so does its truth.

        Those of the tokens from `exact_from` on are all exact.
        """
        logits = self._blank(hidden)
        self._run(self._estimate, hidden, logits, self._starts[:0])
        peaks = np.maximum.reduceat(logits[:, : self._vocabulary], self._starts, axis=1)
        floors, lengths = peaks.max(axis=1) - MARGIN, np.sqrt(np.einsum("rw,rw->r", hidden, hidden))
        is_chosen = ~(peaks + lengths[:, None] * self._errors < floors[:, None])
        if exact_from is not None:
            is_chosen[:, exact_from // COLUMN_STEP :] = True
        chosen = np.flatnonzero(is_chosen.any(axis=0))
        # A row's logits must not depend on the other rows, so it gets back the estimates that only they replaced.
        stretches, (rows, places) = logits.reshape(len(logits), -1, COLUMN_STEP), (~is_chosen[:, chosen]).nonzero()
        estimates = stretches[rows, chosen[places]]
        self._run(self._compute, hidden, logits, chosen)
        stretches[rows, chosen[places]] = estimates
        return self._capped(logits[:, : self._vocabulary]), self._capped(floors)

    def _blank(self, hidden: np.ndarray) -> np.ndarray:
        return np.empty((len(hidden), round_up(self._vocabulary)), np.float32)

    def _run(self, steps: range, hidden: np.ndarray, logits: np.ndarray, stretches: np.ndarray) -> None:
        source, chosen = padded(hidden, COLUMN_STEP), np.concatenate([[len(stretches)], stretches], dtype=np.int64)
        with self._program.workspace(0) as space:
            for buffer, array in ((_SOURCE, source), (_LOGITS, logits), (_CHOSEN, chosen)):
                space.point(buffer, array)
            self._program.run(space, steps, _NO_SEGMENTS, np.empty((0, len(hidden)), np.int32))

    def _capped(self, logits: np.ndarray) -> np.ndarray:
        return self._softcap * np.tanh(logits / self._softcap) if self._softcap else logits
