"""Differences layer by layer, which show where a variant leaves the original."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from workbench.measure.differences import finite, real_vectors, relative_errors
from workbench.measure.findings import HeatMap
from workbench.models.inputs import Batch

# The output of the embeddings, then of each layer; None where the model does not give them.
HiddenStates: TypeAlias = Callable[[Batch], Sequence[Tensor] | None]


def hidden_states_of(model: Callable[..., Any]) -> HiddenStates:
    def hidden_states(batch: Batch) -> Sequence[Tensor] | None:
        output = model(**batch, output_hidden_states=True)
        return getattr(output, "hidden_states", None) or getattr(output, "encoder_hidden_states", None)

    return hidden_states


def layer_errors(expected: Sequence[Tensor], actual: Sequence[Tensor] | None, mask: Tensor) -> Tensor | None:
    """(layers + 1, real positions) relative errors. None where the two do not line up, or change their length."""
    shapes = [state.shape for state in expected]
    if actual is None or [state.shape for state in actual] != shapes or any(s[:-1] != mask.shape for s in shapes):
        return None
    errors = [
        relative_errors(real_vectors(want, [mask]).values, real_vectors(got, [mask]).values)
        for want, got in zip(expected, actual, strict=True)
    ]
    return torch.stack(errors)


def heat_map(errors: Tensor, mask: Tensor, batch: Batch, row: int, number: int, tokenizer: Any) -> HeatMap:
    """The columns of `errors` that belong to one row of the batch, which is input `number` of the run."""
    if "input_ids" in batch and batch["input_ids"].shape == mask.shape:
        ids = batch["input_ids"][row][mask[row]].tolist()
        tokens = [tokenizer.decode([token]).strip() or "␣" if tokenizer else str(token) for token in ids]
    else:  # patches or frames
        tokens = [f"#{place}" for place in range(int(mask[row].sum()))]
    columns = errors[:, (mask.nonzero()[:, 0] == row).cpu()]
    rounded = (tuple(finite(float(f"{error:.3g}")) for error in layer) for layer in columns.tolist())
    return HeatMap(number, tuple(tokens), tuple(rounded))
