"""What the kernels are called with: a step, which has a layer's weights, and a task, which is one thread's part."""

import mmap
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.kernels.encoder.x86.language import CACHE_LINE, INT, Value, load, where

WORD = 8  # bytes in each field of a record
COLUMN_STEP = 64  # values; every buffer and weight is padded with zeros to a multiple, so that no loop has a remainder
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
    columns: Any  # int32: each token's column in its padded row

    def rows(self, buffer: Value) -> tuple[Value, Value]:
        """The address of the first token's row, and the stride."""
        found = read(Buffer, self.buffers + buffer * (WORD * len(Buffer._fields)))
        return found.address + where(found.is_scratch > 0, self.scratch_row, self.first) * found.stride, found.stride

    def share(self, count: Value) -> tuple[Value, Value]:
        """This part's start and stop among `count` things."""
        return count * self.part // self.parts, count * (self.part + 1) // self.parts


@dataclass(frozen=True)
class Step:
    """It runs as `kernel(address of fields, address of a Task, *choices)`, compiled once for each set of choices."""

    name: str  # in profiles
    kernel: Callable[..., None]
    fields: tuple[int, ...]
    choices: tuple[Hashable, ...]
    parts: int = 0  # the most that its work on a token divides into; with 0 it divides by tokens
    mixes_tokens: bool = False


class Arena:
    """Holds what steps point to, end to end on huge pages, so that reading it is one stream to the prefetcher."""

    CHUNK = 2**26  # pages that are never written cost nothing

    def __init__(self) -> None:
        self._chunks: list[Tensor] = []
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.size = 0

    def keep(self, tensor: Tensor) -> int:
        """The address of a contiguous copy."""
        size = round_up(tensor.nbytes, CACHE_LINE)
        if size > len(self._free):
            self._free = zeros(max(size, min(self.CHUNK, 2 * self.size + 2**20)))
            self._chunks.append(self._free)
        place, self._free, self.size = self._free[: tensor.nbytes], self._free[size:], self.size + size
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor).data_ptr()

    def keep_row(self, *rows: Tensor) -> int:
        """Of float32 rows one after another, each padded."""
        return self.keep(padded(torch.stack(rows).float(), COLUMN_STEP))


def zeros(size: int) -> Tensor:
    """Bytes straight from the system, which gets them back as soon as they are freed."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):  # a system without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8)


def round_up(size: int, step: int = COLUMN_STEP) -> int:
    return -(-size // step) * step


def padded(tensor: Tensor, *steps: int) -> Tensor:
    """With zeros, so that the last axes are multiples of `steps`."""
    ends = [-size % step for size, step in zip(tensor.shape[::-1], steps[::-1], strict=False)]
    return F.pad(tensor, [side for end in ends for side in (0, end)]) if any(ends) else tensor
