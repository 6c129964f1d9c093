"""Batches of tensors, with what is known of the inputs that they came from."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch

from workbench.tasks.tensors import Batch, token_mask


@dataclass
class Workload:
    batches: list[Batch]
    display_names: list[str]  # for each row, what a person would call it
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

    def reversed_batch(self, index: int) -> "Workload":
        """One batch alone, with its rows in reverse order."""
        first, batch = sum(map(rows_in, self.batches[:index])), self.batches[index]
        rows, flipped = range(first, first + rows_in(batch))[::-1], {name: x.flip(0) for name, x in batch.items()}
        return Workload([flipped], [self.display_names[row] for row in rows], "", sample=list(map(self.number, rows)))

    def fill(self, encode: Callable[[Sequence[int]], Batch], batch_size: int) -> "Workload":
        self.encode, rows = encode, range(len(self.display_names))
        self.batches = [encode(rows[start : start + batch_size]) for start in rows[::batch_size]]
        return self


def place(batch: Batch, device: torch.device, dtype: torch.dtype) -> Batch:
    return {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in batch.items()}


def copied(batch: Batch) -> Batch:
    """For a variant, so that one that writes to its inputs spoils no other's."""
    return {name: value.clone() for name, value in batch.items()}


def rows_in(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def size_of(batch: Batch) -> int:
    return sum(value.numel() for value in batch.values())


def padding_share(batches: Sequence[Batch]) -> float | None:
    masks = [mask for batch in batches if (mask := token_mask(batch)) is not None]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks) if masks else None


def sorted_by_length(batches: Sequence[Batch]) -> list[Batch] | None:
    """The same rows, batched again longest first. None where there is nothing to sort."""
    rows = []
    for batch in batches:
        mask = token_mask(batch)
        if mask is None or any(value.shape != mask.shape for value in batch.values()):
            return None
        rows += [{name: value[i][mask[i]] for name, value in batch.items()} for i in range(len(mask))]
    if len(batches) < 2 or "attention_mask" not in batches[0]:
        return None
    rows.sort(key=lambda row: -len(row["input_ids"]))
    size = rows_in(batches[0])
    return [
        {name: torch.nn.utils.rnn.pad_sequence([row[name] for row in rows[i : i + size]], True) for name in rows[0]}
        for i in range(0, len(rows), size)
    ]
