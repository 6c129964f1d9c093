"""Differences layer by layer, which show where a variant leaves the original."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from workbench.measure.differences import finite, real_vectors, relative_errors
from workbench.measure.findings import HeatMap
from workbench.models.inputs import Batch, token_mask

# The output of the embeddings, then of each layer; None where the model does not give them.
HiddenStates: TypeAlias = Callable[[Batch], Sequence[Tensor] | None]


def hidden_states_of(model: Callable[..., Any]) -> HiddenStates:
    return lambda batch: getattr(model(**batch, output_hidden_states=True), "hidden_states", None)


def layer_errors(expected: Sequence[Tensor], actual: Sequence[Tensor] | None, batch: Batch) -> Tensor | None:
    """(layers + 1, real tokens) relative errors. None where the two do not line up."""
    if actual is None or [state.shape for state in actual] != [state.shape for state in expected]:
        return None
    mask = token_mask(batch)
    errors = [
        relative_errors(real_vectors(want, mask).values, real_vectors(got, mask).values)
        for want, got in zip(expected, actual, strict=True)
    ]
    return torch.stack(errors)


def heat_map(errors: Tensor, batch: Batch, row: int, number: int, tokenizer: Any) -> HeatMap | None:
    """The columns of `errors` that belong to one row of the batch, which is input `number` of the run."""
    mask = token_mask(batch)
    if mask is None or "input_ids" not in batch:
        return None
    ids = batch["input_ids"][row][mask[row]].tolist()
    tokens = [tokenizer.decode([token]).strip() or "␣" if tokenizer else str(token) for token in ids]
    columns = errors[:, (mask.nonzero()[:, 0] == row).cpu()]
    rounded = (tuple(finite(float(f"{error:.3g}")) for error in layer) for layer in columns.tolist())
    return HeatMap(number, tuple(tokens), tuple(rounded))
