"""A model's inputs and outputs as tensors, and which of their positions are real."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Batch: TypeAlias = dict[str, Tensor]
EMBEDDING, SCORES = "sentence_embedding", "scores"  # as sentence-transformers names its final outputs


@dataclass(frozen=True)
class Vectors:
    """An output without its padding: a vector for each real token, or for each row if it is pooled."""

    shape: tuple[int, ...]  # of the output as the model gave it
    values: Tensor  # (vectors, width), float32, on the CPU
    rows: Tensor  # (vectors,), the batch row of each

    def by_row(self) -> Sequence[Tensor]:
        return self.values.split(torch.bincount(self.rows, minlength=self.shape[0]).tolist())

    def of_rows(self, kept: Tensor) -> "Vectors":
        """The output as it would be if the batch had only the rows at which `kept` is true."""
        if self.shape[0] != len(kept):  # such as a table that is the same for every batch
            return self
        chosen = kept[self.rows]
        return Vectors((int(kept.sum()), *self.shape[1:]), self.values[chosen], kept.cumsum(0)[self.rows[chosen]] - 1)


Outputs: TypeAlias = dict[str, Vectors]


@singledispatch
def token_mask(batch: Mapping[str, Tensor]) -> Tensor | None:
    """(batch, length), true at real tokens. None where the inputs are not sequences of tokens."""
    tokens = batch.get("input_ids", batch.get("inputs_embeds"))
    if tokens is None:
        return None
    mask = batch.get("attention_mask")
    if mask is None or mask.ndim != 2:
        return torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    return mask != 0


def real_ids(batch: Batch) -> list[list[int]]:
    """Each row's `input_ids`, without its padding."""
    mask = token_mask(batch)
    assert mask is not None
    return [ids[real].tolist() for ids, real in zip(batch["input_ids"], mask, strict=True)]


def take_rows(batch: Batch, rows: list[int]) -> Batch:
    return {name: value[rows] for name, value in batch.items()}


def named(output: Any, names: Sequence[str] = ()) -> dict[str, Tensor]:
    """The tensors or arrays that a model returned, with those of its parts as `part.name`.

    A bare tensor or a tuple takes `names` in order. Caches, and every layer's states and attention, are no answers.
    """
    if not isinstance(output, Mapping):
        values = output if isinstance(output, tuple | list) else [output]
        fields = list(dict.fromkeys(name.partition(".")[0] for name in names))
        output = dict(zip(fields or [f"output {i}" for i in range(len(values))], values, strict=False))
    found: dict[str, Tensor] = {}
    for name, value in output.items():
        inner = [other.removeprefix(f"{name}.") for other in names if other.startswith(f"{name}.")]
        if isinstance(value, Tensor | np.ndarray):
            found |= {name: torch.as_tensor(value)} if value.ndim else {}
        elif inner or isinstance(value, Mapping):
            found |= {f"{name}.{key}": part for key, part in named(value, inner).items()}
    return found


def real_outputs(output: Mapping[str, Tensor], masks: Sequence[Tensor], batch: Mapping[str, Tensor]) -> Outputs:
    """Each through its own mask. `masks` are those of the main input."""

    def masks_for(name: str, value: Tensor) -> Sequence[Tensor]:
        if (value.ndim < 3 and name not in ("start_logits", "end_logits")) or name.startswith(("vision_", "image_")):
            return ()  # a matrix is one vector a row, and pictures have no padding
        part = name.partition("_")[0]
        if part != "encoder" and batch.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
            part = "decoder"
        own = batch.get(f"{part}_attention_mask")
        return [own != 0] if own is not None else () if part in ("decoder", "entity") else masks

    return {name: real_vectors(value, masks_for(name, value)) for name, value in output.items()}


def real_vectors(value: Tensor, masks: Sequence[Tensor]) -> Vectors:
    """The first of `masks` that fits tells the real positions."""
    mask = next((mask for mask in masks if mask.shape == value.shape[:2]), None)
    if mask is not None:
        values, rows = value[mask.to(value.device)], mask.nonzero()[:, 0].cpu()
    elif value.ndim == 3:
        values, rows = value.flatten(0, 1).clone(), torch.arange(len(value)).repeat_interleave(value.shape[1])
    else:
        values, rows = value.clone(), torch.arange(len(value))
    return Vectors(tuple(value.shape), values.reshape(len(rows), math.prod(values.shape[1:])).float().cpu(), rows)


class RowBuffer:
    """Rows that pile up over a run, in one buffer: many small tensors would pin the freed memory between them."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def add(self, rows: Tensor) -> None:
        array = rows.detach().numpy()
        self._kind, self._shape = array.dtype, array.shape[1:]
        self._bytes += array.tobytes()

    def read(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self._bytes, self._kind).reshape(-1, *self._shape).copy())
