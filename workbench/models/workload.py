"""Batches of tensors, with what is known of the inputs that they came from."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import Tensor

Batch: TypeAlias = dict[str, Tensor]


@dataclass
class Workload:
    batches: list[Batch]
    labels: list[str]  # for each row, what a person would call it
    source: str
    notes: list[str] = field(default_factory=list)
    truncated: int = 0
    queries: list[str] | None = None  # of pairs, the first text of each
    owners: list[int] | None = None  # for each row, the input that it is a part of, where inputs were split
    keys: list[Hashable] = field(default_factory=list)  # equal for rows that are the same
    is_raw: bool = True  # whether `encode` starts from texts, samples or pictures
    encode: Callable[[Sequence[int]], Batch] = field(init=False)  # any rows as one batch, on the host

    given: int = 0  # how many inputs there were
    sample: Sequence[int] = ()  # which of them are here

    def number(self, row: int) -> int:
        """A row's place among the inputs that were given."""
        return self.sample[self.owners[row] if self.owners else row] if self.sample else row

    def fill(self, encode: Callable[[Sequence[int]], Batch], batch_size: int) -> "Workload":
        self.encode, rows = encode, range(len(self.labels))
        self.batches = [encode(rows[start : start + batch_size]) for start in rows[::batch_size]]
        return self
