"""Differences layer by layer, which show where a variant leaves the original."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from workbench.data.batches import copied
from workbench.errors import explain
from workbench.measure.parity.differences import finite, relative_errors, tolerance_for
from workbench.measure.parity.reference import Reference
from workbench.records import HeatMap, Parity
from workbench.tasks.tensors import Batch, real_vectors, take_rows, token_mask

MOST_COLUMNS = 256  # of a heat map
# The output of the embeddings, then of each layer; None where the model does not give them.
HiddenStates: TypeAlias = Callable[[Batch], Sequence[Tensor] | None]


def hidden_states_of(model: Callable[..., Any]) -> HiddenStates:
    def hidden_states(batch: Batch) -> Sequence[Tensor] | None:
        output = model(**batch, output_hidden_states=True)
        return getattr(output, "hidden_states", None) or getattr(output, "encoder_hidden_states", None)

    return hidden_states


def with_layers(
    parity: Parity, reference: Reference, hidden_states: HiddenStates, numbers: dict[int, int], failed: bool
) -> tuple[Parity, list[float]]:
    """Look inside on some rows, worst first; `numbers` has each one's number among the user's inputs.

    If the first failed, its whole batch is run, as that may be the cause. Also gives the median error at each depth.
    """
    by_batch, maps, medians = defaultdict(list), dict[int, HeatMap](), list[float]()
    for row in numbers:
        by_batch[reference.find(row)[0]].append(row)
    for index, together in by_batch.items():
        batch, places = reference.batches[index], [reference.find(row)[1] for row in together]
        if maps or not failed:
            tokens = token_mask(batch)
            kept = list(dict.fromkeys([*places, places[0] if tokens is None else int(tokens.sum(dim=1).argmax())]))
            batch, places = take_rows(batch, kept), list(range(len(places)))
        expected = reference.call(hidden_states_of(reference.exact), reference.in_float32(batch))
        try:
            actual = expected and reference.call(hidden_states, copied(batch))
        except Exception as error:  # a user's function need not take output_hidden_states, and may fail in any way
            said = f"Its layers were not compared, since asking for them raised {explain(error).rstrip('.')}."
            return replace(parity, skipped=(said,)), []
        if not (found := expected and _look_inside(reference, batch, expected, actual)):
            break
        errors, limits, mask = found
        if not maps:
            peaks = errors.amax(dim=1).tolist()
            medians, over = errors.median(dim=1).values.tolist(), (errors > limits).any(dim=1).tolist()
            bad = [max(0, i - 1) for i, is_over in enumerate(over) if is_over and (failed or not reference.is_half)]
            parity = replace(parity, layers=tuple(map(finite, peaks[1:])), first_bad_layer=bad[0] if bad else None)
        for place, row in zip(places, together, strict=True):
            maps[row] = _heat_map(errors, mask, batch, place, numbers[row], reference.subject.tokenizer)
    ordered = [maps[row] for row in numbers if row in maps]
    return replace(parity, heat_map=next(iter(ordered), None), later_heat_maps=tuple(ordered[1:])), medians


def _look_inside(
    reference: Reference, batch: Batch, expected: Sequence[Tensor], actual: Sequence[Tensor] | None
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The errors after each layer, their tolerances, and the mask of the positions that they are for."""
    subject = reference.subject
    everywhere = torch.ones(expected[0].shape[:2], dtype=torch.bool, device=expected[0].device)
    mask = next((mask for mask in reference.masks_of(batch) if mask.shape == everywhere.shape), everywhere)
    errors = own = _errors(expected, actual, mask)
    if errors is None or not errors.numel():
        return None
    if reference.is_half:
        own = _errors(expected, reference.call(hidden_states_of(subject.model), batch), mask)
    assert own is not None
    return errors, torch.stack([tolerance_for(subject.dtype, layer) for layer in own]), mask


def _errors(expected: Sequence[Tensor], actual: Sequence[Tensor] | None, mask: Tensor) -> Tensor | None:
    """(layers + 1, real positions) relative errors. None where the two do not line up, or change their length."""
    shapes = [state.shape for state in expected]
    if actual is None or [state.shape for state in actual] != shapes or any(s[:-1] != mask.shape for s in shapes):
        return None
    want, got = ((real_vectors(state, [mask]).values for state in states) for states in (expected, actual))
    return torch.stack(list(map(relative_errors, want, got)))


def _heat_map(errors: Tensor, mask: Tensor, batch: Batch, row: int, number: int, tokenizer: Any) -> HeatMap:
    """The columns of `errors` that belong to one row of the batch, which is input `number` of the run."""
    if "input_ids" in batch and batch["input_ids"].shape == mask.shape:
        ids = batch["input_ids"][row][mask[row]].tolist()
        tokens = [tokenizer.decode([token]).strip() or "␣" if tokenizer else str(token) for token in ids]
    else:  # patches or frames
        tokens = [f"#{place}" for place in range(int(mask[row].sum()))]
    first, columns = 0, errors[:, (mask.nonzero()[:, 0] == row).cpu()]
    if len(tokens) > MOST_COLUMNS:  # those around the worst
        first = max(0, min(int(columns.amax(dim=0).argmax()) - MOST_COLUMNS // 2, len(tokens) - MOST_COLUMNS))
        tokens, columns = tokens[first : first + MOST_COLUMNS], columns[:, first : first + MOST_COLUMNS]
    rounded = (tuple(finite(float(f"{error:.2g}")) for error in layer) for layer in columns.tolist())
    return HeatMap(number, tuple(tokens), tuple(rounded), first)
