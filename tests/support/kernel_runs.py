"""Runs of single kernels. They need NumPy alone, so that an ARM Python with no torch can make them too."""

from itertools import pairwise

import numpy as np

from workbench.runtime.kernels import attention, embedding, linear, tokens
from workbench.runtime.kernels import language as k
from workbench.runtime.kernels.compiling import Kernel, link
from workbench.runtime.kernels.functions import ACTIVATIONS
from workbench.runtime.kernels.program import Program
from workbench.runtime.kernels.steps import Arena
from workbench.runtime.kernels.threads import OwnThreads
from workbench.runtime.native.generator import NativeGenerator
from workbench.runtime.native.layout import with_panels
from workbench.runtime.ops import storage

SOURCE, NORMED, ROUNDED, TARGET = range(4)
_LINKED = {}


def run(target, steps, inputs, widths, lengths=None, table=None, threads=1, scratch=()):
    """`inputs` fills some buffers. Gives them all. `table` is the tokens', and starts with their columns."""
    count = len(inputs[SOURCE])
    table = np.arange(count)[None] if table is None else table
    program = Program(target, OwnThreads(target, threads), steps, dict(enumerate(widths)), scratch)
    with program.workspace(count) as space:
        for buffer, values in inputs.items():
            space.rows[buffer][:count, : values.shape[1]] = values
        program.run(space, range(len(steps)), attention.segments(lengths or [count], table[0]), table)
        return [space.rows[buffer][:count, :width].copy() for buffer, width in enumerate(widths)]


def linear_steps(arena, target, op, buffers, rounding=None, write="set"):
    op = with_panels(op, rounding and rounding.precision, arena)
    return list(linear.linear(arena, target, op, buffers, rounding, write))


def matmul(target, x, op, rounding, before, write, threads):
    arena, (outputs, width) = Arena(), op.weight.shape
    steps = [tokens.prepare(arena, width, (SOURCE, NORMED, ROUNDED), None, rounding)]
    steps += linear_steps(arena, target, op, (ROUNDED if rounding else SOURCE, TARGET), rounding, write)
    inputs = {SOURCE: x} | ({} if before is None else {TARGET: before})
    return run(target, steps, inputs, [width] * 3 + [outputs], threads=threads)[TARGET]


def normed_matmul_added(target, x, op, norm, residual):
    arena, (outputs, width) = Arena(), op.weight.shape
    steps = linear_steps(arena, target, op, (SOURCE, NORMED))
    assert len(steps) > 1
    steps.append(tokens.add_normed(arena, (NORMED, TARGET), norm))
    return run(target, steps, {SOURCE: x, NORMED: residual, TARGET: residual}, [width, outputs, 1, outputs])[TARGET]


def feed_forward(target, x, norm, up, down, threads, scratch):
    arena, (inner, width) = Arena(), up.weight.shape
    steps = [tokens.prepare(arena, width, (SOURCE, NORMED, ROUNDED), norm, None)]
    for op, buffers in zip((up, down), pairwise((NORMED, ROUNDED, TARGET)), strict=True):
        steps += linear_steps(arena, target, op, buffers)
    return run(target, steps, {SOURCE: x}, [width, width, inner, width], threads=threads, scratch=scratch)[TARGET]


def prepare(target, x, norm, rounding):
    """The normed rows, and the rounded ones."""
    arena, width = Arena(), x.shape[1]
    step = tokens.prepare(arena, width, (SOURCE, NORMED, ROUNDED), norm, rounding)
    return run(target, [step], {SOURCE: x}, [width] * 3)[NORMED:]


def rotate(target, x, angles, columns, head, norm):
    arena = Arena()
    step = tokens.rotate(arena, SOURCE, columns, head, norm, 1)
    return run(target, [step], {SOURCE: x, 1: angles}, [x.shape[1], angles.shape[1]], threads=2)[SOURCE]


def attend(target, qkv, spec, lengths, columns, may_round=False):
    """`qkv` is (tokens, heads, padded head)."""
    arena, rows = Arena(), qkv.reshape(len(qkv), -1)
    step, widths = attention.attention(arena, (SOURCE, 1), spec, may_round), [rows.shape[1], spec.heads * qkv.shape[2]]
    return run(target, [step], {SOURCE: rows}, widths, lengths, columns[None], 2)[1]


def look_up(target, before, ids, table, scales, first, adds):
    arena, fields = Arena(), np.stack([np.arange(len(ids)), ids])
    step = embedding.look_up(arena, SOURCE, 1, table, scales, first, adds)
    return run(target, [step], {SOURCE: before}, [before.shape[1]], table=fields, threads=2)[SOURCE]


def run_job(target, code, name, arrays, numbers, threads):
    """A jagged operator's kernel, whose source needs torch, as machine code. Gives its arrays afterwards."""
    if name not in _LINKED:
        _LINKED[name] = link(code, name)
    job = np.array([*(array.ctypes.data for array in arrays), *numbers], np.int64)
    OwnThreads(target, threads).run(_LINKED[name], job.ctypes.data, threads)
    return arrays


def activate(target, x, name, exact):
    y = np.empty_like(x)
    Kernel(_activate, 3, (name, exact)).function(target)(x.ctypes.data, y.ctypes.data, x.nbytes)
    return y


def _activate(source, out, size, name, exact):
    for offset in k.loop(0, size, k.target().register):
        k.store(out + offset, ACTIVATIONS[name](k.load(source + offset), exact))


def decode(target, saved, encoded, script):
    """`saved` is a decoder's packed list, flattened. A turn of the script selects rows, and then feeds them tokens."""
    steps, logits = NativeGenerator(storage.rebuilt(*saved), None, target, OwnThreads(target, 2)).start(encoded), []
    for rows, fed, every in script:
        steps.select(rows)
        steps.feed(fed, every)
        logits.append((*steps.logits()[:2], *steps.likeliest(None)[::2]))
    return logits
