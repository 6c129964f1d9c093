"""A decoder's output layer, which can be most of the bytes that a step reads.

Only a few tokens can come next. So a copy in int8 scores them all, with a bound on its error, and the layer itself
then computes only the stretches of the vocabulary that may hold one of those few.

So greedy search chooses as it would on exact logits. If bans leave none of those few, it computes them all. Beam search
and sampling compute them all too, except in a lossy decoder, where they keep the estimates for the unlikely tokens.
"""

import numpy as np

from .. import ops
from ..kernels import tokens, vocabulary
from ..kernels.linear import linear
from ..kernels.program import Program
from ..kernels.steps import Arena
from ..kernels.target import Target
from ..kernels.threads import Threads
from ..kernels.vocabulary import CHOSEN, FIRST_CHOSEN, FLOOR, PEAK, TOTAL
from ..ops import Linear, Operators, Quantize
from ..ops.panels import COLUMN_STEP, round_up
from ..search import Logits
from ..search.processors import BANNED, log_sum_exp
from .translation import rounded_width

_SOURCE, _ROUNDED, _LOGITS, _SUMMARY = range(4)
_NO_SEGMENTS = np.zeros((0, 4), np.int64)


class OutputLayer:
    def __init__(self, head: Operators, target: Target, threads: Threads) -> None:
        screen, layer, ending = self._head = head
        assert isinstance(screen, ops.Screen) and isinstance(layer, Linear) and isinstance(ending, ops.Output)
        (self._vocabulary, width), self._softcap, self._arena = layer.weight.shape, ending.softcap, (arena := Arena())
        rounding, copy = Quantize(narrow=True, twice=True), Linear(screen.weight, layer.bias, scales=screen.scales)
        sum_up = vocabulary.sum_up((_LOGITS, _SUMMARY), self._vocabulary)
        exact = [*linear(arena, target, layer, (_SOURCE, _LOGITS), None, "set"), sum_up]
        screened = [
            tokens.prepare(arena, width, (_SOURCE, _SOURCE, _ROUNDED), None, rounding),
            *linear(arena, target, copy, (_ROUNDED, _LOGITS), rounding, "set"),
            vocabulary.choose(arena, (_SOURCE, _LOGITS, _SUMMARY), screen.errors, width),
            *linear(arena, target, layer, (_SOURCE, _LOGITS), None, "set", _SUMMARY),
            sum_up,
        ]
        self._exact, self._screened = range(len(exact)), range(len(exact), len(exact) + len(screened))
        stretches = round_up(self._vocabulary) // COLUMN_STEP
        widths = {_SOURCE: width, _ROUNDED: rounded_width(width), _LOGITS: 0, _SUMMARY: CHOSEN + stretches}
        self._program = Program(target, threads, exact + screened, widths, [_ROUNDED])

    def exact(self, hidden: np.ndarray) -> Logits:
        """From (rows, width)."""
        return self._run(self._exact, hidden, 0)._replace(floors=np.full(len(hidden), BANNED))

    def screened(self, hidden: np.ndarray, exact_from: int | None = None) -> Logits:
        """The logits of the tokens from `exact_from` on are all exact."""
        return self._run(self._screened, hidden, self._vocabulary if exact_from is None else exact_from // COLUMN_STEP)

    def _run(self, steps: range, hidden: np.ndarray, first_chosen: int) -> Logits:
        logits = np.empty((len(hidden), round_up(self._vocabulary)), np.float32)
        with self._program.workspace(len(hidden)) as space:
            summary = space.rows[_SUMMARY][: len(hidden)]
            summary[:, FIRST_CHOSEN] = first_chosen
            space.fill(_SOURCE, hidden)
            space.point(_LOGITS, logits)
            self._program.run(space, steps, _NO_SEGMENTS, np.empty((0, len(hidden)), np.int32))
            normalizers, floors = summary[:, PEAK] + np.log(summary[:, TOTAL]), summary[:, FLOOR].copy()
        logits = logits[:, : self._vocabulary]
        if cap := self._softcap:
            logits, floors = cap * np.tanh(logits / cap), cap * np.tanh(floors / cap)
            normalizers = log_sum_exp(logits)[:, 0]
        return Logits(logits, normalizers, floors)
