"""Looking up each token's row of a table: of words, of token types or of positions."""

from typing import Any, NamedTuple

import numpy as np

from . import language as k
from .language import FLOAT, INT8, Value, load, loop, store
from .steps import Arena, Step, Task, read


class _Fields(NamedTuple):
    target: Any  # a buffer
    field: Any  # of the tokens' table, which has their ids
    table: Any
    values: Any  # in a row, with its padding
    first: Any  # the row of id 0
    last: Any  # ids past it take that row
    scales: Any  # an address: of one for each row in int8, and else of one for all


def look_up(
    arena: Arena, buffer: int, field: int, table: np.ndarray, scales: Any = 1.0, first: int = 0, adds: bool = True
) -> Step:
    """The table has padded rows of float32 or int8, and is read where it lies."""
    kept = arena.keep(np.array(scales, np.float32, ndmin=1))
    fields = _Fields(buffer, field, table.ctypes.data, table.shape[1], first, len(table) - 1, kept)
    return Step("embedding", _look_up, fields, (table.dtype == np.int8, adds))


def _look_up(fields: Value, own: Value, is_int8: bool, adds: bool) -> None:
    step, task, lanes = read(_Fields, fields), read(Task, own), k.target().lanes
    target, stride = task.rows(step.target)
    for token in loop(*task.share(task.count)):
        row = k.minimum(task.field(step.field, task.first + token) + step.first, step.last)
        scale = load(step.scales + 4 * row if is_int8 else step.scales, FLOAT)
        for column in loop(0, step.values, lanes):
            index, place = row * step.values + column, target + token * stride + 4 * column
            x = load(step.table + index, k.vector(INT8, lanes)).to(FLOAT) if is_int8 else load(step.table + 4 * index)
            store(place, x * scale + load(place) if adds else x * scale)
