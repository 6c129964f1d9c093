"""Attention of a few queries over a cache, as in a step of generation. A task is one key head of one segment.

Keys are never moved once they are in the cache. Each row has a list of the slots of its own tokens, so choosing beams
only copies lists. A chunk of keys or values is gathered once, and then serves every query that shares it: the heads of
a group, and across to the encoder, all the beams of an input. Each lane holds a key.
"""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from ..ops import Attention
from ..ops.panels import round_up
from . import language as k
from .attention import HEAD_STEP, WIDEST_HEAD, Segment
from .functions import LOG2_E, across_lanes, exp2, sum_each
from .language import CACHE_LINE, FLOAT, HALF, INT32, Value, Variable, load, loop, store
from .steps import COLUMN, TOKEN_FIELDS, WORD, Arena, Step, Task, read

# Further rows of the tokens' table: the token's own slot; where its row's list of slots starts; and the first slot
# and the number of the encoder's tokens that it attends to.
SLOT, SLOT_LIST, MEMORY_START, MEMORY_COUNT = CACHE_FIELDS = range(len(TOKEN_FIELDS), len(TOKEN_FIELDS) + 4)
MOST_QUERIES = 64  # that share a chunk
_CHUNK = 64  # keys
_ROW = 4 * WIDEST_HEAD + CACHE_LINE  # in the thread's own arrays; an odd number of lines spreads them over the cache
_LARGEST_HALF = 65504.0
_MIXED_VECTORS = 4  # of a head's values that are summed at once


class Place(NamedTuple):
    """Where a layer's keys are: in a buffer that is (layers × keys and values × key heads, slots, padded head)."""

    buffer: int
    layer: int
    is_half: bool  # whether it holds float16


class _Append(NamedTuple):
    source: Any  # buffers
    cache: Any
    start: Any  # in a row of the source
    size: Any  # of a head
    heads: Any
    first: Any  # in the cache, the number of the first head


class _Attend(NamedTuple):
    queries: Any  # buffers
    target: Any
    cache: Any
    lists: Any  # int32: each row's slots
    size: Any  # of a head
    group: Any  # query heads for each key head
    first_keys: Any  # in the cache, the number of the first head
    first_values: Any
    scale: Any  # an address
    window: Any
    biases: Any  # the address of a row for each head, or the buffer of the queries' own
    bias_stride: Any  # from one head to the next
    bias_offsets: Any  # int32, by how far a key is behind
    reach: Any  # the last of those


def append(source: int, column: int, spec: Attention, place: Place, are_values: bool) -> Step:
    """Copy each token's keys or values, which start at `column` of its row, to its slot."""
    size, first = 4 * round_up(spec.head_width, HEAD_STEP), (2 * place.layer + are_values) * spec.key_heads
    fields = _Append(source, place.buffer, 4 * column, size, spec.key_heads, first)
    return Step("cache", _append, fields, (place.is_half,))


def attend(arena: Arena, buffers: tuple[int, int, int, int], spec: Attention, place: Place) -> Step:
    """The buffers are those of the queries, the result, the lists of slots, and any biases of the queries' own."""
    queries, target, lists, own_biases = buffers
    kind, biases = None, (0, 0, 0, 0)
    if spec.buckets is not None:
        offsets = arena.keep((4 * spec.heads * spec.buckets).astype(np.int32))
        kind, biases = "own", (own_biases, 4, offsets, len(spec.buckets) - 1)
    elif spec.bias is not None:
        reach = spec.bias.shape[1] // 2
        offsets = arena.keep(4 * np.arange(reach, -1, -1, dtype=np.int32))
        kind, biases = "table", (arena.keep(spec.bias), 4 * spec.bias.shape[1], offsets, reach)
    sizes = 4 * round_up(spec.head_width, HEAD_STEP), spec.heads // spec.key_heads
    firsts = 2 * place.layer * spec.key_heads, (2 * place.layer + 1) * spec.key_heads
    scale = arena.keep(np.array([LOG2_E * spec.score_scale], np.float32))
    window = 2**31 if spec.window is None else spec.window
    fields = _Attend(queries, target, place.buffer, lists, *sizes, *firsts, scale, window, *biases)
    name = "attention to the encoder" if spec.across else "attention"
    return Step(name, _attend, fields, (spec.across, place.is_half, kind), parts=spec.key_heads, mixes_tokens=True)


def _append(fields: Value, own: Value, is_half: bool) -> None:
    step, task = read(_Append, fields), read(Task, own)
    (rows, stride), (cache, head_stride) = task.rows(step.source), task.whole(step.cache)
    for token in loop(*task.share(task.count)):
        slot = cache + task.field(SLOT, task.first + token) * (step.size >> int(is_half))
        for head in loop(0, step.heads):
            source, target = (
                rows + token * stride + step.start + head * step.size,
                slot + (step.first + head) * head_stride,
            )
            for offset in loop(0, step.size, k.target().register):
                x = load(source + offset)
                x = k.minimum(k.maximum(x, -_LARGEST_HALF), _LARGEST_HALF).to(HALF) if is_half else x
                store(target + (offset >> int(is_half)), x)


def _attend(fields: Value, own: Value, across: bool, is_half: bool, bias: str | None) -> None:
    step, task = read(_Attend, fields), read(Task, own)
    segment = read(Segment, task.segments + task.block * (WORD * len(Segment._fields)))
    together = MOST_QUERIES // step.group if across else 1
    for token in loop(segment.first, segment.stop, together):
        _Queries(step, task, token, k.minimum(segment.stop - token, together), across, is_half, bias).attend()


class _Queries:
    """Those of some tokens that have the same keys, in the heads of one group."""

    def __init__(
        self, step: _Attend, task: Task, token: Value, tokens: Value, across: bool, is_half: bool, bias: str | None
    ) -> None:
        self.step, self.task, self.token, self.count = step, task, token, tokens * step.group
        self.across, self.is_half, self.bias = across, is_half, bias
        # A row for each key of the chunk; then for each query its sum of values, its weights, and its softmax so far.
        self.staged, self.mixed = task.scratch, task.scratch + _CHUNK * _ROW
        self.weights, self.softmax = (self.mixed + part * MOST_QUERIES * _ROW for part in (1, 2))
        self.stop = task.field(MEMORY_COUNT, token) if across else task.field(COLUMN, token) + 1
        self.first_slot = task.field(MEMORY_START if across else SLOT_LIST, token)

    def attend(self) -> None:
        step, register = self.step, k.target().register
        for query in loop(0, self.count):
            peak, total, _ = self._softmax_of(query)
            store(peak, k.constant(-1e30))
            store(total, k.constant(0.0))
            for offset in loop(0, step.size, register):
                store(self.mixed + query * _ROW + offset, k.constant(0.0))
        for chunk in loop(k.maximum(self.stop - 1 - step.window, 0), self.stop, _CHUNK):
            count = k.minimum(self.stop - chunk, _CHUNK)
            self._gather(step.first_keys, chunk, count, step.first_values, chunk)
            for query in loop(0, self.count):
                self._score(query, chunk, count)
                self._weigh(query, count)
            self._gather(step.first_values, chunk, count, step.first_keys, chunk + _CHUNK)
            for query in loop(0, self.count):
                self._mix(query, count)
        for query in loop(0, self.count):
            factor = 1.0 / across_lanes(load(self._softmax_of(query)[1]), operator.add)
            for offset in loop(0, step.size, register):
                store(self._head(step.target, query) + offset, load(self.mixed + query * _ROW + offset) * factor)

    def _gather(self, first_head: Value, chunk: Value, count: Value, next_head: Value, next_chunk: Value) -> None:
        """It prefetches what the next call will read."""
        (cache, stride), shift = self.task.whole(self.step.cache), int(self.is_half)
        lists, _ = self.task.whole(self.step.lists)

        def row(head: Value, key: Value) -> Value:
            slot = self.first_slot + key
            slot = slot if self.across else k.unsigned(load(lists + 4 * slot, INT32))
            return cache + (head + self.task.part) * stride + slot * (self.step.size >> shift)

        for key in loop(0, count):
            source, ahead = row(first_head, chunk + key), row(next_head, k.minimum(next_chunk + key, self.stop - 1))
            for offset in loop(0, self.step.size, k.target().register):
                k.prefetch(ahead + (offset >> shift))
                x = load(source + (offset >> shift), k.vector(HALF if self.is_half else FLOAT, k.target().lanes))
                store(self.staged + key * _ROW + offset, x.to(FLOAT) if self.is_half else x)

    def _score(self, query: Value, chunk: Value, count: Value) -> None:
        step, lanes, scores = self.step, k.target().lanes, self.weights + query * _ROW
        head = self._head(step.queries, query)
        for first in loop(0, count, lanes):
            sums = [Variable(k.constant(0.0)) for _ in range(lanes)]
            for offset in loop(0, step.size, k.target().register):
                x = load(head + offset)
                for key, total in enumerate(sums):
                    total.set(k.fma(x, load(self.staged + first * _ROW + offset + key * _ROW), total))
            is_real = k.lane_numbers() < (count - first).to(INT32)
            store(scores + 4 * first, k.where(is_real, sum_each(sums) * load(step.scale, FLOAT), -math.inf))
        if self.bias:
            biases = step.biases
            if self.bias == "own":
                rows, stride = self.task.whole(step.biases)
                biases = rows + self.token * stride
            biases += (self.task.part * step.group + query) * step.bias_stride
            for place in loop(0, count):
                behind = k.minimum(self.stop - 1 - chunk - place, step.reach)
                bias = load(biases + k.unsigned(load(step.bias_offsets + 4 * behind, INT32)), FLOAT)
                store(scores + 4 * place, load(scores + 4 * place, FLOAT) + bias * LOG2_E)

    def _weigh(self, query: Value, count: Value) -> None:
        """Turn scores into weights, and find the factor by which those of earlier chunks shrink."""
        (peak, total, factor), scores = self._softmax_of(query), self.weights + query * _ROW
        highest = Variable(load(peak))
        for place in loop(scores, scores + 4 * count, k.target().register):
            highest.set(k.maximum(highest, load(place)))
        new_peak = across_lanes(highest, k.maximum)
        store(factor, exp2(load(peak) - new_peak))
        store(peak, new_peak)
        weights = Variable(load(total) * load(factor))
        for place in loop(scores, scores + 4 * count, k.target().register):
            store(place, weight := exp2(load(place) - new_peak))
            weights.set(weights + weight)
        store(total, weights)

    def _mix(self, query: Value, count: Value) -> None:
        """Past the end of a short head it sums whatever is there, and nothing reads that."""
        register, factor = k.target().register, load(self._softmax_of(query)[2])
        offsets = range(0, _MIXED_VECTORS * register, register)
        for start in loop(0, self.step.size, offsets.stop):
            mixed = self.mixed + query * _ROW + start
            sums = [Variable(load(mixed + offset) * factor) for offset in offsets]
            for key in loop(0, count):
                weight = load(self.weights + query * _ROW + 4 * key, FLOAT)
                for total, offset in zip(sums, offsets, strict=True):
                    total.set(k.fma(weight, load(self.staged + key * _ROW + start + offset), total))
            for total, offset in zip(sums, offsets, strict=True):
                store(mixed + offset, total)

    def _softmax_of(self, query: Value) -> list[Value]:
        """The addresses of its highest score, of each lane's sum of weights, and of the last factor."""
        return [self.softmax + (3 * query + part) * CACHE_LINE for part in range(3)]

    def _head(self, buffer: Value, query: Value) -> Value:
        (rows, stride), group = self.task.whole(buffer), self.step.group
        return rows + (self.token + query // group) * stride + (self.task.part * group + query % group) * self.step.size
