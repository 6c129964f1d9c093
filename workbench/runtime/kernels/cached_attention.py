"""Attention of a few queries over a cache, as in a step of generation. A task is one key head of one segment.

Keys are never moved once they are in the cache. Each row has a list of the slots of its own tokens, so choosing beams
only copies lists. A chunk of keys or values is read once, and serves every query that shares it: the heads of a group,
and across to the encoder, all the beams of an input. While it meets the keys it prefetches the values, and the other
way round, so that memory is never idle.
"""

import math
import operator
from collections.abc import Callable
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
SPARE_SLOTS = 16  # it reads so far past the encoder's last key, and ignores what it finds
_CHUNK = 64  # keys
_ROW = 4 * WIDEST_HEAD + CACHE_LINE  # in the thread's own arrays; an odd number of lines spreads them over the cache
_LARGEST_HALF = 65504.0
_TILE = 4  # queries that meet a key or a value while it is in registers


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
    size, group = 4 * round_up(spec.head_width, HEAD_STEP), spec.heads // spec.key_heads
    firsts = 2 * place.layer * spec.key_heads, (2 * place.layer + 1) * spec.key_heads
    scale = arena.keep(np.array([LOG2_E * spec.score_scale], np.float32))
    window = 2**31 if spec.window is None else spec.window
    fields = _Attend(queries, target, place.buffer, lists, group, *firsts, scale, window, *biases)
    name = "attention to the encoder" if spec.across else "attention"
    return Step(
        name, _attend, fields, (size, spec.across, place.is_half, kind), parts=spec.key_heads, mixes_tokens=True
    )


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


def _attend(fields: Value, own: Value, size: int, across: bool, is_half: bool, bias: str | None) -> None:
    """`size` is that of a head in float32."""
    step, task = read(_Attend, fields), read(Task, own)
    segment = read(Segment, task.segments + task.block * (WORD * len(Segment._fields)))
    together = MOST_QUERIES // step.group if across else 1
    for token in loop(segment.first, segment.stop, together):
        _Queries(step, task, token, k.minimum(segment.stop - token, together), size, across, is_half).attend(bias)


class _Queries:
    """Those of some tokens that have the same keys, in the heads of one group."""

    def __init__(
        self, step: _Attend, task: Task, token: Value, tokens: Value, size: int, across: bool, is_half: bool
    ) -> None:
        self.step, self.task, self.token, self.count = step, task, token, tokens * step.group
        self.size, self.across, self.shift = size, across, int(is_half)
        # For each query: a copy of it, its sum of values, its weights, and its softmax so far.
        self.queries, self.mixed, self.weights, self.softmax = (
            task.scratch + part * MOST_QUERIES * _ROW for part in range(4)
        )
        self.stop = task.field(MEMORY_COUNT, token) if across else task.field(COLUMN, token) + 1
        self.first_slot, self.lists = (
            task.field(MEMORY_START if across else SLOT_LIST, token),
            task.whole(step.lists)[0],
        )
        cache, stride = task.whole(step.cache)
        self.keys, self.values = (
            cache + (first + task.part) * stride for first in (step.first_keys, step.first_values)
        )

    def attend(self, bias: str | None) -> None:
        step, register = self.step, k.target().register
        for query in loop(0, self.count):
            peak, total, _ = self._softmax_of(query)
            store(peak, k.constant(-1e30))
            store(total, k.constant(0.0))
            head = self._head(step.queries, query)
            for offset in loop(0, self.size, register):
                store(self.queries + query * _ROW + offset, load(head + offset) * load(step.scale, FLOAT))
                store(self.mixed + query * _ROW + offset, k.constant(0.0))
        for chunk in loop(k.maximum(self.stop - 1 - step.window, 0), self.stop, _CHUNK):
            count = k.minimum(self.stop - chunk, _CHUNK)
            self._in_tiles(self._score, chunk, count)
            for query in loop(0, self.count):
                if bias:
                    self._add_biases(query, chunk, count, bias)
                self._weigh(query, count)
            self._in_tiles(self._mix, chunk, count)
        for query in loop(0, self.count):
            factor = 1.0 / across_lanes(load(self._softmax_of(query)[1]), operator.add)
            head = self._head(step.target, query)
            for offset in loop(0, self.size, register):
                store(head + offset, load(self.mixed + query * _ROW + offset) * factor)

    def _in_tiles(self, work: Callable[[Value, int, Value, Value], None], chunk: Value, count: Value) -> None:
        """A query's sums are made in the same order in a tile of any height, so they do not depend on the others."""
        for first in loop(0, self.count, _TILE):
            for height in range(1, _TILE + 1):
                with k.when(k.minimum(self.count - first, _TILE).equals(height)):
                    work(first, height, chunk, count)

    def _slot(self, key: Value) -> Value:
        """Its offset in a head's keys or values."""
        if self.across:
            return (self.first_slot + key) * (self.size >> self.shift)
        place = self.lists + 4 * (self.first_slot + k.minimum(key, self.stop - 1))
        return k.unsigned(load(place, INT32)) * (self.size >> self.shift)

    def _read(self, row: Value, offset: Value | int) -> Value:
        x = load(row + (offset >> self.shift), k.vector(HALF if self.shift else FLOAT, k.target().lanes))
        return x.to(FLOAT) if self.shift else x

    def _prefetch(self, row: Value) -> None:
        for offset in range(0, self.size >> self.shift, CACHE_LINE):
            k.prefetch(row + offset)

    def _score(self, first: Value, height: int, chunk: Value, count: Value) -> None:
        """The products of a few keys with each query fill the lanes of one vector. Past the last key they are -inf."""
        lanes, padded_height = k.target().lanes, 1 << (height - 1).bit_length()
        at_once = lanes // padded_height
        for key in loop(0, count, at_once):
            slots = [self._slot(chunk + key + number) for number in range(at_once)]
            sums = [Variable(k.constant(0.0)) for _ in range(lanes)]
            for slot in slots:
                self._prefetch(self.values + slot)
            for offset in loop(0, self.size, k.target().register):
                queries = [load(self.queries + first * _ROW + offset + row * _ROW) for row in range(height)]
                for number, slot in enumerate(slots):
                    x = self._read(self.keys + slot, offset)
                    for total, query in zip(sums[number::at_once], queries, strict=False):
                        total.set(k.fma(query, x, total))
            scores = sum_each(sums)
            for row in range(height):
                own = k.shuffle(scores, range(row * at_once, (row + 1) * at_once))
                store(self.weights + (first + row) * _ROW + 4 * key, own)
        for row in range(height):
            store(self.weights + (first + row) * _ROW + 4 * count, k.constant(-math.inf))

    def _add_biases(self, query: Value, chunk: Value, count: Value, kind: str) -> None:
        step, biases, scores = self.step, self.step.biases, self.weights + query * _ROW
        if kind == "own":
            rows, stride = self.task.whole(step.biases)
            biases = rows + self.token * stride
        biases += (self.task.part * step.group + query) * step.bias_stride
        for key in loop(0, count):
            behind = k.minimum(self.stop - 1 - chunk - key, step.reach)
            bias = load(biases + k.unsigned(load(step.bias_offsets + 4 * behind, INT32)), FLOAT)
            store(scores + 4 * key, load(scores + 4 * key, FLOAT) + bias * LOG2_E)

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

    def _mix(self, first: Value, height: int, chunk: Value, count: Value) -> None:
        target = k.target()
        stretch = math.gcd(
            self.size, target.registers // 2 // _TILE * target.register
        )  # of a head, that is summed at once
        offsets = range(0, stretch, target.register)
        for start in loop(0, self.size, stretch):
            mixed = [self.mixed + (first + row) * _ROW + start for row in range(height)]
            factors = [load(self._softmax_of(first + row)[2]) for row in range(height)]
            sums = [
                [Variable(load(own + at) * factor) for at in offsets]
                for own, factor in zip(mixed, factors, strict=True)
            ]
            for key in loop(0, count):
                following = self.keys + self._slot(chunk + key + _CHUNK) + (start >> self.shift)
                for offset in range(0, stretch >> self.shift, CACHE_LINE):
                    k.prefetch(following + offset)
                row_of_values = self.values + self._slot(chunk + key) + (start >> self.shift)
                values = [self._read(row_of_values, offset) for offset in offsets]
                for row, totals in enumerate(sums):
                    weight = load(self.weights + first * _ROW + 4 * key + row * _ROW, FLOAT)
                    for total, value in zip(totals, values, strict=True):
                        total.set(k.fma(weight, value, total))
            for own, totals in zip(mixed, sums, strict=True):
                for total, offset in zip(totals, offsets, strict=True):
                    store(own + offset, total)

    def _softmax_of(self, query: Value) -> list[Value]:
        """The addresses of its highest score, of each lane's sum of weights, and of the last factor."""
        return [self.softmax + (3 * query + part) * CACHE_LINE for part in range(3)]

    def _head(self, buffer: Value, query: Value) -> Value:
        (rows, stride), group = self.task.whole(buffer), self.step.group
        return rows + (self.token + query // group) * stride + (self.task.part * group + query % group) * self.size
