"""What tells a broken encoder from a rounded one, in every output, however its answers happen to fall.

Errors here are in units of an output's spread: how far its vectors lie from their mean. At 1, an input's output is no
nearer to its own than the average one is. On real models, int8 typically gives 0.1, and 0.5 on its worst input.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from workbench.data.batches import Workload
from workbench.measure.differences import Differences
from workbench.measure.finding import Damage
from workbench.measure.groups import IN_A_GROUP, OUTLIER, harmed_groups
from workbench.measure.reference import Reference, Run
from workbench.tasks.tensors import EMBEDDING, token_mask

LOST, STANDS_OUT = 1.0, 0.6  # an input's mean error; the second is enough where it is OUTLIER times the typical one
DRIFT, DRIFT_ELSEWHERE = 0.2, 0.5  # an output's median error: of those that the task reads, and of any other
FROM_PADDING = 0.1  # an input's error, where it is OUTLIER times that of the input alone
EMBEDDING_STEP, LAYER_STEP = 0.15, 0.2  # the median relative error that one step adds; int8 adds 0.03 at most
CONSTANT = 0.1  # of the original's spread
LEAST_SPREAD = 0.25  # of the vectors' size, which is what rounding is relative to


class _Row(NamedTuple):
    error: float
    output: str
    row: int
    unit: float


def damage_of(
    reference: Reference, differences: Differences, run: Run, by_layer: Sequence[float], workload: Workload | None
) -> Damage:
    """`by_layer` has the median error after the embeddings and each layer, where the variant gives hidden states."""
    if differences.fault:
        return Damage(differences.fault)
    fault, lost, drifts, largest = "", set[int](), _steps(by_layer), 0.0
    worst, bad = list[_Row](), list[_Row]()
    groups, number = list[tuple[float, str]](), workload.number if workload else int
    for name in differences.names:
        size, spread, own_spread = differences.sizes(name)
        if spread > 2e-3 * size and own_spread < CONSTANT * spread:
            fault = fault or f"{name} is nearly the same for every input"
        (distances, rows), unit = differences.distances(name), max(spread, LEAST_SPREAD * size)
        present, places = rows.unique(return_inverse=True)
        errors = places.bincount(distances / unit) / places.bincount()
        lost.update(present[errors > min(LOST, max(STANDS_OUT, OUTLIER * float(errors.median())))].tolist())
        order = errors.argsort(descending=True)
        for found, place in ((worst, order[0]), (bad, order[len(order) // 10])):
            found.append(_Row(float(errors[place]), name, int(present[place]), unit))
        largest, typical = max(largest, worst[-1].error * unit / size), float(distances.median()) / unit
        allowed = DRIFT if name in (*reference.subject.task.outputs, EMBEDDING) else DRIFT_ELSEWHERE
        drifts.append((typical / allowed, f"{name} is typically off by {typical:.0%} of its spread between inputs"))
        for error, where in harmed_groups(distances / unit, rows, reference.lengths, number):
            said = f"{where}, {name} is off by {error:.0%} of its spread between inputs, and elsewhere by far less"
            groups.append((error / IN_A_GROUP, said))

    # A wrong mask harms many inputs. The very worst is not the one to try, as it may be an unstable one's bad luck.
    error, name, row, unit = max(bad)
    if workload and error > FROM_PADDING and error > OUTLIER * _distance_alone(reference, run, name, row) / unit:
        fault = fault or f"{name} is right for input {number(row) + 1} alone, but not with its padding and its batch"
    (error, name, row, _), more = max(worst), f", like {len(lost) - 1:,} more" * (len(lost) > 1)
    reason = f"For input {number(row) + 1}{more}, {name} is off by {error:.0%} of its spread between inputs"
    median = max(float(differences.errors(name)[0].median()) for name in differences.names)
    distinct = set(workload.distinct_rows if workload else ())  # many repeats must not make the lost inputs look few
    share = max(len(lost) / reference.first_rows[-1], len(lost & distinct) / max(1, len(distinct)))
    drifts += [(max(groups)[0], groups[0][1])] if groups else []  # the first that is found tells the place best
    return Damage(fault, share, reason, *max(drifts), largest, median)


def _steps(by_layer: Sequence[float]) -> list[tuple[float, str]]:
    found = [(by_layer[0] / EMBEDDING_STEP, f"The embeddings alone are off by {by_layer[0]:.0%}")] if by_layer else []
    added = [after - before for before, after in itertools.pairwise(by_layer)]
    return found + [(step / LAYER_STEP, f"Layer {i} alone adds an error of {step:.0%}") for i, step in enumerate(added)]


def _distance_alone(reference: Reference, run: Run, name: str, row: int) -> float:
    """The mean distance for one row, when it is run without its padding. Infinite where that cannot be tried."""
    batch = reference.row(row)
    mask = token_mask(batch)
    if mask is None or mask.all() or any(value.shape != mask.shape for value in batch.values()):
        return torch.inf
    alone = {key: value[mask][None] for key, value in batch.items()}
    masks = reference.masks_of(alone)
    expected = reference.real(reference.call(reference.run_exact, alone), alone, masks)
    actual = reference.real(reference.call(run, alone), alone, masks, list(expected))
    if name not in actual or actual[name].shape != expected[name].shape:
        return torch.inf
    return float((actual[name].values - expected[name].values).norm(dim=1).mean())
