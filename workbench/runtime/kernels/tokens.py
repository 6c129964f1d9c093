"""The passes over one token at a time: a norm with the rounding for the next matmul, rotary embeddings, and such."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..ops import LEAST_SCALE, NARROW_BLOCK, NARROW_TOKEN_NORM, Norm, Quantize
from ..ops.panels import round_up
from . import language as k
from .functions import ACTIVATIONS, ROUNDER, across_lanes, swap_lanes, to_bfloat16
from .language import FLOAT, INT8, INT32, Value, Variable, load, loop, store, vector
from .steps import Arena, Step, Task, read

_Values: TypeAlias = Callable[[Value], Value]  # a vector of a row, by its offset


class _Prepare(NamedTuple):
    source: Any  # buffers
    normed: Any
    rounded: Any
    values: Any  # in a row, without its padding
    size: Any  # of a row of float32, with it
    norm: Any
    smoothing: Any  # a row of factors, and one of terms
    zero_point: Any


class _Elementwise(NamedTuple):
    source: Any  # buffers
    target: Any
    size: Any
    weights: Any


class _Rotate(NamedTuple):
    buffer: Any
    start: Any  # in a row
    stop: Any
    values: Any  # in a head, without its padding
    size: Any
    norm: Any
    angles: Any  # a buffer whose rows have a head's cosines, and then its signed sines


def prepare(
    arena: Arena, width: int, buffers: tuple[int, int, int], norm: Norm | None, rounding: Quantize | None
) -> Step:
    """Normalize the first buffer into the second, and round that into the third."""
    precision, affine, zero_point = rounding.precision if rounding else "fp32", 0, 0
    if rounding and precision == "int8":
        center = np.zeros(width, np.float32) if rounding.center is None else rounding.center
        divisor = np.ones_like(center) if rounding.divisor is None else rounding.divisor
        divisor = divisor + (divisor == 0)  # as in the padding of a head
        affine, zero_point = arena.keep_rows(1 / divisor, -center / divisor), rounding.zero_point
    fields = _Prepare(*buffers, width, 4 * round_up(width), _keep_norm(arena, norm), affine, zero_point)
    name = " and ".join(["norm"] * bool(norm) + ["rounding"] * bool(rounding))
    options = (rounding.narrow, rounding.twice) if rounding else (False, False)
    return Step(name, _prepare, fields, (_kind(norm), precision, *options))


def add_normed(arena: Arena, buffers: tuple[int, int], norm: Norm) -> Step:
    """Add the norm of the first buffer to the second."""
    fields = _Prepare(*buffers, 0, len(norm.weight), 4 * round_up(len(norm.weight)), _keep_norm(arena, norm), 0, 0)
    return Step("norm", _add_normed, fields, (_kind(norm),))


def add_scaled(arena: Arena, buffers: tuple[int, int], weight: np.ndarray) -> Step:
    """Add the first buffer, times a weight for each channel, to the second."""
    fields = _Elementwise(*buffers, 4 * round_up(len(weight)), arena.keep_rows(weight))
    return Step("layer scale", _elementwise, fields, (None,))


def activate(buffer: int, width: int, activation: str) -> Step:
    """In place."""
    return Step("activation", _elementwise, _Elementwise(buffer, buffer, 4 * round_up(width), 0), (activation,))


def rotate(arena: Arena, buffer: int, columns: range, values: int, norm: Norm | None, angles: int | None) -> Step:
    """In place, on the heads that start at `columns`: a norm of each, and then a turn of each pair of neighbours."""
    fields = _Rotate(
        buffer, 4 * columns.start, 4 * columns.stop, values, 4 * columns.step, _keep_norm(arena, norm), angles or 0
    )
    return Step("rotary embedding", _rotate, fields, (_kind(norm), angles is not None))


def _kind(norm: Norm | None) -> str | None:
    return ("rms" if norm.bias is None else "layer") if norm else None


def _keep_norm(arena: Arena, norm: Norm | None) -> int:
    if not norm:
        return 0
    weight, bias, eps = norm.weight, norm.bias, norm.eps
    return arena.keep_rows(weight, np.zeros_like(weight) if bias is None else bias, np.full_like(weight, eps))


def _prepare(fields: Value, own: Value, norm: str | None, precision: str, narrow: bool, twice: bool) -> None:
    step, task = read(_Prepare, fields), read(Task, own)
    buffers = [task.rows(buffer) for buffer in (step.source, step.normed if norm else step.source, step.rounded)]
    for row in loop(*task.share(task.count)):
        source, normed, rounded = (address + row * stride for address, stride in buffers)
        if norm:
            _normalize(source, normed, step, norm)
        if precision == "int8":
            rest = _to_int8(partial(_smoothed, normed, step), rounded, step, narrow)
            if twice:  # into the row's second half
                _to_int8(rest, rounded + (buffers[2][1] >> 1), step, narrow)
        elif precision == "bf16":
            for offset in loop(0, step.size, k.target().register):
                store(rounded + (offset >> 1), to_bfloat16(load(normed + offset)))


def _add_normed(fields: Value, own: Value, norm: str) -> None:
    step, task = read(_Prepare, fields), read(Task, own)
    (source, source_stride), (target, target_stride) = task.rows(step.source), task.rows(step.normed)
    for row in loop(*task.share(task.count)):
        _normalize(source + row * source_stride, target + row * target_stride, step, norm, adds=True)


def _elementwise(fields: Value, own: Value, activation: str | None) -> None:
    step, task = read(_Elementwise, fields), read(Task, own)
    (source, source_stride), (target, target_stride) = task.rows(step.source), task.rows(step.target)
    for row in loop(*task.share(task.count)):
        for offset in loop(0, step.size, k.target().register):
            x, place = load(source + row * source_stride + offset), target + row * target_stride + offset
            y = ACTIVATIONS[activation](x, True) if activation else k.fma(x, load(step.weights + offset), load(place))
            store(place, y)


def _normalize(source: Value, target: Value, step: _Prepare | _Rotate, kind: str, adds: bool = False) -> None:
    register, count, mean = k.target().register, step.values.to(FLOAT), k.constant(0.0)
    row_size = (step.size + 255) & -256  # of the norm's weights

    def centered(offset: Value) -> Value:
        is_real = k.lane_numbers() < (step.values - (offset >> 2)).to(INT32)
        return k.where(is_real, load(source + offset) - mean, 0.0)

    def average(power: int) -> Value:
        totals = [Variable(k.constant(0.0)) for _ in range(2)]  # two, so that an addition need not wait for the last
        for offset in loop(0, step.size, 2 * register):
            for index, total in enumerate(totals):
                x = centered(offset + index * register)
                total.set(total + x if power == 1 else k.fma(x, x, total))
        return across_lanes(totals[0] + totals[1], operator.add) / count

    if kind == "layer":
        mean = average(1)
    factor = 1.0 / k.sqrt(average(2) + load(step.norm + 2 * row_size, FLOAT))
    for offset in loop(0, step.size, register):
        weight, bias = load(step.norm + offset), load(step.norm + row_size + offset)
        store(target + offset, k.fma(centered(offset) * factor, weight, bias + load(target + offset) if adds else bias))


def _smoothed(source: Value, step: _Prepare, offset: Value) -> Value:
    return k.fma(load(source + offset), load(step.smoothing + offset), load(step.smoothing + step.size + offset))


def _to_int8(values: _Values, target: Value, step: _Prepare, narrow: bool) -> _Values:
    """As the workbench's `quantize_tokens`. The scale follows the levels. Gives what the rounding leaves over."""
    register, zero = k.target().register, step.zero_point.to(FLOAT)
    high, low, norms, invalid = (Variable(k.constant(0.0)) for _ in range(4))
    for start in loop(0, step.size, 4 * NARROW_BLOCK):
        first, *others = (values(start + offset) for offset in range(0, 4 * NARROW_BLOCK, register))
        most, least, squares = first, first, first * first
        for x in others:
            most, least, squares = k.maximum(most, x), k.minimum(least, x), k.fma(x, x, squares)
        high.set(k.maximum(high, most))
        low.set(k.minimum(low, least))
        invalid.set(k.fma(squares, 0.0, invalid))  # NaN if any value is, so that the token's outputs are too
        if narrow:
            norms.set(k.maximum(norms, across_lanes(squares, operator.add, (8, 4, 1))))

    scale = k.maximum(k.maximum(high / (255.0 - zero), low / (0.0 - zero)), k.sqrt(norms) / NARROW_TOKEN_NORM)
    scale = k.maximum(across_lanes(scale, k.maximum), LEAST_SCALE)
    inverse, rounder = 1.0 / scale, k.broadcast(zero + (ROUNDER - k.target().token_offset))
    for offset in loop(0, step.size, register):
        store(target + (offset >> 2), k.fma(values(offset), inverse, rounder).view(vector(INT32)).to(INT8))
    store(target + (step.size >> 2), scale + across_lanes(invalid, operator.add))
    return lambda offset: k.fma(rounder - k.fma(values(offset), inverse, rounder), scale, values(offset))


def _rotate(fields: Value, own: Value, norm: str | None, turns: bool) -> None:
    step, task = read(_Rotate, fields), read(Task, own)
    (rows, stride), (angles, angle_stride) = task.rows(step.buffer), task.rows(step.angles)
    for row in loop(*task.share(task.count)):
        for head in loop(rows + row * stride + step.start, rows + row * stride + step.stop, step.size):
            if norm:
                _normalize(head, head, step, norm)
            if turns:
                for offset in loop(0, step.size, k.target().register):
                    x, cos = load(head + offset), angles + row * angle_stride + offset
                    store(head + offset, k.fma(x, load(cos), swap_lanes(x, 1) * load(cos + step.size)))
