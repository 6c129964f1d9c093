"""Whether a variant of an encoder gives the original's outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench.data.batches import Workload
from workbench.measure.differences import FLOAT32_TOLERANCE, HALF_FACTOR, Differences, finite
from workbench.measure.layers import HiddenStates, with_layers
from workbench.measure.reference import Reference, Run
from workbench.models.copies import shared_copy
from workbench.models.loading import Subject
from workbench.report.data import Finding, Parity, WorstInput
from workbench.tasks.metrics import Metric
from workbench.tasks.tensors import Batch, Outputs

WORST_INPUTS, HEAT_MAPS = 8, 3
# At a few tokens, some models amplify rounding thousands of times.
ROUNDING = 3e-7  # about the relative error of one float32 matrix product
DRAWS = 4
# Where rounding alone moves a vector of the original by UNSTABLE, a variant may be off by MOST_EXCESS times that and
# still be close. A true fault shows at stable vectors too.
UNSTABLE, MOST_EXCESS = FLOAT32_TOLERANCE / 4, 30
MOST_UNSTABLE = 64  # inputs


class ParityChecker:
    """Compares variants with the original's outputs. With the `workload` of the batches, findings name its inputs."""

    def __init__(
        self, subject: Subject, batches: Sequence[Batch], baseline: Run, workload: Workload | None = None
    ) -> None:
        self.subject, self.batches, self.workload = subject, batches, workload
        self._answers = _Answers(self)
        self.reference = Reference(subject, batches, baseline, self._answers.add)

    @property
    def answers(self) -> list[str] | None:
        """The original's, on the batches so far."""
        return self._answers.so_far

    @property
    def streamed(self) -> range:
        """The batches whose outputs are not kept. Run the original on each in turn, then compare each variant."""
        return range(self.reference.head, len(self.batches))

    def start(self, run: Run, hidden_states: HiddenStates | None = None, lossy: bool = False) -> "ParityAccumulator":
        """Compare all but the streamed batches. `hidden_states` serves a separate run that places the differences."""
        accumulator = ParityAccumulator(self, run, hidden_states, lossy)
        for index in range(self.reference.head):
            accumulator.update(index)
        return accumulator

    def check(self, run: Run, hidden_states: HiddenStates | None = None, lossy: bool = False) -> Finding:
        accumulator = self.start(run, hidden_states, lossy)
        for index in self.streamed:
            accumulator.update(index)
        return accumulator.finding()


class ParityAccumulator:
    """One variant's differences, which add up batch by batch."""

    def __init__(self, checker: ParityChecker, run: Run, hidden_states: HiddenStates | None, lossy: bool) -> None:
        self._checker, self._reference, subject = checker, checker.reference, checker.subject
        self._run, self._hidden_states, self._lossy = run, hidden_states, lossy
        self._differences, self._answers = Differences(), _Answers(checker)
        self._metric: Metric | None = subject.task.metric(subject.model.config, self._reference.first_rows[-1])

    def update(self, index: int) -> None:
        expected = self._reference.expected(index)
        actual = self._reference.outputs(self._run, index, list(expected))
        if not self._differences.add(expected, actual, self._reference.first_rows[index]):
            self._metric = self._answers.so_far = None
            return
        self._answers.add(index, actual)
        if self._metric:
            self._metric.update(expected, actual)

    def finding(self) -> Finding:
        """On the batches so far."""
        differences, tolerances, workload = self._differences, self._reference.tolerances(), self._checker.workload
        if not (worst := differences.worst()):
            return Finding("mismatch", f"{differences.fault}.", Parity())
        name = max(worst, key=lambda name: worst[name][0] / tolerances[name])
        error, tolerance, fault = worst[name][0], tolerances[name], differences.fault
        excess = 0.0 if error <= tolerance and not fault else math.inf
        if excess and not (fault or self._reference.is_half or self._lossy):
            excess = excess_over_rounding(self._reference, differences)

        rows = differences.worst_rows(name, WORST_INPUTS)
        number = workload.number if workload else int
        parity = Parity(finite(differences.max_abs), finite(error), tolerance)
        if metric := self._metric:
            ranking = metric.ranking(workload.queries if workload else None)
            parity = replace(parity, agreement=metric.agreement(), ranking=ranking)
        if workload:
            listed = tuple(WorstInput(number(row), workload.display_names[row][:200], finite(e)) for row, e in rows)
            parity = replace(parity, worst=listed)
        if self._hidden_states:
            inspected = {row: number(row) for row, _ in rows[:HEAT_MAPS]}
            parity = with_layers(parity, self._reference, self._hidden_states, inspected, excess > HALF_FACTOR)

        where, answers = f"on input {number(rows[0][0]) + 1}", self._answers.so_far
        if not excess:
            return Finding("match", f"Relative error {error:.1e}, within {tolerance:.1e}.", parity, answers)
        if excess <= MOST_EXCESS:
            reason = (
                f"Relative error {error:.1e} {where}. It passes {tolerance:.1e} only where the original is itself "
                f"unstable, and is at most {excess:.1f} times what rounding alone does to the original there."
            )
            return Finding("match" if excess <= HALF_FACTOR else "close", reason, parity, answers)
        if self._lossy and metric and (agreed := parity.agreement) and not fault:
            floor = metric.lossy_floor
            side = "over" if agreed.value >= floor else "under"
            reason = f"Lossy precision: {agreed.text}, {side} the floor of {floor}."
            return Finding("close" if side == "over" else "mismatch", reason, parity, answers)
        cause = fault or f"{name} is off by {error:.1e} {where}, over the {tolerance:.1e} allowed"
        layer = "" if parity.first_bad_layer is None else f" It starts at layer {parity.first_bad_layer}."
        return Finding("mismatch", f"{cause}.{layer}", parity, answers)


class _Answers:
    """Answers in words, until a batch has none."""

    def __init__(self, checker: ParityChecker) -> None:
        subject, self._batches = checker.subject, checker.batches
        self._decode = partial(subject.task.decode, config=subject.model.config, tokenizer=subject.tokenizer)
        self.so_far: list[str] | None = [] if checker.workload else None

    def add(self, index: int, outputs: Outputs) -> None:
        if self.so_far is not None and (more := self._decode(outputs, self._batches[index])) is not None:
            self.so_far += more
        else:
            self.so_far = None


def excess_over_rounding(reference: Reference, differences: Differences) -> float:
    """The errors over the tolerance, as a multiple of the original's own. Infinite if one is at a stable vector."""
    found = {name: differences.errors(name) for name in differences.worst()}
    over = {row for errors, _, rows in found.values() for row in rows[errors > FLOAT32_TOLERANCE].tolist()}
    if len(over) > MOST_UNSTABLE or any(len(e) > 1 and e.median() > FLOAT32_TOLERANCE for e, _, _ in found.values()):
        return math.inf
    excess = 0.0
    for row in sorted(over):
        index, place = reference.find(row)
        moves = _rounding_error(reference, {name: value[[place]] for name, value in reference.batches[index].items()})
        for name, (errors, norms, rows) in found.items():
            errors, norms = errors[rows == row], norms[rows == row]
            if len(errors) != len(moves[name]):
                return math.inf
            own = (moves[name] / norms)[errors > FLOAT32_TOLERANCE]
            if (own < UNSTABLE).any():
                return math.inf
            excess = max([excess, *(errors[errors > FLOAT32_TOLERANCE] / own).tolist()])
    return excess


def _rounding_error(reference: Reference, batch: Batch) -> dict[str, Tensor]:
    """For each output, the farthest that each of its vectors moves when every product is rounded another way."""
    model, masks = reference.subject.model, reference.masks_of(batch)
    draws, shaken = torch.Generator(model.device).manual_seed(0), shared_copy(model)

    def shake(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        noise = torch.randn(output.shape, generator=draws, device=output.device, dtype=output.dtype)
        return output.addcmul(output, noise, value=ROUNDING)

    def outputs_of(which: Any) -> Outputs:
        return reference.real(reference.call(lambda batch: which(**batch), batch), masks)

    for module in shaken.modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | Conv1D):
            module.register_forward_hook(shake)
    still, runs = outputs_of(model), [outputs_of(shaken) for _ in range(DRAWS)]
    return {
        name: torch.stack([(run[name].values - vectors.values).norm(dim=1) for run in runs]).amax(dim=0)
        for name, vectors in still.items()
    }
