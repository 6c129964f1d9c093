"""Moving, copying, sizing and sorting batches of tensors."""

from collections.abc import Sequence

import torch

from workbench.models.positions import token_mask
from workbench.models.workload import Batch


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
