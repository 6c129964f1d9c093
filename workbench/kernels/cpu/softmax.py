"""Jagged softmax and its gradient. A segment comes from memory once, and its later passes find it in the cache.

A segment is walked in spans. A span is one row, or for narrow values as many rows as fill whole vectors; each place in
a span keeps its own statistics, which are then folded into those of its column.
"""

import math

import numpy as np
from numpy import ndarray
from torch import Tensor

from workbench.kernels.cpu.launch import bounds, compute, helper, kernel
from workbench.kernels.cpu.simd import LANES, exp, fma, get, load, maximum, prefetch, put, splat, store, swap

SUMMED_APART = 512  # spans; one running float32 sum would drift over a million rows


@helper
def _fold(places: ndarray, used: int, width: int, largest: bool) -> None:
    if width < LANES and LANES % width == 0:  # the span is one vector, which folds in registers
        v = get(places, 0)
        v = maximum(v, swap(v, 8)) if largest else v + swap(v, 8)
        if width <= 4:
            v = maximum(v, swap(v, 4)) if largest else v + swap(v, 4)
        if width <= 2:
            v = maximum(v, swap(v, 2)) if largest else v + swap(v, 2)
        if width == 1:
            v = maximum(v, swap(v, 1)) if largest else v + swap(v, 1)
        put(places, 0, v)
        return
    for column in range(width if used > width else 0):
        folded = places[column]
        for place in range(column + width, used, width):
            folded = max(folded, places[place]) if largest else folded + places[place]
        for place in range(column, used, width):
            places[place] = folded


@helper
def _flush(part: ndarray, total: ndarray, used: int) -> None:
    for c in range(0, used, LANES):
        put(total, c, get(total, c) + get(part, c))
        put(part, c, splat(0))


@kernel
def _forward(
    first: int, last: int, edges: ndarray, x: ndarray, out: ndarray, peak: ndarray, part: ndarray, total: ndarray,
    width: int, span: int, max_length: int,
) -> None:  # fmt: skip
    exact = out.itemsize == 4  # then the output can hold the exponentials; otherwise they are computed twice
    for segment in range(first, last):
        start, end, stop = bounds(edges, segment, len(x) // width, max_length)
        start, end, stop = start * width, end * width, stop * width
        used = min(span, end - start)
        for c in range(0, used, LANES):
            put(peak, c, splat(-np.inf))
            put(total, c, splat(0))
        for at in range(start, end, span):
            count = min(span, end - at)
            for c in range(0, count, LANES):
                put(peak, c, maximum(get(peak, c), load(x, at + c, count - c, -np.inf)))
        _fold(peak, used, width, True)

        for block in range(start, end, span * SUMMED_APART):
            for at in range(block, min(end, block + span * SUMMED_APART), span):
                count = min(span, end - at)
                for c in range(0, count, LANES):
                    prefetch(x, at + c + stop - start)  # the next segment arrives during this one's arithmetic
                    raised = exp(load(x, at + c, count - c, -np.inf) - get(peak, c))
                    put(part, c, get(part, c) + raised)
                    if exact:
                        store(out, at + c, count - c, raised)
            _flush(part, total, used)
        _fold(total, used, width, False)

        for c in range(0, used, LANES):
            put(total, c, splat(1) / get(total, c))
        for at in range(start, end, span):
            count = min(span, end - at)
            for c in range(0, count, LANES):
                raised = load(out if exact else x, at + c, count - c, 0)
                store(out, at + c, count - c, (raised if exact else exp(raised - get(peak, c))) * get(total, c))
        for at in range(end, stop):
            out[at] = 0


@kernel
def _backward(
    first: int, last: int, edges: ndarray, grad: ndarray, weights: ndarray, out: ndarray, part: ndarray, total: ndarray,
    width: int, span: int, max_length: int,
) -> None:  # fmt: skip
    for segment in range(first, last):
        start, end, stop = bounds(edges, segment, len(grad) // width, max_length)
        start, end, stop = start * width, end * width, stop * width
        used = min(span, end - start)
        for c in range(0, used, LANES):
            put(total, c, splat(0))
        for block in range(start, end, span * SUMMED_APART):
            for at in range(block, min(end, block + span * SUMMED_APART), span):
                count = min(span, end - at)
                for c in range(0, count, LANES):
                    g, w = load(grad, at + c, count - c, 0), load(weights, at + c, count - c, 0)
                    put(part, c, fma(g, w, get(part, c)))
            _flush(part, total, used)
        _fold(total, used, width, False)

        for at in range(start, end, span):
            count = min(span, end - at)
            for c in range(0, count, LANES):
                centred = load(grad, at + c, count - c, 0) - get(total, c)
                store(out, at + c, count - c, centred * load(weights, at + c, count - c, 0))
        for at in range(end, stop):
            out[at] = 0


def _run(function: object, inputs: list[Tensor], offsets: Tensor, max_length: int | None, statistics: int) -> Tensor:
    rows, width = inputs[0].shape
    span = width if width >= LANES else math.lcm(width, LANES)
    kept = rows if max_length is None else max_length
    return compute(function, inputs, (rows, width), offsets, [span + LANES] * statistics, width, span, kept)


def jagged_softmax(values: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    return _run(_forward, [values], offsets, max_length, statistics=3)


def jagged_softmax_backward(grad: Tensor, weights: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    return _run(_backward, [grad, weights], offsets, max_length, statistics=2)
