"""Batches of tensors, with what is known of the inputs that they came from."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, singledispatch
from typing import Any

import torch

from workbench.tasks.tensors import Batch, token_mask


@dataclass
class Workload:
    batches: list[Any] = field(default_factory=list)  # each a `Batch`, or a `Clip`, which the functions below take too
    display_names: list[str] = field(default_factory=list)  # for each row, what a person would call it
    source: str = ""
    notes: list[str] = field(default_factory=list)
    truncated: int = 0
    texts: list[Any] = field(default_factory=list)  # each row's text or pair, where those were given
    items: list[Any] = field(default_factory=list)  # each row's raw input, as a saved folder would take it
    lengths: list[int] = field(default_factory=list)  # of each row, in tokens or samples, where they differ
    owners: list[int] | None = None  # for each row, the input that it is from, where inputs were split or sorted
    keys: list[Hashable] = field(default_factory=list)  # equal for rows that are the same, in any process
    is_raw: bool = True  # whether `encode` starts from texts, samples or pictures
    encode: Callable[[Sequence[int]], Batch] = field(init=False)  # any rows as one batch, on the host

    given: int = 0  # how many inputs there were
    sample: Sequence[int] = ()  # which of them are here
    labels: Sequence[Any] | None = None  # for each input that was given

    def number(self, row: int) -> int:
        """A row's place among the inputs that were given."""
        return self.sample[self.owners[row] if self.owners else row] if self.sample else row

    @cached_property
    def distinct_rows(self) -> list[int]:
        """The rows of each input that repeats no earlier one. Quality is measured on these alone.

        A repeat gives the model the same tensors and has the same label, so two texts that differ only in their case or
        past the length limit can be repeats too.
        """
        has_tokens = token_mask(self.batches[0]) is not None
        keys = self.keys if self.keys and self.is_raw and not has_tokens else _row_keys(self.batches)
        rows_of_input, firsts = defaultdict[int, list[int]](list), dict[Hashable, list[int]]()
        for row in range(len(keys)):
            rows_of_input[self.number(row)].append(row)
        for number, rows in rows_of_input.items():
            firsts.setdefault((*(keys[row] for row in rows), repr(self.labels and self.labels[number])), rows)
        return sorted(row for rows in firsts.values() for row in rows)

    def without_repeats(self) -> "Workload":
        """The names, texts and numbers of the distinct rows. It has no batches."""
        rows = self.distinct_rows
        names, texts = [self.display_names[row] for row in rows], self.texts and [self.texts[row] for row in rows]
        return Workload([], names, self.source, texts=texts, sample=list(map(self.number, rows)), labels=self.labels)

    def reversed_batch(self, index: int) -> "Workload":
        """One batch alone, with its rows in reverse order."""
        first, batch = sum(map(rows_in, self.batches[:index])), self.batches[index]
        rows, flipped = range(first, first + rows_in(batch))[::-1], {name: x.flip(0) for name, x in batch.items()}
        return Workload([flipped], [self.display_names[row] for row in rows], sample=list(map(self.number, rows)))

    def fill(self, encode: Callable[[Sequence[int]], Batch], batch_size: int) -> "Workload":
        self.encode, rows = encode, range(len(self.display_names))
        self.batches = [encode(rows[start : start + batch_size]) for start in rows[::batch_size]]
        return self

    def sort(self, batch_size: int) -> None:
        """Batch the rows again, longest first. The windows of a clip keep their order."""
        order, encode = sorted(range(len(self.lengths)), key=lambda row: -self.lengths[row]), self.encode
        if order:
            self.owners = self.owners or list(range(len(order)))
            for name in ("display_names", "texts", "items", "lengths", "owners", "keys"):
                values = getattr(self, name)
                setattr(self, name, values and [values[row] for row in order])
            self.fill(lambda rows: _trimmed(encode([order[row] for row in rows])), batch_size)


def key_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _row_keys(batches: Sequence[Batch]) -> list[Hashable]:
    """A digest of each row's tensors, without their padding."""
    keys: list[Hashable] = []
    for batch in batches:
        on_host = {name: value.detach().cpu() for name, value in batch.items()}
        mask = token_mask(on_host)
        for row in range(rows_in(batch)):
            parts = (
                value[row][mask[row]] if mask is not None and value.shape[:2] == mask.shape else value[row]
                for value in on_host.values()
            )
            keys.append(key_of(b"".join(part.flatten().view(torch.uint8).numpy().tobytes() for part in parts)))
    return keys


def _trimmed(batch: Batch) -> Batch:
    """Without the columns at either end that are padding in every row."""
    mask = token_mask(batch)
    if mask is None or not mask.any() or any(value.shape[:2] != mask.shape for value in batch.values()):
        return batch
    used = mask.any(dim=0).nonzero()[:, 0].tolist()
    return {name: value[:, used[0] : used[-1] + 1].contiguous() for name, value in batch.items()}


@singledispatch
def place(batch: Batch, device: torch.device, dtype: torch.dtype) -> Batch:
    return {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in batch.items()}


@singledispatch
def copied(batch: Batch) -> Batch:
    """For a variant, so that one that writes to its inputs spoils no other's."""
    return {name: value.clone() for name, value in batch.items()}


@singledispatch
def rows_in(batch: Batch) -> int:
    return len(next(iter(batch.values())))


@singledispatch
def size_of(batch: Batch) -> int:
    return sum(value.numel() for value in batch.values())


def padding_share(batches: Sequence[Batch]) -> float | None:
    masks = [mask for batch in batches if (mask := token_mask(batch)) is not None]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks) if masks else None


def sorted_by_length(batches: Sequence[Batch], count: int) -> list[Batch] | None:
    """The same rows in up to `count` batches, longest first. None where they are not rows of tokens."""
    rows = []
    for batch in batches:
        mask = token_mask(batch)
        if mask is None or any(value.shape != mask.shape for value in batch.values()):
            return None
        rows += [{name: value[i][mask[i]] for name, value in batch.items()} for i in range(len(mask))]
    rows = [row for row in rows if row.keys() >= {"input_ids", "attention_mask"} and len(row["input_ids"])]
    if not rows:
        return None
    rows.sort(key=lambda row: -len(row["input_ids"]))
    size = math.ceil(len(rows) / count)
    return [
        {name: torch.nn.utils.rnn.pad_sequence([row[name] for row in rows[i : i + size]], True) for name in rows[0]}
        for i in range(0, len(rows), size)
    ]
