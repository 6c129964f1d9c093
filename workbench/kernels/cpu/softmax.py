"""Jagged softmax and its gradient. A segment comes from memory once, and its later passes find it in the cache.

A segment is walked in spans. A span is one row, or for narrow values as many rows as fill whole vectors; each place in
a span keeps its own statistics, which are then folded into those of its column.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from workbench.kernels.cpu.arrays import MOST_LANES, Array, padded, vectors
from workbench.kernels.cpu.launch import Job, Segment, allocate, dtype_of, launch
from workbench.runtime.kernels import language as k
from workbench.runtime.kernels.compiling import Kernel
from workbench.runtime.kernels.functions import LOG2_E, exp, exp2, swap_lanes
from workbench.runtime.kernels.language import FLOAT, INT, Value, Variable, loop
from workbench.runtime.kernels.steps import read

SUMMED_APART = 512  # spans; one running float32 sum would drift over a million rows
_STATISTICS = 3


def jagged_softmax(values: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    return _run(_forward, [values], offsets, max_length)


def jagged_softmax_backward(grad: Tensor, weights: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    return _run(_backward, [grad, weights], offsets, max_length)


def _run(write: Callable[..., None], inputs: Sequence[Tensor], offsets: Tensor, max_length: int | None) -> Tensor:
    rows, width = inputs[0].shape
    out, span = allocate(inputs[0].dtype, rows, width), width if width >= MOST_LANES else math.lcm(width, MOST_LANES)
    kernel = Kernel(write, 1, (dtype_of(inputs[0], inputs[-1], (rows, width)), span == MOST_LANES))
    return launch(kernel, inputs, out, offsets, rows, max_length, (width, span), _STATISTICS * (span + MOST_LANES))


def _forward(address: Value, dtype: str, is_short: bool) -> None:
    job, is_wide = read(Job, address), dtype == "float32"
    x, out, (peaks, parts, totals) = Array(job.first, dtype), Array(job.out, dtype), _statistics(job)

    def raised(at: Value, place: Value, count: Value | None) -> Value:
        below = x.load(at, count, -math.inf) - peaks[place]
        return exp(below) if is_wide else exp2(below * LOG2_E, degree=4)

    for segment in job.segments():
        spans = _Spans(job, segment, is_short)
        for place in spans.places():
            peaks[place] = k.constant(-math.inf)
        for at, place, count in spans.vectors():
            peaks[place] = k.maximum(peaks[place], x.load(at, count, -math.inf))
        spans.fold(peaks, k.maximum)

        for at, place, count in spans.summing(parts, totals):
            k.prefetch(x.at(at + spans.stop - spans.start))  # the next segment arrives during this one's arithmetic
            parts[place] += (weights := raised(at, place, count))
            if is_wide:  # a narrower output cannot hold them, so there they are computed twice
                out.store(at, weights, count)

        for place in spans.places():
            totals[place] = 1.0 / totals[place]
        for at, place, count in spans.vectors():
            out.store(at, (out.load(at, count) if is_wide else raised(at, place, count)) * totals[place], count)
        out.clear(spans.end, spans.stop)


def _backward(address: Value, dtype: str, is_short: bool) -> None:
    job = read(Job, address)
    grad, weights, out = (Array(tensor, dtype) for tensor in (job.first, job.second, job.out))
    _, parts, totals = _statistics(job)
    for segment in job.segments():
        spans = _Spans(job, segment, is_short)
        for at, place, count in spans.summing(parts, totals):
            parts[place] = k.fma(grad.load(at, count), weights.load(at, count), parts[place])
        for at, place, count in spans.vectors():
            out.store(at, (grad.load(at, count) - totals[place]) * weights.load(at, count), count)
        out.clear(spans.end, spans.stop)


def _statistics(job: Job) -> list[Array]:
    scratch = Array(job.own_scratch())
    return [Array(scratch.at(number * padded(job.n))) for number in range(_STATISTICS)]


class _Spans:
    """Loops over one segment. They give where a vector is in the tensors, its place in the span, and its count."""

    def __init__(self, job: Job, segment: Segment, is_short: bool) -> None:
        """`is_short` is for a span of just `MOST_LANES` values, which needs no loop of its own."""
        self.width, self.span, self.is_short = job.m, job.n, is_short
        self.start, self.end, self.stop = (row * self.width for row in (segment.start, segment.end, segment.stop))
        self.used = k.minimum(self.end - self.start, self.span)

    def places(self) -> Iterator[Value]:
        return loop(0, padded(self.used), k.target().lanes)

    def vectors(self, *stretch: Value) -> Iterator[tuple[Value, Value, Value | None]]:
        start, end = stretch or (self.start, self.end)
        if self.is_short:
            whole = start + ((end - start) & -MOST_LANES)
            for first in loop(start, whole, MOST_LANES):
                for offset in range(0, MOST_LANES, k.target().lanes):
                    yield first + offset, k.constant(offset, INT), None
            start = whole
        for first in loop(start, end, self.span):
            for place, count in vectors(k.minimum(self.end - first, self.span)):
                yield first + place, place, count

    def summing(self, parts: Array, totals: Array) -> Iterator[tuple[Value, Value, Value | None]]:
        """The body adds to `parts`, which are zeros before and after. Then `totals` has the sum of each column."""
        for place in self.places():
            totals[place] = k.constant(0.0)
        for block in loop(self.start, self.end, self.span * SUMMED_APART):
            yield from self.vectors(block, k.minimum(block + self.span * SUMMED_APART, self.end))
            for place in self.places():
                totals[place] += parts[place]
                parts[place] = k.constant(0.0)
        self.fold(totals, operator.add)

    def fold(self, statistics: Array, combine: Callable[[Value, Value], Value]) -> None:
        """Each place gets the combination of all those of its column."""
        with k.when(self.span > self.width):
            if self.is_short:
                self._fold_in_registers(statistics, combine)
                return
            for column in loop(0, self.width):
                folded = Variable(k.load(statistics.at(column), FLOAT))
                for place in loop(column + self.width, self.used, self.width):
                    folded.set(combine(folded, k.load(statistics.at(place), FLOAT)))
                for place in loop(column, self.used, self.width):
                    k.store(statistics.at(place), folded)

    def _fold_in_registers(self, statistics: Array, combine: Callable[[Value, Value], Value]) -> None:
        """The width is a power of two."""
        lanes = k.target().lanes
        held = {place: statistics[place] for place in range(0, MOST_LANES, lanes)}
        for distance in (8, 4, 2, 1):
            partners = {p: swap_lanes(held[p], distance) if distance < lanes else held[p ^ distance] for p in held}
            held = {p: k.where(self.width <= distance, combine(held[p], partners[p]), held[p]) for p in held}
        for place, folded in held.items():
            statistics[place] = folded
