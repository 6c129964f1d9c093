"""Passes over a row of logits: which stretches of 64 are worth computing exactly, and the terms of their softmax."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..ops.panels import COLUMN_STEP, padded, round_up
from . import language as k
from .functions import LOG2_E, across_lanes, exp2
from .language import CACHE_LINE, FLOAT, INT32, Value, Variable, load, loop, store
from .steps import Arena, Step, Task, read

MARGIN = 4.0  # every logit that is within so much of the best estimate is computed
# A row of the summary starts with these float32 values, a cache line apart. The caller gives the first: from that
# stretch on, all are chosen. Then comes a value for each stretch, which is above 0 if it is chosen.
FIRST_CHOSEN, FLOOR, PEAK, TOTAL, CHOSEN = range(0, 5 * CACHE_LINE // 4, CACHE_LINE // 4)
_STRETCH = 4 * COLUMN_STEP


class _Fields(NamedTuple):
    logits: Any  # buffers
    summary: Any
    vocabulary: Any
    source: Any = 0  # the buffer of the layer's input
    source_size: Any = 0
    errors: Any = 0  # the address of each stretch's largest, for an input of length 1


def choose(arena: Arena, buffers: tuple[int, int, int], errors: np.ndarray, width: int) -> Step:
    """From estimates of the logits, and the input that they are for, to FLOOR and CHOSEN."""
    (source, logits, summary), largest = buffers, padded(errors, COLUMN_STEP).reshape(-1, COLUMN_STEP).max(axis=1)
    fields = _Fields(logits, summary, len(errors), source, 4 * round_up(width), arena.keep(largest))
    return Step("logits", _choose, fields, ())


def sum_up(buffers: tuple[int, int], vocabulary: int) -> Step:
    """From the logits to their PEAK, and the TOTAL of the exponentials of their differences from it."""
    return Step("logits", _sum_up, _Fields(*buffers, vocabulary), ())


def _row(step: _Fields, task: Task, row: Value) -> tuple[Callable[[Value], Value], Value]:
    """A function from an offset to a vector of its logits, with -inf as padding; and the address of its summary."""
    logits, summary = (address + row * stride for address, stride in map(task.rows, (step.logits, step.summary)))

    def at(offset: Value) -> Value:
        is_real = k.lane_numbers() < (step.vocabulary - (offset >> 2)).to(INT32)
        return k.where(is_real, load(logits + offset), -math.inf)

    return at, summary


def _peak(at: Callable[[Value], Value], start: Value) -> Value:
    first, *others = (at(start + offset) for offset in range(0, _STRETCH, k.target().register))
    for other in others:
        first = k.maximum(first, other)
    return first


def _choose(fields: Value, own: Value) -> None:
    step, task = read(_Fields, fields), read(Task, own)
    (source, stride), stretches = task.rows(step.source), (step.vocabulary + (COLUMN_STEP - 1)) // COLUMN_STEP
    for row in loop(*task.share(task.count)):
        (at, summary), best, squares = _row(step, task, row), Variable(k.constant(-math.inf)), Variable(k.constant(0.0))
        for offset in loop(0, step.source_size, k.target().register):
            squares.set(k.fma(x := load(source + row * stride + offset), x, squares))
        length = k.sqrt(across_lanes(squares, operator.add))
        for stretch in loop(0, stretches):
            best.set(k.maximum(best, peak := _peak(at, stretch * _STRETCH)))
            reach = k.fma(length, load(step.errors + 4 * stretch, FLOAT), across_lanes(peak, k.maximum))
            store(summary + 4 * (stretch + CHOSEN), k.shuffle(reach, [0]))
        store(summary + 4 * FLOOR, across_lanes(best, k.maximum) - MARGIN)
        floor, first = (load(summary + 4 * place, FLOAT) for place in (FLOOR, FIRST_CHOSEN))
        for stretch in loop(0, stretches):
            place = summary + 4 * (stretch + CHOSEN)
            is_out = (load(place, FLOAT) < floor) & (stretch.to(FLOAT) < first)
            store(place, k.where(is_out, k.constant(0.0, FLOAT), 1.0))


def _sum_up(fields: Value, own: Value) -> None:
    step, task = read(_Fields, fields), read(Task, own)
    for row in loop(*task.share(task.count)):
        (at, summary), best, total = _row(step, task, row), Variable(k.constant(-math.inf)), Variable(k.constant(0.0))
        for start in loop(0, 4 * step.vocabulary, _STRETCH):
            best.set(k.maximum(best, _peak(at, start)))
        peak = across_lanes(best, k.maximum)
        for start in loop(0, 4 * step.vocabulary, _STRETCH):
            terms = [exp2((at(start + offset) - peak) * LOG2_E) for offset in range(0, _STRETCH, k.target().register)]
            total.set(total + sum(terms[1:], terms[0]))
        store(summary + 4 * PEAK, peak)
        store(summary + 4 * TOTAL, across_lanes(total, operator.add))
