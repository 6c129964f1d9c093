"""Dropping the padding. The bookkeeping is done on the host, where it costs one copy and no kernel launches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The rows of a packing's table: each token's flat place in the batch, its column, and its three ids.
PLACE, COLUMN, POSITION, TOKEN, TYPE = FIELDS = range(5)


@dataclass(frozen=True)
class Packing:
    """The real tokens of a (batch, width) input, laid end to end with the longest row first."""

    real: np.ndarray  # (batch, width)
    lengths: np.ndarray  # (rows that have tokens,)
    table: np.ndarray  # (fields, tokens)

    @property
    def shape(self) -> tuple[int, int]:
        return self.real.shape[0], self.real.shape[1]

    @property
    def count(self) -> int:
        return self.table.shape[1]

    @property
    def has_padding(self) -> bool:
        return self.count < self.real.size

    @property
    def has_holes(self) -> bool:
        ends, columns = self.lengths.cumsum(), self.table[COLUMN]
        return bool((columns[ends - 1] - columns[ends - self.lengths] >= self.lengths).any())

    def take(self, field: int, values: np.ndarray) -> None:
        """Fill a row of the table from (batch or 1, width) values."""
        whole = values if values.shape == self.real.shape else np.broadcast_to(values, self.real.shape)
        self.table[field] = whole.take(self.table[PLACE])

    def groups(self, most_tokens: int, least_share: float = 0.0) -> Iterator[tuple[slice, list[int]]]:
        """The tokens and the lengths of each of `runs_of`."""
        end = 0
        for lengths in runs_of(self.lengths.tolist(), most_tokens, least_share):
            yield slice(end, end := end + sum(lengths)), lengths


def runs_of(lengths: list[int], most_tokens: int, least_share: float) -> list[list[int]]:
    """Runs of whole rows, longest first. None is shorter than `least_share` of its run's first. It also scripts."""
    runs: list[list[int]] = []
    tokens = 0
    for length in lengths:
        if len(runs) == 0 or tokens + length > most_tokens or length < least_share * runs[-1][0]:
            runs.append([length])
            tokens = length
        else:
            runs[-1].append(length)
            tokens += length
    return runs


def pack(shape: tuple[int, ...], mask: Tensor | None, positions: Tensor | None = None) -> Packing:
    """Where no positions are given, a token's position is its column."""
    real = np.ones(shape, bool) if mask is None else host(mask.bool() if mask.is_floating_point() else mask) != 0
    lengths = real.sum(axis=1)
    order = np.argsort(-lengths, kind="stable")
    lengths = lengths[order]
    # The sorted mask's flat indices, moved back to the rows that they came from.
    places = np.flatnonzero(real[order]) + np.repeat((order - np.arange(shape[0])) * shape[1], lengths)
    table = np.zeros((len(FIELDS), len(places)), np.int64)
    table[PLACE] = places
    table[COLUMN] = table[POSITION] = places % shape[1]
    packing = Packing(real, lengths[lengths > 0], table)
    if positions is not None:
        packing.take(POSITION, host(positions))
    return packing


def gather(padded: Tensor, places: Tensor) -> Tensor:
    """(batch, length, ...) becomes a new (tokens, ...)."""
    return padded.flatten(0, 1).index_select(0, places)


def unpack(tokens: Tensor, places: Tensor, shape: tuple[int, int]) -> Tensor:
    """(tokens, ...) becomes a new (batch, length, ...), zero at padded positions."""
    size = shape[0] * shape[1]
    padded = (tokens.new_empty if len(tokens) == size else tokens.new_zeros)((size, *tokens.shape[1:]))
    return padded.index_copy_(0, places, tokens).unflatten(0, shape)


def host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def on_host(*tensors: Tensor | None) -> list[Any]:
    """Copies of them all, for one wait. Only CUDA's copies are queued, since only those are waited for here."""
    copies = [None if tensor is None else tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor is not None and tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies


def pinned(array: np.ndarray, device: torch.device) -> Tensor:
    """In memory that a copy to `device` reads without making the host wait."""
    return torch.from_numpy(array).pin_memory() if device.type == "cuda" else torch.from_numpy(array)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return pinned(array, device).to(device, non_blocking=device.type == "cuda")
