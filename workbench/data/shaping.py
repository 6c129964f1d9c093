"""Batches of any size, length and padding, cut from real inputs."""

import itertools

import numpy as np
import torch

from workbench.data.batches import Workload, place
from workbench.models.loading import Subject
from workbench.tasks.tensors import Batch, real_ids


class Shaper:
    def __init__(self, subject: Subject, workload: Workload) -> None:
        self._subject, self._workload = subject, workload
        self.has_tokens = subject.task.takes_text and "input_ids" in workload.batches[0]
        if not self.has_tokens:
            return
        rows = [row for batch in workload.batches for row in real_ids(batch) if row]
        special = set(getattr(subject.tokenizer, "all_special_ids", ()))
        self._opening = list(itertools.takewhile(special.__contains__, rows[0]))[:1]
        self._closing = list(itertools.takewhile(special.__contains__, rows[0][::-1]))[:1]
        self._tokens = [token for row in rows for token in row if token not in special] or rows[0]

    def batch(self, size: int, length: int | None, padding: float | None) -> Batch:
        subject = self._subject
        if length is None or padding is None:
            rows = list(itertools.islice(itertools.cycle(range(len(self._workload.display_names))), size))
            return place(self._workload.encode(rows), subject.device, subject.dtype)
        lengths, tokens = row_lengths(size, length, padding), itertools.cycle(self._tokens)
        mask = torch.arange(length) < torch.tensor(lengths)[:, None]
        mask = mask.flip(1) if subject.task.continues_prompt else mask
        ids = torch.full(mask.shape, getattr(subject.model.config, "pad_token_id", None) or 0)
        for row, count in enumerate(lengths):
            middle = itertools.islice(tokens, max(0, count - len(self._opening) - len(self._closing)))
            ids[row, mask[row]] = torch.tensor([*self._opening, *middle, *self._closing][-count:])
        return place({"input_ids": ids, "attention_mask": mask.long()}, subject.device, subject.dtype)


def row_lengths(size: int, length: int, padding: float) -> list[int]:
    """Lengths that leave this share of padding. As in real batches, they are spread out and one fills the width."""
    tokens = max(size, round(size * length * (1 - padding)))
    full = [length] if tokens - length >= 2 * (size - 1) else []
    count, tokens = size - len(full), tokens - sum(full)
    if not count:
        return full
    mean = tokens / count
    reach = min(mean - 1, length - mean, mean / 2) if count > 1 else 0
    ends = np.rint(np.linspace(mean + reach, mean - reach, count).cumsum())  # rounding the sums keeps the total
    return [*full, *np.diff(ends, prepend=0).clip(1, length).astype(int).tolist()]
