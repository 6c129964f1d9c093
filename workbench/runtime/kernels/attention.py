"""Self-attention on packed tokens. A task is one head of one segment.

Each lane holds a query. So keys and values are read where the projection left them, one broadcast at a time. The
softmax needs no sum across lanes, and only queries and results are transposed. Keys come in chunks whose scores stay in
the first-level cache, with the softmax carried from chunk to chunk.

Between layers that are in int8 or bfloat16, its two matmuls take int16, at twice the speed of float32. The task first
rounds its keys and values, with a scale for each channel, and each query and each chunk of weights gets a scale too.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ops import LEAST_SCALE, Attention, RelativeEmbeddings
from ..ops.panels import padded, round_up
from . import language as k
from .functions import LOG2_E, ROUNDER, exp2, transpose
from .language import FLOAT, INT16, INT32, Value, Variable, load, loop, store, vector
from .steps import WORD, Arena, Step, Task, read

WIDEST_HEAD = 256
HEAD_STEP = 16  # values; a head is padded with zeros to a multiple
_CHUNK = 128  # keys
_MOST_QUERIES = 512  # in a segment, so that a long row has a task for more threads than it has heads
# The largest levels in int16. The sum of a chunk's weights times its values then fits in int32.
_LEVELS, _WEIGHT_LEVELS = 2047, 8191
_TILE_BYTES = 2**17  # of a thread's own space, before the rounded keys and values
_MARGIN = 32  # copies of each end of a table by distance, so that any vector of distances is one load
_RELATIVE_KEYS = 4  # at once; with more, their addresses would not fit in registers


class _Fields(NamedTuple):
    qkv: Any  # buffers
    target: Any
    size: Any  # of a head
    heads: Any
    key_heads: Any
    scale: Any  # an address
    window: Any
    biases: Any  # a row for each head, by the query's column minus the key's
    reach: Any
    embeddings: Any  # for each of each head's values, a row of relative keys and one of queries, ordered as the biases
    embedding_reach: Any
    embedding_stride: Any


class Segment(NamedTuple):
    """Queries in neighbouring columns, and the keys of their whole row."""

    first: Any
    stop: Any
    first_key: Any
    key_stop: Any


def attention(arena: Arena, buffers: tuple[int, int], spec: Attention, may_round: bool = False) -> Step:
    """A row of the first buffer has the padded heads of the query, then those of the key, then those of the value."""
    factor, size = LOG2_E * spec.score_scale, 4 * round_up(spec.head_width, HEAD_STEP)
    scale, biases, relative = arena.keep(np.array([factor], np.float32)), (0, 0), (0, 0, 0)
    if spec.bias is not None:
        table = np.pad(spec.bias[:, ::-1] * np.float32(LOG2_E), [(0, 0), (_MARGIN, _MARGIN)], "edge")
        biases = arena.keep(table), table.shape[1] // 2
    if spec.relative:
        table = _relative_table(spec.relative, factor)
        relative = arena.keep(table), len(spec.relative.buckets) // 2 + _MARGIN, table[0, 0].nbytes
    fields = _Fields(*buffers, size, spec.heads, spec.key_heads, scale, spec.window or 0, *biases, *relative)
    rounds = may_round and not (spec.causal or spec.relative)  # the scales would let later tokens change earlier ones
    choices = "int16" if rounds else "fp32", spec.causal, spec.window is not None, spec.bias is not None
    sizes: Any = {"parts": spec.heads, "mixes_tokens": True, "token_scratch": size * rounds}
    return Step("attention", _attention, fields, (*choices, spec.relative is not None), **sizes)


def _relative_table(relative: RelativeEmbeddings, factor: float) -> np.ndarray:
    """(heads, padded head, row). The kernel's own queries are scaled already, so only these take the factor."""
    buckets = np.pad(relative.buckets[::-1], _MARGIN, "edge")
    rows = np.concatenate([relative.keys[:, buckets], np.float32(factor) * relative.queries[:, buckets]], axis=1)
    lines = -(-rows.shape[1] // 16) | 1  # an odd number spreads the rows over the cache's sets
    return padded(rows.swapaxes(1, 2), HEAD_STEP, 16 * lines)


def segments(lengths: Sequence[int], columns: np.ndarray | None) -> np.ndarray:
    """One for each row, or with `columns`, for each stretch between a row's holes. A long row has several."""
    found, start = [], 0
    if columns is not None and np.count_nonzero(np.diff(columns) > 1) == 0:
        columns = None
    for length in lengths:
        stop = start + length
        holes = [] if columns is None else (start + 1 + np.flatnonzero(np.diff(columns[start:stop]) > 1)).tolist()
        cuts = sorted({*holes, *range(start + _MOST_QUERIES, stop, _MOST_QUERIES)}) if length > _MOST_QUERIES else holes
        found += [(*ends, start, stop) for ends in zip([start, *cuts], [*cuts, stop], strict=True)]
        start = stop
    return np.array(found, np.int64)


class _Keys(NamedTuple):
    """Where a task's matmuls read the keys and the values. Both addresses are those that token 0 would have."""

    keys: Value
    values: Value
    stride: Value  # from a token to the next. In int16, the values of two tokens are interleaved.
    scales: Value | None = None  # in int16: a row for the keys' channels, and one for the values'


def _attention(fields: Value, own: Value, precision: str, *masks: bool) -> None:
    step, task, lanes = read(_Fields, fields), read(Task, own), k.target().lanes
    segment = read(Segment, task.segments + task.block * (WORD * len(Segment._fields)))
    qkv, stride = task.rows(step.qkv)
    keys = qkv + (step.heads + task.part * step.key_heads // step.heads) * step.size
    given = _Keys(keys, keys + step.key_heads * step.size, stride)
    if precision == "int16":
        seen = _seen(step, segment, segment.first, segment.stop, *masks[:2])
        given = _rounded(given, *seen, step.size, task.scratch + _TILE_BYTES)
    for first in loop(segment.first, segment.stop, 2 * lanes):
        count = k.minimum(segment.stop - first, 2 * lanes)
        for vectors, fits in ((1, count <= lanes), (2, count > lanes)):
            with k.when(fits):
                _Tile(step, task, given, first, count, vectors, precision, *masks).attend(segment)


def _seen(
    step: _Fields, segment: Segment, first: Value, stop: Value, causal: bool, windowed: bool
) -> tuple[Value, Value]:
    """The start and the stop of the keys that some queries see. It starts an even number of keys into the row."""
    start, key_stop = segment.first_key, stop if causal else segment.key_stop
    if not windowed:
        return start, key_stop
    # Holes only put keys further away.
    return start + (k.maximum(first - step.window - start, 0) & -2), k.minimum(key_stop, stop + step.window)


def _rounded(given: _Keys, start: Value, stop: Value, size: Value, scales: Value) -> _Keys:
    """These tokens' keys and values in int16. They are written after their scales, in the thread's own space."""
    stride, keys = size >> 1, scales + 2 * size
    values = keys + (stop - start) * stride
    for column in loop(0, size, k.target().register):
        peaks, sources = [Variable(k.constant(LEAST_SCALE)) for _ in range(2)], given[:2]
        for token in loop(start, stop):
            for peak, source in zip(peaks, sources, strict=True):
                peak.set(_larger(peak, load(source + token * given.stride + column)))
        for number, peak in enumerate(peaks):
            store(scales + number * size + column, peak * (1 / _LEVELS))
        key_factor, value_factor = (_LEVELS / peak for peak in peaks)
        for token in loop(start, stop, 2):
            pair = token, k.minimum(token + 1, stop - 1)  # after an odd number, the last comes again with no weight
            for each in pair:
                levels = _levels(load(given.keys + each * given.stride + column), key_factor)
                store(keys + (each - start) * stride + (column >> 1), levels.to(INT16))
            both = (load(given.values + each * given.stride + column) for each in pair)
            store(values + (token - start) * stride + column, _paired(*both, factor=value_factor))
    return _Keys(keys - start * stride, values - start * stride, stride, scales)


def _larger(peak: Value, x: Value) -> Value:
    """The larger of the peak and the size of `x`. They are compared as integers, among which a NaN is the largest."""
    return k.maximum(peak.view(vector(INT32)), abs(x).view(vector(INT32))).view(vector())


def _levels(x: Value, factor: Value | float) -> Value:
    """The rounded product is in the low 16 bits of each lane."""
    return k.fma(x, factor, ROUNDER).view(vector(INT32))


def _paired(*both: Value, factor: Value | float) -> Value:
    """The levels of two vectors, side by side in each lane."""
    low, high = (_levels(x, factor) for x in both)
    return (low & 0xFFFF) | (high << 16)


def _entry(behind: Value, reach: Value, count: int) -> Value:
    """The offset, in a table by distance with its margins, of `count` entries from that for `behind` on."""
    reach = reach.to(INT32)
    index = k.minimum(k.maximum(behind + reach, 0), 2 * reach - count)
    return 4 * k.unsigned(index)


class _Tile:
    """Up to two vectors of queries. Its arrays have a row of those for each key, or for each of a head's values."""

    def __init__(
        self,
        step: _Fields,
        task: Task,
        given: _Keys,
        first: Value,
        count: Value,
        vectors: int,
        precision: str,
        causal: bool,
        windowed: bool,
        biased: bool,
        relative: bool,
    ) -> None:
        self.step, self.task, self.given, self.first, self.count = step, task, given, first, count
        self.causal, self.windowed, self.biased, self.relative = causal, windowed, biased, relative
        self.precision, self.rounds, self.width = precision, precision == "int16", vectors * k.target().register
        self.height = k.target().registers // 4  # of a matmul's sums, which take half of the registers
        self.offsets = range(0, self.width, k.target().register)
        self.queries, self.mixed, self.scores = (task.scratch + part * WIDEST_HEAD * self.width for part in range(3))

    def attend(self, segment: Segment) -> None:
        start, stop = _seen(self.step, segment, self.first, self.first + self.count, self.causal, self.windowed)
        self._load_queries()
        self._prefetch()
        scales = self._round_queries() if self.rounds else None
        peaks, totals = ([Variable(k.constant(first)) for _ in self.offsets] for first in (-1e30, 0.0))
        for chunk in loop(start, stop, _CHUNK):
            count = k.minimum(stop - chunk, _CHUNK)
            if self.relative:
                self._score_relative(chunk, count)
            else:
                self._score(chunk, count, scales)
            self._mix(chunk, count, self._softmax(chunk, count, peaks, totals))
        self._store([(1 / _WEIGHT_LEVELS if self.rounds else 1.0) / total for total in totals])

    def _load_queries(self) -> None:
        lanes, (qkv, stride) = k.target().lanes, self.task.rows(self.step.qkv)
        for offset, column, place in self._squares():
            corner = qkv + (self.first + (offset >> 2)) * stride + self.task.part * self.step.size + column
            scale = load(self.step.scale, FLOAT)
            scale = scale if self.given.scales is None else scale * load(self.given.scales + column)
            for index, row in enumerate(transpose([load(corner + stride * row) * scale for row in range(lanes)])):
                store(self.queries + place + index * self.width, row)
                store(self.mixed + place + index * self.width, k.constant(0.0))

    def _prefetch(self) -> None:
        """The next tile's queries, and the lines that this one will write. Short rows would wait for them."""
        for buffer, ahead in ((self.step.qkv, self.count), (self.step.target, 0)):
            rows, stride = self.task.rows(buffer)
            for token in loop(self.first + ahead, self.first + ahead + self.count):
                for column in loop(0, self.step.size, k.CACHE_LINE):
                    k.prefetch(rows + token * stride + self.task.part * self.step.size + column)

    def _round_queries(self) -> list[Value]:
        """In place, to as many levels as keep a score within int32. Gives their scales."""
        depth, peaks = self.step.size >> 2, [Variable(k.constant(LEAST_SCALE)) for _ in self.offsets]
        for index in loop(0, depth):
            for peak, offset in zip(peaks, self.offsets, strict=True):
                peak.set(_larger(peak, load(self.queries + index * self.width + offset)))
        levels = k.minimum(2.0**31 / (_LEVELS + 1) / depth.to(FLOAT), 32767.0)
        factors = [levels / peak for peak in peaks]
        for index in loop(0, depth >> 1):
            for factor, offset in zip(factors, self.offsets, strict=True):
                both = (load(self.queries + (2 * index + row) * self.width + offset) for row in range(2))
                store(self.queries + index * self.width + offset, _paired(*both, factor=factor))
        return [peak / levels for peak in peaks]

    def _score(self, chunk: Value, count: Value, scales: list[Value] | None) -> None:
        depth = self.step.size >> (3 if self.rounds else 2)  # in words
        for key in loop(0, count, self.height):
            rows = [self.given.keys + (chunk + key + row) * self.given.stride for row in range(self.height)]
            for row, vector_number, total in self._matmul(rows, 4, self.queries, depth):
                place = self.scores + (key + row) * self.width + self.offsets[vector_number]
                store(place, total * scales[vector_number] if scales else total)

    def _score_relative(self, chunk: Value, count: Value) -> None:
        """Neighbouring queries are at neighbouring distances from a key, so each of their embeddings is one load."""
        step, depth = self.step, self.step.size >> 2
        table, to_queries = (
            step.embeddings + self.task.part * depth * step.embedding_stride,
            8 * step.embedding_reach + 4,
        )
        for key in loop(0, count, _RELATIVE_KEYS):
            keys = [chunk + k.minimum(key + row, count - 1) for row in range(_RELATIVE_KEYS)]
            rows = [self.given.keys + each * self.given.stride for each in keys]
            starts = [table + _entry(self._behind(each), step.embedding_reach, self.width // 4) for each in keys]
            sums = [[Variable(k.constant(0.0)) for _ in self.offsets] for _ in keys]
            for index in loop(0, depth):
                queries = [load(self.queries + index * self.width + offset) for offset in self.offsets]
                for totals, row, start in zip(sums, rows, starts, strict=True):
                    value, place = k.broadcast(load(row + 4 * index, FLOAT)), start + index * step.embedding_stride
                    for total, query, offset in zip(totals, queries, self.offsets, strict=True):
                        total.set(k.fma(query, value + load(place + offset), total))
                        total.set(k.fma(value, load(place + to_queries + offset), total))
            for number, totals in enumerate(sums):
                for total, offset in zip(totals, self.offsets, strict=True):
                    store(self.scores + (key + number) * self.width + offset, total)

    def _behind(self, key: Value) -> Value:
        """The first query's column minus a key's."""
        return load(self.task.columns + 4 * self.first, INT32) - load(self.task.columns + 4 * key, INT32)

    def _softmax(
        self, chunk: Value, count: Value, peaks: list[Variable], totals: list[Variable]
    ) -> list[tuple[Value, Value]]:
        """Turn scores into weights, of which the largest is 1. Gives the factors of earlier chunks and of this one."""
        own_peaks, sums = ([Variable(k.constant(first)) for _ in self.offsets] for first in (-1e30, 0.0))
        for key in loop(0, count):
            for peak, offset in zip(own_peaks, self.offsets, strict=True):
                place = self.scores + key * self.width + offset
                score = load(place)
                if self.causal or self.windowed or self.biased:
                    store(place, score := self._by_distance(score, chunk + key, offset // 4))
                peak.set(k.maximum(peak, score))
        for offset in self.offsets:  # keys are taken in pairs
            store(self.scores + count * self.width + offset, k.constant(-math.inf))
        for key in loop(0, count, 2):
            for peak, total, offset in zip(own_peaks, sums, self.offsets, strict=True):
                places = [self.scores + (key + row) * self.width + offset for row in range(2)]
                weights = [exp2(load(place) - peak, 3 if self.rounds else 5) for place in places]
                total.set(total + (weights[0] + weights[1]))
                if self.rounds:
                    store(self.scores + (key >> 1) * self.width + offset, _paired(*weights, factor=_WEIGHT_LEVELS))
                else:
                    for place, weight in zip(places, weights, strict=True):
                        store(place, weight)
        factors = []
        for peak, own_peak, total, own_total in zip(peaks, own_peaks, totals, sums, strict=True):
            highest = k.maximum(peak, own_peak)
            factors.append((exp2(peak - highest), exp2(own_peak - highest)))
            total.set(k.fma(total, factors[-1][0], own_total * factors[-1][1]))
            peak.set(highest)
        return factors

    def _by_distance(self, score: Value, key: Value, query: int) -> Value:
        step, behind = self.step, self._behind(key) + query  # for the first lane
        if self.biased:
            row = step.biases + self.task.part * (8 * step.reach + 4)
            score += load(row + _entry(behind, step.reach, k.target().lanes))
        if self.windowed:
            score = k.where(abs(k.lane_numbers() + behind) > step.window.to(INT32), -math.inf, score)
        return k.where(k.lane_numbers() + behind < 0, -math.inf, score) if self.causal else score

    def _mix(self, chunk: Value, count: Value, factors: list[tuple[Value, Value]]) -> None:
        values, stride = self.given.values + chunk * self.given.stride, self.given.stride
        step, depth = (2 * stride, (count + 1) >> 1) if self.rounds else (stride, count)
        for value in loop(0, self.step.size >> 2, self.height):
            rows = [values + 4 * value + 4 * row for row in range(self.height)]
            for row, vector_number, total in self._matmul(rows, step, self.scores, depth):
                place = self.mixed + (value + row) * self.width + self.offsets[vector_number]
                earlier, own = factors[vector_number]
                store(place, k.fma(total, own, load(place) * earlier))

    def _matmul(
        self, rows: list[Value], step: Value | int, array: Value, depth: Value
    ) -> Iterator[tuple[int, int, Value]]:
        """For each address in `rows`, the sum of the array's rows, weighted by the words that start there.

        Each vector of a sum comes after the number of its address and its own.
        """
        zero = k.constant(0, vector(INT32)) if self.rounds else k.constant(0.0)
        sums = [[Variable(zero) for _ in self.offsets] for _ in rows]
        for index in loop(0, depth):
            vectors = [load(array + index * self.width + offset, vector(INT32)) for offset in self.offsets]
            for totals, address in zip(sums, rows, strict=True):
                word = k.broadcast(load(address + index * step, INT32))
                for total, values in zip(totals, vectors, strict=True):
                    total.set(k.target().dot(self.precision, total, word, values))
        for row, totals in enumerate(sums):
            for number, total in enumerate(totals):
                yield row, number, total.to(FLOAT) if self.rounds else total

    def _store(self, factors: list[Value]) -> None:
        (target, stride), lanes = self.task.rows(self.step.target), k.target().lanes
        for offset, column, place in self._squares():
            factor, query = k.where(offset > 0, factors[-1], factors[0]), offset >> 2
            rows = transpose([load(self.mixed + place + row * self.width) * factor for row in range(lanes)])
            for index, row in enumerate(rows):  # a row past the last query goes where it does no harm
                address = target + (self.first + query + index) * stride + self.task.part * self.step.size + column
                row = row if self.given.scales is None else row * load(self.given.scales + self.step.size + column)
                store(k.where(query + index < self.count, address, self.scores), row)

    def _squares(self) -> Iterator[tuple[Value, Value, Value]]:
        """The squares that are transposed: each one's offset among the queries, in the head, and in an array."""
        for offset in loop(0, self.width, k.target().register):
            for column in loop(0, self.step.size, k.target().register):
                yield offset, column, (column >> 2) * self.width + offset
