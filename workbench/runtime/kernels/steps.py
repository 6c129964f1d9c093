"""What the kernels are called with: a step, which has a layer's weights, and a task, which is one thread's part."""

import mmap
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..ops.panels import COLUMN_STEP, padded, round_up
from .compiling import Kernel
from .language import CACHE_LINE, INT, INT32, Value, load, unsigned, where

WORD = 8  # bytes in each field of a record
SCRATCH_BYTES = 2**20  # of each thread's own space
# The rows of the table that describes a call's tokens: each one's column in its padded row, and its three ids.
COLUMN, POSITION, TOKEN, TYPE = TOKEN_FIELDS = range(4)
Record = TypeVar("Record", bound=tuple[Any, ...])


def read(kind: type[Record], address: Value) -> Record:
    """In a kernel: the named tuple of integers that lies at an address."""
    record: Any = kind
    return record(*(load(address + WORD * index, INT) for index in range(len(record._fields))))


class Buffer(NamedTuple):
    """Activations, with a row for each token."""

    address: Any
    stride: Any
    is_scratch: Any  # whether a thread may use the same rows again for its next tokens, which keeps them in its cache


class Task(NamedTuple):
    buffers: Any  # the address of the table that steps name them in, by number
    first: Any  # token
    count: Any
    scratch_row: Any  # where those tokens are in the scratch buffers
    block: Any  # the number of this block of tokens; for attention, that of a segment
    part: Any  # of the step's work on them; for attention, a head
    parts: Any
    segments: Any
    columns: Any  # the tokens' table, in int32, which starts with their columns
    tokens: Any  # in the whole call
    scratch: Any  # the address of the thread's own space, for arrays that are too large for its stack

    def rows(self, buffer: Value) -> tuple[Value, Value]:
        """The address of the first token's row, and the stride."""
        found = self._buffer(buffer)
        return found.address + where(found.is_scratch > 0, self.scratch_row, self.first) * found.stride, found.stride

    def whole(self, buffer: Value) -> tuple[Value, Value]:
        """The address of the first row of a buffer that is not scratch, and the stride."""
        return self._buffer(buffer)[:2]

    def field(self, field: Value | int, token: Value) -> Value:
        """From the tokens' table."""
        return unsigned(load(self.columns + 4 * (field * self.tokens + token), INT32))

    def _buffer(self, number: Value) -> Buffer:
        return read(Buffer, self.buffers + number * (WORD * len(Buffer._fields)))

    def share(self, count: Value) -> tuple[Value, Value]:
        """This part's start and stop among `count` things."""
        return count * self.part // self.parts, count * (self.part + 1) // self.parts


@dataclass(frozen=True)
class Step:
    """It runs as `kernel(address of fields, address of a Task, *choices)`, compiled once for each set of choices."""

    name: str  # in profiles
    kernel: Callable[..., None]
    fields: tuple[int | Kernel, ...]  # a kernel stands for its address
    choices: tuple[Hashable, ...]
    parts: int = 0  # the most that its work on a token divides into; with 0 it divides by tokens
    mixes_tokens: bool = False
    token_scratch: int = 0  # the bytes that a thread needs for each token of the call, beyond SCRATCH_BYTES


class Arena:
    """Holds what steps point to, end to end on huge pages, so that reading it is one stream to the prefetcher."""

    CHUNK = 2**26  # pages that are never written cost nothing

    def __init__(self) -> None:
        self._chunks: list[np.ndarray] = []
        self._free = np.empty(0, np.uint8)
        self.size = 0
        self.known: dict[Hashable, np.ndarray] = {}  # copies that several steps share

    def copy(self, array: np.ndarray) -> np.ndarray:
        """It is contiguous, and starts on a cache line."""
        size = round_up(array.nbytes, CACHE_LINE)
        if size > len(self._free):
            self._free = zeros(max(size, min(self.CHUNK, 2 * self.size + 2**20)))
            self._chunks.append(self._free)
        place, self._free, self.size = self._free[: array.nbytes], self._free[size:], self.size + size
        np.copyto(kept := place.view(array.dtype).reshape(array.shape), array)
        return kept

    def keep(self, array: np.ndarray) -> int:
        """The address of a copy."""
        return self.copy(array).ctypes.data

    def keep_rows(self, *rows: np.ndarray) -> int:
        """Of float32 rows one after another, each padded."""
        return self.keep(padded(np.stack(rows, dtype=np.float32), COLUMN_STEP))


def zeros(size: int) -> np.ndarray:
    """Bytes straight from the system, which gets them back as soon as they are freed."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(OSError, AttributeError):  # a system without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
