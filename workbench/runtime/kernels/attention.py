"""Self-attention on packed tokens, in float32. A task is one head of one segment.

Each lane holds a query. So keys and values are read where the projection left them, one broadcast at a time. The
softmax needs no sum across lanes, and only queries and results are transposed. Keys come in chunks whose scores stay in
the first-level cache, with the softmax carried from chunk to chunk.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ops import Attention, RelativeEmbeddings
from ..ops.panels import padded, round_up
from . import language as k
from .functions import LOG2_E, exp2, transpose
from .language import FLOAT, INT32, Value, Variable, load, loop, store
from .steps import WORD, Arena, Step, Task, read

WIDEST_HEAD = 256
HEAD_STEP = 16  # values; a head is padded with zeros to a multiple
_CHUNK = 96  # keys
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


def attention(arena: Arena, buffers: tuple[int, int], spec: Attention) -> Step:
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
    choices = spec.causal, spec.window is not None, spec.bias is not None, spec.relative is not None
    return Step("attention", _attention, fields, choices, parts=spec.heads, mixes_tokens=True)


def _relative_table(relative: RelativeEmbeddings, factor: float) -> np.ndarray:
    """(heads, padded head, row). The kernel's own queries are scaled already, so only these take the factor."""
    buckets = np.pad(relative.buckets[::-1], _MARGIN, "edge")
    rows = np.concatenate([relative.keys[:, buckets], np.float32(factor) * relative.queries[:, buckets]], axis=1)
    lines = -(-rows.shape[1] // 16) | 1  # an odd number spreads the rows over the cache's sets
    return padded(rows.swapaxes(1, 2), HEAD_STEP, 16 * lines)


def segments(lengths: Sequence[int], columns: np.ndarray | None) -> np.ndarray:
    """One for each row, or with `columns`, for each stretch between a row's holes."""
    found, start = [], 0
    if columns is not None and np.count_nonzero(np.diff(columns) > 1) == 0:
        columns = None
    for length in lengths:
        stop = start + length
        holes = [] if columns is None else (start + 1 + np.flatnonzero(np.diff(columns[start:stop]) > 1)).tolist()
        found += [(*ends, start, stop) for ends in zip([start, *holes], [*holes, stop], strict=True)]
        start = stop
    return np.array(found, np.int64)


def _attention(fields: Value, own: Value, *masks: bool) -> None:
    step, task, lanes = read(_Fields, fields), read(Task, own), k.target().lanes
    segment = read(Segment, task.segments + task.block * (WORD * len(Segment._fields)))
    for first in loop(segment.first, segment.stop, 2 * lanes):
        count = k.minimum(segment.stop - first, 2 * lanes)
        for vectors, fits in ((1, count <= lanes), (2, count > lanes)):
            with k.when(fits):
                _Tile(step, task, first, count, vectors, *masks).attend(segment)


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
        first: Value,
        count: Value,
        vectors: int,
        causal: bool,
        windowed: bool,
        biased: bool,
        relative: bool,
    ) -> None:
        self.step, self.task, self.first, self.count = step, task, first, count
        self.causal, self.windowed, self.biased, self.relative = causal, windowed, biased, relative
        self.width = vectors * k.target().register
        self.height = k.target().registers // 4  # of a matmul's sums, which take half of the registers
        self.offsets = range(0, self.width, k.target().register)
        self.queries, self.mixed, self.scores = (task.scratch + part * WIDEST_HEAD * self.width for part in range(3))
        self.qkv, self.stride = task.rows(step.qkv)
        self.keys = self.qkv + (step.heads + task.part * step.key_heads // step.heads) * step.size
        self.values = self.keys + step.key_heads * step.size

    def attend(self, segment: Segment) -> None:
        start, stop = segment.first_key, self.first + self.count if self.causal else segment.key_stop
        if self.windowed:  # holes only put keys further away
            start = k.maximum(start, self.first - self.step.window)
            stop = k.minimum(stop, self.first + self.count + self.step.window)
        self._load_queries()
        peaks, totals = ([Variable(k.constant(first)) for _ in self.offsets] for first in (-1e30, 0.0))
        for chunk in loop(start, stop, _CHUNK):
            count = k.minimum(stop - chunk, _CHUNK)
            (self._score_relative if self.relative else self._score)(chunk, count)
            self._mix(chunk, count, self._softmax(chunk, count, peaks, totals))
        self._store([1.0 / total for total in totals])

    def _load_queries(self) -> None:
        lanes, scale = k.target().lanes, load(self.step.scale, FLOAT)
        for offset, column, place in self._squares():
            corner = self.qkv + (self.first + (offset >> 2)) * self.stride + self.task.part * self.step.size + column
            for index, row in enumerate(transpose([load(corner + self.stride * row) for row in range(lanes)])):
                store(self.queries + place + index * self.width, row * scale)
                store(self.mixed + place + index * self.width, k.constant(0.0))

    def _score(self, chunk: Value, count: Value) -> None:
        for key in loop(0, count, self.height):
            sums = [[Variable(k.constant(0.0)) for _ in self.offsets] for _ in range(self.height)]
            rows = [self.keys + (chunk + key + row) * self.stride for row in range(self.height)]
            self._matmul(sums, rows, 4, self.queries, self.step.size >> 2, self.scores + key * self.width)

    def _score_relative(self, chunk: Value, count: Value) -> None:
        """Neighbouring queries are at neighbouring distances from a key, so each of their embeddings is one load."""
        step, depth = self.step, self.step.size >> 2
        table, to_queries = (
            step.embeddings + self.task.part * depth * step.embedding_stride,
            8 * step.embedding_reach + 4,
        )
        for key in loop(0, count, _RELATIVE_KEYS):
            keys = [chunk + k.minimum(key + row, count - 1) for row in range(_RELATIVE_KEYS)]
            rows = [self.keys + each * self.stride for each in keys]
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

    def _softmax(self, chunk: Value, count: Value, peaks: list[Variable], totals: list[Variable]) -> list[Value]:
        """Turn scores into weights. Gives the factors by which the weights of earlier chunks shrink."""
        before = [Value(peak.ir) for peak in peaks]
        for key in loop(0, count):
            for peak, offset in zip(peaks, self.offsets, strict=True):
                place = self.scores + key * self.width + offset
                score = load(place)
                if self.causal or self.windowed or self.biased:
                    store(place, score := self._by_distance(score, chunk + key, offset // 4))
                peak.set(k.maximum(peak, score))
        factors = [exp2(old - peak) for old, peak in zip(before, peaks, strict=True)]
        for total, factor in zip(totals, factors, strict=True):
            total.set(total * factor)
        for row in loop(self.scores, self.scores + count * self.width, self.width):
            for peak, total, offset in zip(peaks, totals, self.offsets, strict=True):
                store(row + offset, weight := exp2(load(row + offset) - peak))
                total.set(total + weight)
        return factors

    def _by_distance(self, score: Value, key: Value, query: int) -> Value:
        step, behind = self.step, self._behind(key) + query  # for the first lane
        if self.biased:
            row = step.biases + self.task.part * (8 * step.reach + 4)
            score += load(row + _entry(behind, step.reach, k.target().lanes))
        if self.windowed:
            score = k.where(abs(k.lane_numbers() + behind) > step.window.to(INT32), -math.inf, score)
        return k.where(k.lane_numbers() + behind < 0, -math.inf, score) if self.causal else score

    def _mix(self, chunk: Value, count: Value, factors: list[Value]) -> None:
        for value in loop(0, self.step.size >> 2, self.height):
            mixed = self.mixed + value * self.width
            sums = [
                [Variable(load(mixed + row * self.width + at) * f) for at, f in zip(self.offsets, factors, strict=True)]
                for row in range(self.height)
            ]
            rows = [self.values + chunk * self.stride + 4 * value + 4 * row for row in range(self.height)]
            self._matmul(sums, rows, self.stride, self.scores, count, mixed)

    def _matmul(
        self,
        sums: list[list[Variable]],
        rows: list[Value],
        step: Value | int,
        array: Value,
        depth: Value,
        target: Value,
    ) -> None:
        """To each row of sums, add the array's rows, weighted by the scalars that start at its address in `rows`."""
        for index in loop(0, depth):
            vectors = [load(array + index * self.width + offset) for offset in self.offsets]
            for row, address in zip(sums, rows, strict=True):
                scalar = k.broadcast(load(address + index * step, FLOAT))
                for total, values in zip(row, vectors, strict=True):
                    total.set(k.fma(scalar, values, total))
        for number, row in enumerate(sums):
            for total, offset in zip(row, self.offsets, strict=True):
                store(target + number * self.width + offset, total)

    def _store(self, factors: list[Value]) -> None:
        (target, stride), lanes = self.task.rows(self.step.target), k.target().lanes
        for offset, column, place in self._squares():
            factor, query = k.where(offset > 0, factors[-1], factors[0]), offset >> 2
            rows = transpose([load(self.mixed + place + row * self.width) * factor for row in range(lanes)])
            for index, row in enumerate(rows):  # a row past the last query goes where it does no harm
                address = target + (self.first + query + index) * stride + self.task.part * self.step.size + column
                store(k.where(query + index < self.count, address, self.scores), row)

    def _squares(self) -> Iterator[tuple[Value, Value, Value]]:
        """The squares that are transposed: each one's offset among the queries, in the head, and in an array."""
        for offset in loop(0, self.width, k.target().register):
            for column in loop(0, self.step.size, k.target().register):
                yield offset, column, (column >> 2) * self.width + offset
