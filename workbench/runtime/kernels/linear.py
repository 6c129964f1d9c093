"""A linear layer on packed weights, with its bias, activation, gate and residual in the same pass.

A tile of a few tokens meets a group of panels, which it reads from front to back with all its sums in registers. In
every precision, four bytes of a token are broadcast against a vector that has four bytes of each output.

Weights that are exact in 16 bits are read so and widened, which gives float32's very bits from half the bytes.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..ops import NARROW_BLOCK, Linear, Quantize
from ..ops.panels import COLUMN_STEP, padded
from . import language as k
from .compiling import Kernel
from .functions import ACTIVATIONS
from .language import CACHE_LINE, FLOAT, HALF, INT, INT16, INT32, Value, Variable, load, loop, store, vector
from .steps import SCRATCH_BYTES, Arena, Step, Task, read
from .target import Target
from .vocabulary import CHOSEN

_WIDENED = ("from fp16", "from bf16")
_WIDENED_ONCE = 24  # tokens, from which on a group is widened once for all their tiles
_LEAD = 2048  # bytes by which a lone tile's prefetching runs ahead
Write: TypeAlias = Literal["set", "add", "multiply"]  # what becomes of the target's values


class _Fields(NamedTuple):
    source: Any  # buffers. A row of int8 is followed by its scale.
    target: Any
    start: Any  # in a row of the source
    depth: Any
    weights: Any
    groups: Any
    starts: Any  # what the sums start from
    starts_size: Any  # for each group
    scales: Any  # for int8: each output's, and then its bias
    multiply: Any  # the kernel for a tile
    multiply_widened: Any  # that for float32
    chosen: Any  # a buffer, if only some outputs are computed


class _Prefetch(NamedTuple):
    """A tile prefetches a line of each of a group's panels at every turn of its loop."""

    first: Any  # address
    pace: Any  # from one turn to the next
    panel_size: Any
    leap_at: Any  # the place in a token where the address moves on by `leap` too
    leap: Any


def linear(
    arena: Arena,
    target: Target,
    op: Linear,
    buffers: tuple[int, int],
    rounding: Quantize | None,
    write: Write,
    chosen: int | None = None,
) -> Iterator[Step]:
    """From the first buffer, which `rounding` wrote if there is one, to the second, in float32.

    `op.weight` is `Panels`, which are read where they lie. With the buffer `chosen`, each row gets only the stretches
    of outputs that `vocabulary.choose` has marked there.
    """
    precision, start = rounding.precision if rounding else "fp32", 0
    form = "narrow" if rounding and rounding.narrow and target.needs_narrow else precision
    form = form if op.weight.precision == precision else f"from {op.weight.precision}"
    tile = partial(Kernel, _multiply, 7 + len(_Prefetch._fields))
    multiply = tile((form,)), tile(("fp32" if form in _WIDENED else form,))
    bias = padded(np.zeros(len(op.weight), np.float32) if op.bias is None else op.bias, COLUMN_STEP)
    scales = 0 if op.scales is None else arena.keep_rows(padded(op.scales, COLUMN_STEP), bias)
    groups = len(bias) // (target.tile(form)[1] * target.lanes)
    for panels in op.weight.parts:
        if rounding and precision == "int8":
            if (key := (op.weight, rounding.zero_point)) not in arena.known:  # finding them reads all the weights
                arena.known[key] = arena.copy(_int8_starts(panels, groups, key[1] - target.token_offset, form))
            starts = arena.known[key]
        else:
            starts = arena.copy(np.zeros_like(bias) if start else bias)
        depth = panels.itemsize * panels.shape[1] * _token_bytes(form) // 4
        place = start, depth, panels.ctypes.data, groups
        fields = _Fields(*buffers, *place, starts.ctypes.data, starts.nbytes // groups, scales, *multiply, chosen or 0)
        choices = form, op.activation, write, 2 if rounding and rounding.twice else 1, chosen is not None
        yield Step(f"{precision} matmul", _linear, fields, choices, parts=groups)
        start, write = start + depth, "add"


def _int8_starts(panels: np.ndarray, groups: int, zero_point: int, form: str) -> np.ndarray:
    """They take the tokens' zero point out of the sums. Narrow sums start anew for each block of inputs."""
    levels = panels.view(np.int8)  # (panels, words, 16 outputs × 4 inputs)
    if form != "narrow":
        return levels.sum(axis=1, dtype=np.int32).reshape(-1, 4).sum(axis=1, dtype=np.int32) * np.int32(-zero_point)
    blocks = levels.reshape(groups, len(levels) // groups, -1, NARROW_BLOCK // 4, CACHE_LINE).sum(3, dtype=np.int16)
    return ((blocks[..., ::2] + blocks[..., 1::2]) * np.int16(-zero_point)).swapaxes(1, 2)


def _linear(
    fields: Value, own: Value, form: str, activation: str | None, write: Write, roundings: int, chooses: bool
) -> None:
    """A token that was rounded twice is two rows of a tile."""
    step, task, register = read(_Fields, fields), read(Task, own), k.target().register
    (source, source_stride), (target, target_stride) = task.rows(step.source), task.rows(step.target)
    most_rows, vectors = k.target().tile(form)
    source, width = source + step.start, vectors * register
    sums, stride = k.scratch(most_rows * width), source_stride // roundings
    tiles = task.count if chooses else (task.count * roundings + (most_rows - 1)) // most_rows
    group_size, height, taller = step.depth * width // _token_bytes(form), task.count // tiles, task.count % tiles
    panels, multiply = width // CACHE_LINE, step.multiply
    panel_size, turns = group_size // panels, step.depth // _token_bytes(form)
    # Several tiles together prefetch the next group. A lone one waits on memory, and prefetches just ahead of itself,
    # which near the end of its panels is the start of the next ones.
    sharing = k.constant(1, INT) if chooses else tiles
    is_alone, lead = sharing.equals(1), k.minimum(panel_size, _LEAD)
    pace = (CACHE_LINE - 1) // sharing + 1
    stretch, leap = pace * turns, k.where(is_alone, group_size - panel_size, 0)
    leap_at = (panel_size - lead) // CACHE_LINE * _token_bytes(form)
    if may_widen := form in _WIDENED and not chooses:
        widens = (task.count >= _WIDENED_ONCE) & (2 * group_size <= SCRATCH_BYTES)
        pace, multiply = k.where(widens, (pace + 1) >> 1, pace), k.where(widens, step.multiply_widened, multiply)

    # The chosen stretches lie close together, so the threads take turns.
    for group in loop(task.part, step.groups, task.parts) if chooses else loop(*task.share(step.groups)):
        weights, starts = step.weights + group * group_size, step.starts + group * step.starts_size
        following = weights + k.where(is_alone, lead, group_size)
        if may_widen:
            with k.when(widens):
                _widen_group(weights, group_size, task.scratch, form)
            weights = k.where(widens, task.scratch, weights)
        for tile in _chosen_rows(step, task, group * width) if chooses else loop(0, tiles):
            first, rows = tile * height + k.minimum(tile, taller), k.where(tile < taller, height + 1, height)
            inputs, ahead = source + first * source_stride, following + (0 if chooses else tile * stretch)
            prefetch = _Prefetch(ahead, pace, panel_size, leap_at, leap)
            k.call(multiply, rows * roundings, inputs, stride, step.depth, weights, starts, sums, *prefetch)
            for row in loop(first, first + rows):
                for offset in range(0, width, register):
                    column, total = group * width + offset, sums + (row - first) * (roundings * width) + offset
                    y = load(total)
                    if form in ("int8", "narrow"):
                        scale = source + row * source_stride + step.depth
                        y = y.view(vector(INT32)).to(FLOAT) * load(scale, FLOAT)
                        if roundings > 1:
                            y = k.fma(load(total + width, vector(INT32)).to(FLOAT), load(scale + stride, FLOAT), y)
                        y = k.fma(y, load(step.scales + column), load(step.scales + step.groups * width + column))
                    y = ACTIVATIONS[activation](y, form in ("fp32", *_WIDENED)) if activation else y
                    place = target + row * target_stride + column
                    store(place, y if write == "set" else y + load(place) if write == "add" else y * load(place))


def _chosen_rows(step: _Fields, task: Task, column: Value) -> Iterator[Value]:
    summary, stride = task.rows(step.chosen)
    for row in loop(0, task.count):
        with k.when(load(summary + row * stride + 4 * (column // (4 * COLUMN_STEP) + CHOSEN), FLOAT) > 0.0):
            yield row


def _token_bytes(form: str) -> int:
    """How many of them meet one cache line of a panel."""
    return 8 if form in _WIDENED else 4


def _weights_in(line: Value, offset: int, form: str) -> list[Value]:
    """A vector of a panel's outputs, for each four bytes of a token that meet this line."""
    if form == "from fp16":
        halves = (line + (start + offset // 2) for start in (0, CACHE_LINE // 2))
        return [load(place, vector(HALF, k.target().lanes)).to(FLOAT).view(vector(INT32)) for place in halves]
    words = load(line + offset, vector(INT32))
    return [words << 16, words & -0x10000] if form == "from bf16" else [words]


def _widen_group(weights: Value, size: Value, target: Value, form: str) -> None:
    for line in loop(0, size, CACHE_LINE):
        for offset in range(0, CACHE_LINE, k.target().register):
            for number, widened in enumerate(_weights_in(weights + line, offset, form)):
                store(target + 2 * line + (number * CACHE_LINE + offset), widened)


def _multiply(rows: Value, *arguments: Any) -> None:
    source, stride, depth, group, starts, sums, *prefetch, form = arguments
    for height in range(1, k.target().tile(form)[0] + 1):
        with k.when(rows.equals(height)):
            _tile(height, source, stride, depth, group, starts, sums, _Prefetch(*prefetch), form)


def _tile(
    height: int,
    source: Value,
    stride: Value,
    depth: Value,
    group: Value,
    starts: Value,
    sums: Value,
    prefetch: _Prefetch,
    form: str,
) -> None:
    target = k.target()
    offsets = range(0, target.tile(form)[1] * target.register, target.register)
    width, kind = offsets.stop, vector({"narrow": INT16, "int8": INT32}.get(form, FLOAT))
    weights, ahead, rows = Variable(group), Variable(prefetch.first), [source + stride * row for row in range(height)]
    panel_size, precision = depth * (CACHE_LINE // _token_bytes(form)), "fp32" if form in _WIDENED else form

    def run(start: Value | int, stop: Value, firsts: Value) -> list[tuple[Value, Value]]:
        """Each total, with its place among the sums."""
        totals = {(row, offset): Variable(load(firsts + offset, kind)) for row in range(height) for offset in offsets}
        for place in loop(start, stop, _token_bytes(form)):
            lines = (divmod(offset, CACHE_LINE) for offset in offsets)
            columns = [_weights_in(weights + panel_size * panel, offset, form) for panel, offset in lines]
            ahead.set(ahead + k.where(place.equals(prefetch.leap_at), prefetch.leap, 0))
            for panel in range(width // CACHE_LINE):
                k.prefetch(ahead + prefetch.panel_size * panel)
            for number, vectors in enumerate(zip(*columns, strict=True)):
                for row in range(height):
                    inputs = k.broadcast(load(rows[row] + place + 4 * number, INT32))
                    for offset, column in zip(offsets, vectors, strict=True):
                        totals[row, offset].set(target.dot(precision, totals[row, offset], inputs, column))
            weights.set(weights + CACHE_LINE)
            ahead.set(ahead + prefetch.pace)
        return [(sums + (row * width + offset), total) for (row, offset), total in totals.items()]

    if form != "narrow":
        for place, total in run(0, depth, starts):
            store(place, total)
        return
    for offset in range(0, height * width, target.register):
        store(sums + offset, k.constant(0.0))
    for start in loop(0, depth, NARROW_BLOCK):
        for place, total in run(start, start + NARROW_BLOCK, starts + start * (width // NARROW_BLOCK)):
            store(place, load(place, vector(INT32)) + target.sum_pairs(total))
