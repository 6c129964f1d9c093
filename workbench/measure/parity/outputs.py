"""Whether a variant of an encoder gives the original's outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from workbench.data.batches import Workload, rows_in
from workbench.measure.parity.checker import Calls, Check, Checker, Fault, Finding, Predictions, Run, rows_of
from workbench.measure.parity.differences import Differences, finite
from workbench.measure.parity.faults import OutputErrors, faults_in
from workbench.measure.parity.layers import with_layers
from workbench.measure.parity.reference import Reference
from workbench.measure.parity.tolerance import Worst, excess_over_rounding, worst_vectors
from workbench.measure.thresholds import HALF_FACTOR
from workbench.models.devices import dtype_name
from workbench.models.loading import Subject
from workbench.records import Parity, Status, WorstInput
from workbench.tasks.metrics import Metric
from workbench.tasks.tensors import Batch, Outputs

WORST_INPUTS, HEAT_MAPS = 8, 3


class ParityChecker(Checker):
    """Compares variants with the original's outputs. With the `workload` of the batches, findings name its inputs.

    Without one it is a probe, which measures no quality.
    """

    def __init__(
        self, subject: Subject, batches: Sequence[Batch], baseline: Run, workload: Workload | None = None
    ) -> None:
        self.subject, self.batches, self.workload = subject, batches, workload
        self.rows = workload and rows_of(subject, workload)
        self._baseline = _Answers(self)
        self.reference = Reference(subject, batches, baseline, self._baseline.add)
        self.streamed = range(self.reference.head, len(batches))

    @property
    def own(self) -> Finding:
        """On the batches so far. In half precision it is itself held against float32."""
        return Finding("match", "", predictions=self._baseline.predictions())

    @property
    def stable_dtype(self) -> str | None:
        return self.reference.stable_dtype() if self.reference.is_half else None

    def load(self, index: int) -> None:
        self.reference.expected(index)

    def start(self, calls: Calls) -> Check:
        accumulator = _Accumulator(self, calls)
        for index in range(self.reference.head):
            accumulator.update(index)
        return Check(accumulator.finding, accumulator.update)


class _Accumulator:
    """One variant's differences, which add up batch by batch."""

    def __init__(self, checker: ParityChecker, calls: Calls) -> None:
        self._checker, self._reference, self._calls = checker, checker.reference, calls
        self._differences, self._answers = Differences(), _Answers(checker)

    def update(self, index: int) -> None:
        expected = self._reference.expected(index)
        actual = self._reference.outputs(self._calls.run, index, list(expected))
        if self._differences.add(expected, actual, self._reference.first_rows[index]):
            self._answers.add(index, expected, actual)
        else:
            self._answers.metric = self._answers.so_far = None

    def finding(self) -> Finding:
        """On the batches so far."""
        differences, reference, workload = self._differences, self._reference, self._checker.workload
        if not differences.names:
            return Finding.of_broken_output(differences.fault or "It gives no outputs")
        tolerances, number = reference.tolerances(), workload.number if workload else int
        deciding, largest = worst_vectors(differences, tolerances)
        excess = math.inf if differences.fault or deciding.error > deciding.tolerance else 0.0
        if excess and not (differences.fault or self._calls.lossy):
            excess = excess_over_rounding(reference, differences, tolerances)

        rows, by_layer = differences.worst_rows(largest.output, WORST_INPUTS), list[float]()
        parity = Parity(finite(differences.max_abs), finite(largest.error), largest.tolerance)
        if (metric := self._answers.metric) and metric.count:
            parity = replace(parity, agreement=metric.agreement(), ranking=metric.ranking())
        if workload:
            listed = tuple(WorstInput(number(row), workload.display_names[row][:200], finite(e)) for row, e in rows)
            parity = replace(parity, worst=listed)
        if hidden_states := self._calls.hidden_states:
            inspected = {row: number(row) for row, _ in rows[:HEAT_MAPS]}
            parity, by_layer = with_layers(parity, reference, hidden_states, inspected, excess == math.inf)
        status, reason = self._status(deciding if excess else largest, number(deciding.row), excess, parity)
        if differences.fault:
            faults = [Fault("broken output", differences.fault)]
            return Finding(status, reason, parity, faults, predictions=self._answers.predictions())
        outputs = [OutputErrors(differences, name) for name in differences.names]
        faults = list(faults_in(outputs, by_layer, reference, self._calls.run, workload)) if workload else []
        worst = max(float(output.by_input.max()) * output.unit / output.size for output in outputs)
        typical = max(float(differences.errors(name)[0].median()) for name in differences.names)
        return Finding(status, reason, parity, faults, worst, typical, self._answers.predictions())

    def _status(self, worst: Worst, number: int, excess: float, parity: Parity) -> tuple[Status, str]:
        reference, fault, where = self._reference, self._differences.fault, f"on input {number + 1}"
        unstable = f"In {dtype_name(reference.subject.dtype)} the original is itself"
        if reference.hides_faults and not fault and self._is_like_the_baseline():
            reason = f"{unstable} too far from float32 to judge anything by. Use {self._checker.stable_dtype}."
            return "mismatch" if self._checker.workload else "close", reason  # a probe can ask no more than that
        if excess == math.inf:
            too_far = f"{worst.output} is off by {worst.error:.1e} {where}, over the {worst.tolerance:.1e} allowed"
            layer = "" if parity.first_bad_layer is None else f" It starts at layer {parity.first_bad_layer}."
            return "mismatch", f"{fault or too_far}.{layer}"
        reason = f"Relative error {worst.error:.1e}, where rounding explains up to {worst.tolerance:.1e}."
        if excess:
            reason = (
                f"Relative error {worst.error:.1e} {where}. It passes {worst.tolerance:.1e} only where the original is "
                f"itself unstable, and is at most {excess:.1f} times what rounding alone does to the original there."
            )
        if self._checker.workload and (better := self._checker.stable_dtype):
            return "close", f"{reason} {unstable} unstable on these inputs, so it is no sure match. Use {better}."
        return "match" if excess <= HALF_FACTOR else "close", reason

    def _is_like_the_baseline(self) -> bool:
        """Neither plainly worse than it, nor so much better as to be right on any count."""
        medians, eps = self._reference.own_medians(), torch.finfo(self._reference.subject.dtype).eps
        errors = {name: self._differences.errors(name)[0] for name in self._differences.names}
        is_exact = all(found.max() <= HALF_FACTOR * eps for found in errors.values())
        return not is_exact and all(found.median() <= HALF_FACTOR * medians[name] for name, found in errors.items())


class _Answers:
    """One model's metric against the exact outputs, and its answers in words until a batch has none."""

    def __init__(self, checker: ParityChecker) -> None:
        self._task, self._rows, self._batches = checker.subject.task, checker.rows, checker.batches
        self.metric: Metric | None = self._task.metric(self._rows) if self._rows else None
        self.so_far: list[str] | None = [] if self._rows else None
        counts = list(map(rows_in, self._batches))
        distinct = torch.tensor(checker.workload.distinct_rows if checker.workload else [], dtype=torch.long)
        self._is_distinct = torch.isin(torch.arange(sum(counts)), distinct).split(counts)

    def add(self, index: int, expected: Outputs, actual: Outputs) -> None:
        """Repeats are left out."""
        batch, kept = self._batches[index], self._is_distinct[index]
        if not (self._rows and kept.any()):
            return
        if not kept.all():
            batch = {name: value[kept.to(value.device)] for name, value in batch.items()}
            expected, actual = ({name: x.of_rows(kept) for name, x in side.items()} for side in (expected, actual))
        if self.metric:
            self.metric.update(expected, actual)
        if self.so_far is not None:
            inputs = self._rows.inputs[len(self.so_far) : len(self.so_far) + rows_in(batch)]
            more = self._task.decode(actual, batch, replace(self._rows, inputs=inputs))
            if more is None:
                self.so_far = None
            else:
                self.so_far += more

    def predictions(self) -> Predictions:
        if not (self.metric and self.metric.count):
            return Predictions()
        return Predictions(self.metric.tallies(), self.so_far, self.metric.predictions())
