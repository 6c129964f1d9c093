"""Running steps on several threads, in one native call.

Steps are grouped into phases, and a phase is cut into tasks. Threads take the next task from a shared counter, and
start it once those of earlier phases are done. So none waits for a thread that has no task, however late it wakes.

With many tokens, a task takes one block of them through every step up to the next attention, and its activations stay
in that core's cache. With few, reading the weights is the cost, so each thread takes a share of each layer's outputs.
"""

import ctypes
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..ops.panels import round_up
from . import language as k
from .compiling import Kernel
from .language import CACHE_LINE, INT, Value, Variable, load, loop, store
from .profile import PROFILE
from .steps import SCRATCH_BYTES, WORD, Buffer, Step, Task, read, zeros
from .target import Target
from .threads import OFFER_CORE, Threads, spin_while

BLOCK_TOKENS = 102  # two blocks then hold the 197 tokens of an image
FEW_TOKENS = 36  # for each thread
_SPARE_ROWS = 32  # attention reads this far past the last token, and ignores what it finds
_STEP_WORDS = 16  # the kernel's address, the number of its name, and its fields
_NAMES = 16  # at most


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
    counters: Any  # a cache line each for the next task, the tasks done and the threads come; then each thread's ticks
    scratch: Any
    scratch_stride: Any
    offer_core: Any


_RunWords = ctypes.c_int64 * len(_Run._fields)


class Workspace:
    """The buffers of one call at a time. `rows[buffer]` is a (tokens, width) array of each that is not scratch."""

    def __init__(
        self, widths: Mapping[int, int], scratch: Sequence[int], tokens: int, threads: int, token_scratch: int
    ) -> None:
        self.tokens, self.threads, self.rows = tokens, threads, dict[int, np.ndarray]()
        self.table = np.zeros((max(widths) + 1, len(Buffer._fields)), np.int64)
        for number, width in filter(itemgetter(1), widths.items()):
            # An odd number of cache lines spreads rows over the cache's sets. The extra one holds an int8 row's scale.
            stride = (4 * round_up(width) // CACHE_LINE + 1) * CACHE_LINE
            count = threads * BLOCK_TOKENS if number in scratch else tokens + _SPARE_ROWS
            rows = self.rows[number] = zeros(count * stride).view(np.float32).reshape(count, -1)
            self.table[number] = rows.ctypes.data, stride, number in scratch
        self.counters = np.zeros(3 * CACHE_LINE // WORD + threads * _NAMES, np.int64)
        self.scratch = zeros(threads * (stride := SCRATCH_BYTES + tokens * token_scratch))
        self.addresses = self.table.ctypes.data, self.counters.ctypes.data, self.scratch.ctypes.data, stride

    def fill(self, buffer: int, values: np.ndarray) -> None:
        """From (tokens, width), with zeros as padding."""
        rows = self.rows[buffer][: len(values)]
        rows[:, : values.shape[1]], rows[:, values.shape[1] :] = values, 0

    def point(self, buffer: int, array: np.ndarray) -> None:
        """Make the caller's contiguous array one of the buffers of width 0, for the next run."""
        self.table[buffer, :2] = array.ctypes.data, array.strides[0]


class Program:
    """`widths` gives each buffer's number and its float32 values in a row. No `scratch` outlives an attention."""

    def __init__(
        self, target: Target, threads: Threads, steps: Sequence[Step], widths: Mapping[int, int], scratch: Sequence[int]
    ) -> None:
        self._threads, self._widths, self._scratch, self._spare = threads, widths, scratch, list[Workspace]()
        self._names = list(dict.fromkeys(step.name for step in steps))
        self._table = np.zeros((len(steps), _STEP_WORDS), np.int64)
        for row, step in zip(self._table, steps, strict=True):
            words = Kernel(step.kernel, 2, step.choices), self._names.index(step.name), *step.fields
            row[: len(words)] = [word.address(target) if isinstance(word, Kernel) else word for word in words]
        self._kinds = _Kinds((step.parts, step.mixes_tokens) for step in steps)
        self._token_scratch = max((step.token_scratch for step in steps), default=0)
        self._steps, self._work = self._table.ctypes.data, Kernel(_work, 1).address(target)

    @contextmanager
    def workspace(self, tokens: int) -> Iterator[Workspace]:
        """It is the caller's alone. Afterwards it is kept for the next call, with its memory."""
        space, threads = None, self._threads.count
        with suppress(IndexError):
            space = self._spare.pop()
        if space is None or space.tokens < tokens or space.threads != threads:
            space = Workspace(self._widths, self._scratch, round_up(tokens, 512), threads, self._token_scratch)
        yield space
        self._spare.append(space)

    def run(self, space: Workspace, steps: range, segments: np.ndarray, table: np.ndarray) -> None:
        """`table` is the tokens', as (fields, tokens)."""
        tokens, threads, table = table.shape[1], space.threads, np.ascontiguousarray(table, np.int32)
        if not (steps and tokens):
            return
        is_few = tokens < threads * FEW_TOKENS
        blocks = round_up(-(-tokens // BLOCK_TOKENS), 1 if is_few else threads)
        _, phases, tasks = kept = _phases(self._kinds, steps, threads, is_few, blocks, len(segments))
        (buffers, *own), places = space.addresses, (segments.ctypes.data, table.ctypes.data)
        run = _RunWords(self._steps, phases, tasks, buffers, tokens, *places, *own, OFFER_CORE)
        space.counters.fill(0)
        start = time.perf_counter()
        self._threads.run(self._work, ctypes.addressof(run), threads)
        del kept
        if profile := PROFILE.get():
            ticks = space.counters[-threads * _NAMES :].reshape(threads, -1).sum(axis=0)
            seconds = ticks * (time.perf_counter() - start) / max(1, ticks.sum())
            profile.seconds += Counter(dict(zip(self._names, seconds.tolist(), strict=False)))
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
    with k.target().flushing_denormals():
        _take_tasks(read(_Run, address))


def _take_tasks(run: _Run) -> None:
    next_task, done, thread = run.counters, run.counters + CACHE_LINE, k.atomic_add(run.counters + 2 * CACHE_LINE, 1)
    ticks, task = run.counters + 3 * CACHE_LINE + thread * (WORD * _NAMES), k.scratch(WORD * len(Task._fields))
    shared = run.segments, run.columns, run.tokens, run.scratch + thread * run.scratch_stride
    number, place = Variable(k.atomic_add(next_task, 1)), Variable(run.phases)
    with k.while_(lambda: number < run.tasks):
        with k.while_(lambda: number >= read(_Phase, place).task_stop):
            place.set(place + WORD * len(_Phase._fields))
        phase = read(_Phase, place)
        block, part = (number - phase.first_task) // phase.parts, (number - phase.first_task) % phase.parts
        first, stop = (run.tokens * (block % phase.token_blocks + end) // phase.token_blocks for end in (0, 1))
        scratch_row = k.where(phase.reuses_scratch > 0, thread * BLOCK_TOKENS, first)
        own = Task(run.buffers, first, stop - first, scratch_row, block, part, phase.parts, *shared)
        for position, field in enumerate(own):
            store(task + WORD * position, field)
        spin_while(lambda: k.atomic_load(done) < phase.first_task, run.offer_core)
        for index in loop(phase.first_step, phase.step_stop):
            step, start = run.steps + index * (WORD * _STEP_WORDS), k.target().clock()
            k.call(load(step, INT), step + 2 * WORD, task)
            total = ticks + WORD * load(step + WORD, INT)
            store(total, load(total, INT) + k.target().clock() - start)
        k.atomic_add(done, 1)
        number.set(k.atomic_add(next_task, 1))
