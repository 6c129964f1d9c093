"""Our kernels on NumPy's arrays, for what comes before and after the layers.

NumPy's own matmul would start threads beside ours, and its last digits would depend on the batch.
"""

from collections.abc import Sequence

import numpy as np

from ..kernels import tokens
from ..kernels.linear import linear
from ..kernels.program import Program
from ..kernels.steps import Arena, Step
from ..kernels.target import Target
from ..kernels.threads import Threads
from ..ops import Activation, Linear, Norm, Operator
from ..ops.panels import COLUMN_STEP, Panels, padded, round_up
from .layout import with_panels

_SOURCE, _TARGET = range(2)
_NO_SEGMENTS = np.zeros((0, 4), np.int64)


class Rowwise:
    """Operators that take each row alone, in float32. A linear layer may only come first."""

    def __init__(self, operators: Sequence[Operator], target: Target, threads: Threads) -> None:
        first, *others = operators
        assert isinstance(first, Linear | Norm)
        self._arena, self._outputs = Arena(), len(first.weight)
        self._steps = self._translate(first, _SOURCE, target)
        for op in others:
            self._steps += self._translate(op, _TARGET, target)
        self._program = Program(target, threads, self._steps, {_SOURCE: 0, _TARGET: 0}, ())

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Rows whose width needs no padding are read where they lie, and may overlap, as a convolution's windows do."""
        x = padded(x.astype(np.float32, copy=False), COLUMN_STEP)
        x = x if x.strides[1] == x.itemsize else np.ascontiguousarray(x)
        y = np.empty((len(x), round_up(self._outputs)), np.float32)
        with self._program.workspace(0) as space:
            space.table[:] = [(rows.ctypes.data, rows.strides[0], False) for rows in (x, y)]
            self._program.run(space, range(len(self._steps)), _NO_SEGMENTS, np.empty((0, len(x)), np.int32))
        return y[:, : self._outputs]

    def _translate(self, op: Operator, source: int, target: Target) -> list[Step]:
        if isinstance(op, Norm):
            return [tokens.prepare(self._arena, self._outputs, (source, _TARGET, _TARGET), op, None)]
        if isinstance(op, Activation):
            return [tokens.activate(_TARGET, self._outputs, op.activation)]
        assert isinstance(op, Linear) and source == _SOURCE
        # It is kept, since the steps point into its weights.
        self._linear = op if isinstance(op.weight, Panels) else with_panels(op, None, self._arena)
        return list(linear(self._arena, target, self._linear, (_SOURCE, _TARGET), None, "set"))
