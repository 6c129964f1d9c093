"""Running steps on torch's own threads, in one native call.

Steps are grouped into phases, and a phase is cut into tasks. Threads take the next task from a shared counter, and
start it once those of earlier phases are done. So none waits for a thread that has no task, however late it wakes.

With many tokens, a task takes one block of them through every step up to the next attention, and its activations stay
in that core's cache. With few, reading the weights is the cost, so each thread takes a share of each layer's outputs.
"""

import ctypes
import itertools
import threading
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.kernels import runtime
from workbench.kernels.encoder.x86 import InstructionSet
from workbench.kernels.encoder.x86 import language as k
from workbench.kernels.encoder.x86.attention import SPARE_ROWS
from workbench.kernels.encoder.x86.language import CACHE_LINE, INT, INT32, VOID, Value, Variable, load, loop, store
from workbench.kernels.encoder.x86.steps import WORD, Buffer, Step, Task, read, round_up, zeros

BLOCK_TOKENS = 96
FEW_TOKENS = 36  # for each thread
_STEP_WORDS = 16  # the kernel's address, the number of its name, and its fields
_NAMES = 16  # at most
_SPINS = 2000  # before a waiting thread offers its core to others
_FLUSH_DENORMALS = 0x8040  # bits of the MXCSR register. Intel CPUs stall on such numbers, which a softmax makes.


class _Phase(NamedTuple):
    first_step: Any
    step_stop: Any
    first_task: Any
    task_stop: Any
    blocks: Any
    parts: Any
    token_blocks: Any  # 1 if the blocks are attention's segments, whose task covers all tokens
    reuses_scratch: Any


class _Run(NamedTuple):
    steps: Any
    phases: Any
    tasks: Any
    buffers: Any
    tokens: Any
    segments: Any
    columns: Any
    counters: Any  # a cache line each for the next task, the tasks done and the threads come; then each thread's cycles


class Workspace:
    """The buffers of one thread's calls. `rows[buffer]` is a (tokens, width) array of each that is not scratch."""

    def __init__(self, widths: Mapping[int, int], scratch: Sequence[int], tokens: int, threads: int) -> None:
        self.tokens, self.threads, self.rows = tokens, threads, dict[int, np.ndarray]()
        self.table = np.zeros((max(widths) + 1, len(Buffer._fields)), np.int64)
        for number, width in widths.items():
            # An odd number of cache lines spreads rows over the cache's sets. The extra one holds an int8 row's scale.
            stride = (4 * round_up(width) // CACHE_LINE + 1) * CACHE_LINE
            count = threads * BLOCK_TOKENS if number in scratch else tokens + SPARE_ROWS
            rows = self.rows[number] = zeros(count * stride).numpy().view(np.float32).reshape(count, -1)
            self.table[number] = rows.ctypes.data, stride, number in scratch
        self.counters = np.zeros(3 * CACHE_LINE // WORD + threads * _NAMES, np.int64)
        self.addresses = self.table.ctypes.data, self.counters.ctypes.data


class Program:
    """`widths` gives each buffer's number and its float32 values in a row. No `scratch` outlives an attention."""

    def __init__(
        self, isa: InstructionSet, steps: Sequence[Step], widths: Mapping[int, int], scratch: Sequence[int]
    ) -> None:
        self._widths, self._scratch, self._own = widths, scratch, threading.local()
        self._names = list(dict.fromkeys(step.name for step in steps))
        self._table = np.zeros((len(steps), _STEP_WORDS), np.int64)
        for row, step in zip(self._table, steps, strict=True):
            words = k.compiled(step.kernel, isa, 2, *step.choices), self._names.index(step.name), *step.fields
            row[: len(words)] = words
        self._kinds = _Kinds((step.parts, step.mixes_tokens) for step in steps)
        self._work = runtime.Region(k.compiled(_work, isa, 1))

    def workspace(self, tokens: int) -> Workspace:
        """The calling thread's own, which keeps its size from call to call."""
        space, threads = getattr(self._own, "space", None), torch.get_num_threads()
        if space is None or space.tokens < tokens or space.threads != threads:
            space = self._own.space = Workspace(self._widths, self._scratch, round_up(tokens, 512), threads)
        return space

    def run(self, space: Workspace, steps: range, segments: np.ndarray, columns: np.ndarray) -> None:
        """`columns` is each token's in its padded row."""
        tokens, threads, columns = len(columns), space.threads, columns.astype(np.int32)
        is_few = tokens < threads * FEW_TOKENS
        blocks = round_up(-(-tokens // BLOCK_TOKENS), 1 if is_few else threads)
        _, phases, tasks = kept = _phases(self._kinds, steps, threads, is_few, blocks, len(segments))
        (buffers, counters), places = space.addresses, (segments.ctypes.data, columns.ctypes.data)
        run = (ctypes.c_int64 * len(_Run._fields))(
            self._table.ctypes.data, phases, tasks, buffers, tokens, *places, counters
        )
        space.counters.fill(0)
        start = time.perf_counter()
        runtime.OPENMP(self._work, run, threads, 0)
        del kept
        if profile := runtime.PROFILE.get():
            cycles = space.counters[-threads * _NAMES :].reshape(threads, -1).sum(axis=0)
            seconds = cycles * (time.perf_counter() - start) / cycles.sum()
            profile.seconds.update(dict(zip(self._names, seconds.tolist(), strict=False)))
            used = sum(rows[:tokens].nbytes for rows in space.rows.values())
            profile.workspace_bytes = max(profile.workspace_bytes, used)


class _Kinds(list[tuple[int, bool]]):
    """Each step's `parts` and `mixes_tokens`. It is hashed by identity, which is quick."""

    __hash__ = object.__hash__  # type: ignore[assignment]


@lru_cache(256)
def _phases(
    kinds: _Kinds, steps: range, threads: int, is_few: bool, blocks: int, segments: int
) -> tuple[np.ndarray, int, int]:
    """Their table, its address, and the number of tasks."""
    phases: list[_Phase] = []
    # A step that divides its outputs among threads is a phase by itself.
    for _, group in itertools.groupby(steps, lambda i: i if kinds[i][1] or (is_few and kinds[i][0]) else -1):
        numbers, done = list(group), phases[-1].task_stop if phases else 0
        parts, mixes_tokens = kinds[numbers[0]]
        if mixes_tokens:
            shape = segments, parts, 1, False
        else:
            shape = blocks, min(parts or threads, -(-threads // blocks)) if is_few else 1, blocks, not is_few
        phases.append(_Phase(numbers[0], numbers[-1] + 1, done, done + shape[0] * shape[1], *shape))
    table = np.array(phases, np.int64)
    return table, table.ctypes.data, phases[-1].task_stop


def _work(address: Value) -> None:
    """What each thread runs."""
    run, task, mode = read(_Run, address), k.scratch(WORD * len(Task._fields)), k.scratch(8)
    next_task, done, thread = run.counters, run.counters + CACHE_LINE, k.atomic_add(run.counters + 2 * CACHE_LINE, 1)
    cycles = run.counters + 3 * CACHE_LINE + thread * (WORD * _NAMES)
    k.intrinsic("llvm.x86.sse.stmxcsr", VOID, k.pointer(mode))
    store(mode + 4, load(mode, INT32) | _FLUSH_DENORMALS)
    k.intrinsic("llvm.x86.sse.ldmxcsr", VOID, k.pointer(mode + 4))

    number, place = Variable(k.atomic_add(next_task, 1)), Variable(run.phases)
    with k.while_(lambda: number < run.tasks):
        with k.while_(lambda: number >= read(_Phase, place).task_stop):
            place.set(place + WORD * len(_Phase._fields))
        phase = read(_Phase, place)
        block, part = (number - phase.first_task) // phase.parts, (number - phase.first_task) % phase.parts
        first, stop = (run.tokens * (block % phase.token_blocks + end) // phase.token_blocks for end in (0, 1))
        scratch_row = k.where(phase.reuses_scratch > 0, thread * BLOCK_TOKENS, first)
        own = Task(run.buffers, first, stop - first, scratch_row, block, part, phase.parts, run.segments, run.columns)
        for position, field in enumerate(own):
            store(task + WORD * position, field)
        _wait(done, phase.first_task)
        for index in loop(phase.first_step, phase.step_stop):
            step, start = run.steps + index * (WORD * _STEP_WORDS), k.intrinsic("llvm.readcyclecounter", INT)
            k.call(load(step, INT), step + 2 * WORD, task)
            total = cycles + WORD * load(step + WORD, INT)
            store(total, load(total, INT) + k.intrinsic("llvm.readcyclecounter", INT) - start)
        k.atomic_add(done, 1)
        number.set(k.atomic_add(next_task, 1))
    k.intrinsic("llvm.x86.sse.ldmxcsr", VOID, k.pointer(mode))


def _wait(counter: Value, count: Value) -> None:
    spins = Variable(0)
    with k.while_(lambda: k.atomic_load(counter) < count):
        k.intrinsic("llvm.x86.sse2.pause", VOID)
        spins.set(spins + 1)
        with k.when(spins > _SPINS):
            k.intrinsic("sched_yield", INT32)
