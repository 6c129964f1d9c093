"""Dropping the padding. The bookkeeping is done on the host, where it costs one copy and no kernel launches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.models.parts import Stack


@dataclass(frozen=True)
class Packing:
    """The real tokens of a (batch, width) input, laid end to end with the longest row first."""

    shape: tuple[int, int]
    lengths: np.ndarray  # (rows that have tokens,)
    table: np.ndarray  # (4, tokens): each token's flat place in the batch, and its word, position and type ids
    starts_real: bool  # whether the first position of every row is a real token

    def groups(self, most_tokens: int, least_share: float = 0.0) -> Iterator[tuple[slice, list[int]]]:
        """Runs of whole rows, as their tokens and lengths. None is shorter than `least_share` of its run's longest."""
        start = end = 0
        lengths: list[int] = []
        for length in self.lengths.tolist():
            if lengths and (end - start + length > most_tokens or length < least_share * lengths[0]):
                yield slice(start, end), lengths
                start, lengths = end, []
            lengths.append(length)
            end += length
        yield slice(start, end), lengths


def pack(
    stack: Stack,
    shape: tuple[int, int],
    ids: Tensor | None,
    mask: Tensor | None,
    positions: Tensor | None,
    types: Tensor | None,
) -> Packing:
    real = np.ones(shape, bool) if mask is None else _host(mask.bool() if mask.is_floating_point() else mask) != 0
    lengths = real.sum(axis=1)
    order = np.argsort(-lengths, kind="stable")
    lengths = lengths[order]
    # The sorted mask's flat indices, moved back to the rows that they came from.
    places = np.flatnonzero(real[order]) + np.repeat((order - np.arange(shape[0])) * shape[1], lengths)

    def packed(values: np.ndarray) -> np.ndarray:
        return (values if values.shape == shape else np.broadcast_to(values, shape)).take(places)

    table = np.zeros((4, len(places)), np.int64)
    table[0] = places
    words = None if ids is None else _host(ids)
    if words is not None:
        table[1] = packed(words)
    if positions is not None:
        table[2] = packed(_host(positions))
    elif stack.skipped_id is None:
        table[2] = places % shape[1]
    else:
        counted = np.ones(shape, bool) if words is None else words != stack.skipped_id
        table[2] = packed(counted.cumsum(axis=1) * counted) + stack.skipped_id
    if types is not None and stack.token_types is not None:
        table[3] = packed(_host(types))

    # On CUDA an index out of range would end the process's use of the GPU. As unsigned, negatives are huge.
    largest = table[1:].view(np.uint64).max(axis=1, initial=0).tolist()
    tables = {"token id": stack.words, "position": stack.positions, "token type": stack.token_types}
    for (name, embedding), value in zip(tables.items(), largest, strict=True):
        if embedding is not None and value >= len(embedding):
            raise IndexError(f"A {name} is outside this model's range of 0 to {len(embedding) - 1}.")
    return Packing(shape, lengths[lengths > 0], table, bool(real[:, 0].all()))


def unpack(tokens: Tensor, places: Tensor, shape: tuple[int, int]) -> Tensor:
    """(tokens, width) becomes a new (batch, length, width), zero at padded positions."""
    size = shape[0] * shape[1]
    padded = (torch.empty if len(tokens) == size else torch.zeros)(
        size, tokens.shape[1], dtype=tokens.dtype, device=tokens.device
    )
    return padded.index_copy_(0, places, tokens).view(*shape, -1)


def _host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
