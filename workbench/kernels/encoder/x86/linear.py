"""A linear layer on prepacked weights, with its bias, activation, gate and residual in the same pass.

Weights are cut into panels a few vectors wide, which are read from front to back. A tile of up to six tokens meets one
panel with all its sums in registers. In every precision, four bytes of a token are broadcast against a vector that has
four bytes of each output: one float32, two bfloat16 or four int8.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from workbench.kernels.encoder import int8
from workbench.kernels.encoder.x86 import InstructionSet
from workbench.kernels.encoder.x86 import language as k
from workbench.kernels.encoder.x86.functions import ACTIVATIONS
from workbench.kernels.encoder.x86.language import FLOAT, INT8, INT16, INT32, Value, Variable, load, loop, store, vector
from workbench.kernels.encoder.x86.steps import COLUMN_STEP, Arena, Step, Task, padded, read
from workbench.runtime.ops import Linear, Quantize

TILE_ROWS = 6
DEEPEST = 768  # inputs that a matmul in float sums at once, where it can stop, so that a panel stays in cache
Write: TypeAlias = Literal["set", "add", "multiply"]  # what becomes of the target's values


class _Fields(NamedTuple):
    source: Any  # buffers. A row of int8 is followed by its scale.
    target: Any
    start: Any  # in a row of the source
    depth: Any
    weights: Any
    panels: Any
    panel_size: Any
    scales: Any  # for int8: each output's, and then its bias


def linear(
    arena: Arena, isa: InstructionSet, op: Linear, buffers: tuple[int, int], rounding: Quantize | None, write: Write
) -> Iterator[Step]:
    """From the first buffer, which `rounding` wrote if there is one, to the second, in float32."""
    precision, weight = rounding.precision if rounding else "fp32", padded(op.weight, COLUMN_STEP, COLUMN_STEP)
    bias = torch.zeros(len(weight), device="cpu") if op.bias is None else padded(op.bias, COLUMN_STEP)
    is_deep = write == "add" or (write == "set" and weight.shape[1] > 2 * DEEPEST)
    is_sum, start = precision != "int8" and is_deep and not op.activation, 0
    for part in weight.split(DEEPEST, dim=1) if is_sum else [weight]:
        panels, depth = _pack(isa, part, bias * (start == 0), rounding)
        weights = arena.keep(panels)
        scales = 0 if op.scales is None else arena.keep_row(padded(op.scales, COLUMN_STEP), bias)
        fields, start = _Fields(*buffers, start, depth, weights, len(panels), panels[0].nbytes, scales), start + depth
        yield Step(f"{precision} matmul", _linear, fields, (precision, op.activation, write), parts=len(panels))
        write = "add"


def _pack(isa: InstructionSet, weight: Tensor, bias: Tensor, rounding: Quantize | None) -> tuple[Tensor, int]:
    """The panels, and the size of an input."""
    outputs = len(weight)
    # A run is what a tile sums at once. Each output has 4 bytes that its sum starts from, and then the run's weights.
    if not rounding or rounding.precision == "bf16":
        weight, starts = weight.to(torch.bfloat16 if rounding else torch.float32), bias
    elif isa.vnni:
        starts = weight.sum(dim=1, dtype=torch.int32) * -rounding.zero_point
    else:
        sums = weight.reshape(outputs, -1, int8.BLOCK // 4, 4).sum(dim=2, dtype=torch.int32)
        starts = ((sums[..., ::2] + sums[..., 1::2]) * -rounding.zero_point).short()
    starts, words = (part.contiguous().view(torch.int32) for part in (starts, weight))
    starts = starts.view(outputs, -1, 1)
    runs = torch.cat([starts, words.view(outputs, starts.shape[1], -1)], dim=2)
    panels = runs.view(-1, _panel_vectors(isa) * isa.lanes, runs[0].numel()).transpose(1, 2)
    return panels, words[0].nbytes


def _panel_vectors(isa: InstructionSet) -> int:
    """AVX-512 has 32 registers, and AVX2 has 16."""
    return 4 if isa.lanes == 16 else 2


def _linear(fields: Value, own: Value, precision: str, activation: str | None, write: Write) -> None:
    step, task, register = read(_Fields, fields), read(Task, own), k.isa().register
    (source, source_stride), (target, target_stride) = task.rows(step.source), task.rows(step.target)
    source, width = source + step.start, _panel_vectors(k.isa()) * register
    sums, tiles = k.scratch(TILE_ROWS * width), (task.count + (TILE_ROWS - 1)) // TILE_ROWS
    multiply = k.compiled(_multiply, k.isa(), 8, precision)
    pace = step.panel_size * 4 // (tiles * step.depth) + 1  # so that the tiles together prefetch the next panel
    height, taller = task.count // tiles, task.count % tiles

    for panel in loop(*task.share(step.panels)):
        weights = step.weights + panel * step.panel_size
        for tile in loop(0, tiles):
            first, rows = tile * height + k.minimum(tile, taller), k.where(tile < taller, height + 1, height)
            ahead = weights + step.panel_size + tile * pace * (step.depth >> 2)
            k.call(
                multiply, rows, source + first * source_stride, source_stride, step.depth, weights, sums, ahead, pace
            )
            for row in loop(first, first + rows):
                for offset in range(0, width, register):
                    column, y = panel * width + offset, load(sums + (row - first) * width + offset)
                    if precision == "int8":
                        y = y.view(vector(INT32)).to(FLOAT) * load(source + row * source_stride + step.depth, FLOAT)
                        y = k.fma(y, load(step.scales + column), load(step.scales + step.panels * width + column))
                    y = ACTIVATIONS[activation](y, precision == "fp32") if activation else y
                    place = target + row * target_stride + column
                    store(place, y if write == "set" else y + load(place) if write == "add" else y * load(place))


def _multiply(rows: Value, *arguments: Any) -> None:
    for height in range(1, TILE_ROWS + 1):
        with k.when(rows.equals(height)):
            _tile(height, *arguments)


def _tile(
    height: int,
    source: Value,
    stride: Value,
    depth: Value,
    panel: Value,
    sums: Value,
    first_ahead: Value,
    pace: Value,
    precision: str,
) -> None:
    register, narrow = k.isa().register, precision == "int8" and not k.isa().vnni
    offsets = range(0, _panel_vectors(k.isa()) * register, register)
    width, kind = offsets.stop, vector(FLOAT if precision != "int8" else INT16 if narrow else INT32)
    weights, ahead, rows = Variable(panel), Variable(first_ahead), [source + stride * row for row in range(height)]

    def run(start: Value | int, stop: Value) -> list[tuple[Value, Value]]:
        """Each total, with its place among the sums."""
        totals = {(row, offset): Variable(load(weights + offset, kind)) for row in range(height) for offset in offsets}
        weights.set(weights + width)
        for place in loop(start, stop, 4):
            columns = {offset: load(weights + offset, vector(INT32)) for offset in offsets}
            k.prefetch(ahead)
            if k.isa().lanes == 16:
                k.prefetch(ahead + (pace >> 1))
            for row in range(height):
                inputs = k.broadcast(load(rows[row] + place, INT32))
                for offset in offsets:
                    totals[row, offset].set(_dot(precision, totals[row, offset], inputs, columns[offset]))
            weights.set(weights + width)
            ahead.set(ahead + pace)
        return [(sums + (row * width + offset), total) for (row, offset), total in totals.items()]

    if not narrow:
        for place, total in run(0, depth):
            store(place, total)
        return
    for offset in range(0, height * width, register):
        store(sums + offset, k.constant(0.0))
    for start in loop(0, depth, int8.BLOCK):
        for place, total in run(start, start + int8.BLOCK):
            pairs = _x86("pmadd.wd", "pmaddw.d", INT32, total, k.constant(1, kind))
            store(place, load(place, vector(INT32)) + pairs)


def _dot(precision: str, total: Value, inputs: Value, weights: Value) -> Value:
    """Add the products of each lane's four bytes to the total."""
    if precision == "fp32":
        return k.fma(inputs.view(vector()), weights.view(vector()), total)
    bits = 8 * k.isa().register
    if precision == "bf16":
        return k.intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", vector(), total, inputs, weights)
    if k.isa().vnni:
        return k.intrinsic(f"llvm.x86.avx512.vpdpbusd.{bits}", vector(INT32), total, inputs, weights)
    return total + _x86("pmadd.ub.sw", "pmaddubs.w", INT16, inputs.view(vector(INT8)), weights.view(vector(INT8)))


def _x86(in_avx2: str, in_avx512: str, element: Any, *arguments: Value) -> Value:
    name = f"avx512.{in_avx512}.512" if k.isa().lanes == 16 else f"avx2.{in_avx2}"
    return k.intrinsic(f"llvm.x86.{name}", vector(element), *arguments)
