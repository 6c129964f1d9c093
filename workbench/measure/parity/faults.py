"""What tells a broken encoder from a rounded one, in every output, however its answers happen to fall.

| Fault | What is seen | The `max_drop` that excuses it |
|---|---|---|
| Constant answer | The variant's outputs hardly differ between inputs. | None |
| Wrong mask | An input is far off in its batch, and right alone. | None |
| Lost inputs | Some inputs are far off, and the rest are not. | The default, plus the share of those inputs |
| Harm to a group | Late tokens, a few stable tokens, or long or short inputs are off. | The default, times the excess |
| Drift | The median error is large, or one layer adds a large error. | The default, times the excess |

The excess is the error divided by its threshold, which `thresholds.py` gives. `tokens.py` finds a generator's faults.
benchmarks/planted_faults.py tests the rules together, and each finds some fault that no other does.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from workbench.data.batches import Workload
from workbench.measure import thresholds
from workbench.measure.parity.checker import Fault, Run
from workbench.measure.parity.differences import Differences
from workbench.measure.parity.reference import Reference
from workbench.measure.parity.tolerance import rounding_error
from workbench.tasks.tensors import EMBEDDING, token_mask


class OutputErrors:
    """One output's errors, in units of its spread, which is how far its vectors lie from their mean."""

    def __init__(self, differences: Differences, name: str) -> None:
        self.name = name
        self.size, self.spread, self.variants_spread = differences.sizes(name)
        self.unit = max(self.spread, thresholds.LEAST_SPREAD * self.size)
        distances, self.rows = differences.distances(name)
        self.by_vector = distances / self.unit
        self.inputs, places = self.rows.unique(return_inverse=True)  # the rows that have any vector
        self.by_input = places.bincount(self.by_vector) / places.bincount()

    @cached_property
    def positions(self) -> Tensor:
        """Each vector's place among those of its input."""
        return torch.arange(len(self.rows)) - torch.searchsorted(self.rows, self.rows)

    def off_by(self, error: float | Tensor) -> str:
        return f"{self.name} is off by {float(error):.0%} of its spread between inputs"

    def in_a_group(self, rule: str, where: str, errors: Tensor) -> Fault:
        """The fault of some tokens or inputs that have these errors, while the others are right."""
        error = float(errors.median())
        return Fault(rule, f"{where}, {self.off_by(error)}, and elsewhere by far less", error / thresholds.IN_A_GROUP)


def faults_in(
    outputs: Sequence[OutputErrors], by_layer: Sequence[float], reference: Reference, run: Run, workload: Workload
) -> Iterator[Fault]:
    """`by_layer` has the median error after the embeddings and each layer, where the variant gives hidden states."""
    for output in outputs:
        if thresholds.NO_SPREAD * output.size < output.spread > output.variants_spread / thresholds.CONSTANT:
            yield Fault("constant answer", f"{output.name} is nearly the same for every input")
        is_read = output.name in (*reference.subject.task.outputs, EMBEDDING)
        typical, allowed = float(output.by_vector.median()), thresholds.DRIFT if is_read else thresholds.DRIFT_ELSEWHERE
        if typical > allowed:
            yield Fault("drift", f"Typically, {output.off_by(typical)}", typical / allowed)
        yield from _harmed_groups(output, reference.lengths[output.inputs], workload)
        yield from _lost_tokens(output, reference, workload)
    yield from _lost_inputs(outputs, workload)
    yield from _wrong_mask(outputs, reference, run, workload)
    for depth, (before, after) in enumerate(itertools.pairwise([0.0, *by_layer])):
        if (step := after - before) > thresholds.ONE_STEP:
            where = f"Layer {depth - 1} alone adds" if depth else "The embeddings alone add"
            yield Fault("one step", f"{where} an error of {step:.0%}", step / thresholds.ONE_STEP)


def _lost_inputs(outputs: Sequence[OutputErrors], workload: Workload) -> Iterator[Fault]:
    lost = set[int]()
    for output in outputs:
        outlying = max(thresholds.LOST, thresholds.OUTLIER * float(output.by_input.median()))
        lost.update(output.inputs[output.by_input > outlying].tolist())
    if not lost:
        return
    worst = max(outputs, key=lambda output: float(output.by_input.max()))
    number = workload.number(int(worst.inputs[worst.by_input.argmax()])) + 1
    others = f", like {len(lost) - 1:,} more" if len(lost) > 1 else ""
    reason = f"For input {number}{others}, {worst.off_by(worst.by_input.max())}"
    distinct = workload.distinct_rows  # many repeats must not make the lost inputs look few
    share = max(len(lost) / len(workload.display_names), len(lost.intersection(distinct)) / len(distinct))
    yield Fault("lost inputs", reason, 0.0, share)


def _harmed_groups(output: OutputErrors, lengths: Tensor, workload: Workload) -> Iterator[Fault]:
    """Harm to the later tokens, or to inputs of some lengths, which a median over the whole run would not show."""
    distinct = torch.tensor(workload.distinct_rows)  # repeats do not make a group
    errors, positions = (each[torch.isin(output.rows, distinct)] for each in (output.by_vector, output.positions))
    by_input, lengths = (each[torch.isin(output.inputs, distinct)] for each in (output.by_input, lengths))
    if len(found := _harmed_end(errors, positions, thresholds.FEWEST_TOKENS)):
        yield output.in_a_group("late tokens", f"From token {int(positions[found].min()) + 1} on", errors[found])
    for sign, side in ((1, "more"), (-1, "fewer")):
        if len(found := _harmed_end(by_input, sign * lengths, thresholds.FEWEST_INPUTS)):
            edge = abs(int((sign * lengths[found]).min()))
            yield output.in_a_group("inputs of a length", f"For inputs of {edge} tokens or {side}", by_input[found])


def _lost_tokens(output: OutputErrors, reference: Reference, workload: Workload) -> Iterator[Fault]:
    """Some models do amplify rounding that far at a few tokens. Noise on the original's matmuls shows at which."""
    errors, rows = output.by_vector, output.rows
    is_lost = errors > max(thresholds.LOST_TOKEN_ERROR, thresholds.OUTLIER * float(errors.median()))
    if len(errors) == len(output.inputs) or is_lost.sum() < thresholds.FEWEST_LOST_TOKENS:
        return
    counts, is_stable = rows[is_lost].bincount(), []
    most = min(thresholds.MOST_TRIED, int(counts.count_nonzero()))
    tried = counts.argsort(descending=True, stable=True)[:most].tolist()
    for row in tried:
        moves, here = rounding_error(reference, reference.row(row), torch.bfloat16)[output.name], is_lost[rows == row]
        is_stable += (moves <= thresholds.OUTLIER * moves.median())[here].tolist() if len(moves) == len(here) else []
    if sum(is_stable) >= max(thresholds.FEWEST_LOST_TOKENS, thresholds.MOST_OF_A_GROUP * len(is_stable)):
        first = int(output.positions[is_lost & (rows == tried[0])][0])
        where = f"At token {first + 1} of input {workload.number(tried[0]) + 1} and {int(is_lost.sum()) - 1:,} others"
        yield output.in_a_group("lost tokens", where, errors[is_lost])


def _harmed_end(errors: Tensor, keys: Tensor, fewest: int) -> Tensor:
    """The places of the errors that stand out, if most of those at or above some key do. Else there are none."""
    keys, order = keys.sort(descending=True)
    stands_out = errors[order] > max(thresholds.IN_A_GROUP, thresholds.OUTLIER * float(errors.median()))
    harmed, size = stands_out.cumsum(0), torch.arange(1, len(keys) + 1)
    is_group = (keys != torch.cat([keys[1:], keys[-1:]])) & (size >= fewest)
    # The group ends where its harmed members outnumber the others by most.
    leads = (2 * harmed - size) * (is_group & (harmed >= thresholds.MOST_OF_A_GROUP * size))
    count = int(leads.argmax()) + 1 if leads.any() else 0
    return order[:count][stands_out[:count]]


def _wrong_mask(outputs: Sequence[OutputErrors], reference: Reference, run: Run, workload: Workload) -> Iterator[Fault]:
    """A wrong mask harms many inputs. So one of the worst tenth is run again alone: the very worst may be bad luck."""
    places = {output: output.by_input.argsort(descending=True)[len(output.inputs) // 10] for output in outputs}
    output = max(outputs, key=lambda each: float(each.by_input[places[each]]))
    error, row = float(output.by_input[places[output]]), int(output.inputs[places[output]])
    mask = token_mask(batch := reference.row(row))
    if error <= thresholds.FROM_PADDING or mask is None or mask.all():
        return
    if any(value.shape != mask.shape for value in batch.values()):  # its padding cannot be taken off
        return
    alone = {key: value[mask][None] for key, value in batch.items()}
    masks, name = reference.masks_of(alone), output.name
    expected = reference.outputs_on(reference.run_exact, alone, masks)
    actual = reference.outputs_on(run, alone, masks, list(expected))
    if name not in actual or actual[name].shape != expected[name].shape:
        yield Fault("broken output", f"For input {workload.number(row) + 1} alone, {name} is missing or misshapen")
    elif error > thresholds.OUTLIER * (actual[name].values - expected[name].values).norm(dim=1).mean() / output.unit:
        reason = f"{name} is right for input {workload.number(row) + 1} alone, but not with its padding and its batch"
        yield Fault("wrong mask", reason)
