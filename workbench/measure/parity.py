"""Whether a variant of an encoder gives the original's outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from workbench.measure.agreement import Tally, lossy_floor
from workbench.measure.answers import in_words
from workbench.measure.differences import HALF_FACTOR, Differences, Outputs, finite
from workbench.measure.findings import Finding, Parity, WorstInput
from workbench.measure.layers import HiddenStates, with_layers
from workbench.measure.reference import Reference, Run
from workbench.measure.stability import MOST_EXCESS, excess_over_wobble
from workbench.models.loading import Subject
from workbench.models.workload import Batch, Workload

WORST_INPUTS, HEAT_MAPS = 8, 3


class OutputJudge:
    """Holds variants to the original's outputs. With the `workload` of the batches, findings name its inputs."""

    def __init__(
        self, subject: Subject, batches: Sequence[Batch], baseline: Run, workload: Workload | None = None
    ) -> None:
        self.subject, self.batches, self.workload = subject, batches, workload
        self._words = _Words(self)
        self.reference = Reference(subject, batches, baseline, self._words.add)

    @property
    def answers(self) -> list[str] | None:
        """The original's, on the batches so far."""
        return self._words.so_far

    @property
    def later(self) -> range:
        """The batches whose outputs are not kept. For each, call `advance`, and then every hearing's `take`."""
        return range(self.reference.head, len(self.batches))

    def advance(self, index: int) -> None:
        self.reference.expected(index)

    def open(self, run: Run, hidden_states: HiddenStates | None = None, lossy: bool = False) -> "Hearing":
        """Run all but the later batches. `hidden_states` serves a separate run that places the differences."""
        hearing = Hearing(self, run, hidden_states, lossy)
        for index in range(self.reference.head):
            hearing.take(index)
        return hearing

    def judge(self, run: Run, hidden_states: HiddenStates | None = None, lossy: bool = False) -> Finding:
        hearing = self.open(run, hidden_states, lossy)
        for index in self.later:
            hearing.take(index)
        return hearing.finding()


class Hearing:
    """One variant's differences, which add up batch by batch."""

    def __init__(self, judge: OutputJudge, run: Run, hidden_states: HiddenStates | None, lossy: bool) -> None:
        self._judge, self._reference = judge, judge.reference
        self._run, self._hidden_states, self._lossy = run, hidden_states, lossy
        self._differences, self._words = Differences(), _Words(judge)
        self._tally: Tally | None = Tally(judge.subject, self._reference.first_rows[-1])

    def take(self, index: int) -> None:
        expected = self._reference.expected(index)
        actual = self._reference.outputs(self._run, index, list(expected))
        if not self._differences.add(expected, actual, self._reference.first_rows[index]):
            self._tally = self._words.so_far = None
            return
        self._words.add(index, actual)
        if self._tally:
            self._tally.add(expected, actual)

    def finding(self) -> Finding:
        """On the batches so far."""
        differences, tolerances, workload = self._differences, self._reference.tolerances(), self._judge.workload
        if not (worst := differences.worst()):
            return Finding("mismatch", f"{differences.fault}.", Parity())
        name = max(worst, key=lambda name: worst[name][0] / tolerances[name])
        error, tolerance, fault = worst[name][0], tolerances[name], differences.fault
        excess = 0.0 if error <= tolerance and not fault else math.inf
        if excess and not (fault or self._reference.is_half or self._lossy):
            excess = excess_over_wobble(self._reference, differences)

        rows = differences.worst_rows(name, WORST_INPUTS)
        number = workload.number if workload else int
        parity = Parity(finite(differences.max_abs), finite(error), tolerance)
        if tally := self._tally:
            ranking = tally.ranking(workload.queries if workload else None)
            parity = replace(parity, agreement=tally.agreement(), ranking=ranking)
        if workload:
            listed = tuple(WorstInput(number(row), workload.labels[row][:200], finite(e)) for row, e in rows)
            parity = replace(parity, worst=listed)
        if self._hidden_states:
            inspected = {row: number(row) for row, _ in rows[:HEAT_MAPS]}
            parity = with_layers(parity, self._reference, self._hidden_states, inspected, excess > HALF_FACTOR)

        where, words = f"on input {number(rows[0][0]) + 1}", self._words.so_far
        if not excess:
            return Finding("match", f"Relative error {error:.1e}, within {tolerance:.1e}.", parity, words)
        if excess <= MOST_EXCESS:
            reason = (
                f"Relative error {error:.1e} {where}. It passes {tolerance:.1e} only where the original is itself "
                f"unstable, and is at most {excess:.1f} times what rounding alone does to the original there."
            )
            return Finding("match" if excess <= HALF_FACTOR else "close", reason, parity, words)
        if self._lossy and (agreed := parity.agreement) and not fault:
            floor = lossy_floor(agreed)
            side = "over" if agreed.value >= floor else "under"
            reason = f"Lossy precision: {agreed.text}, {side} the floor of {floor}."
            return Finding("close" if side == "over" else "mismatch", reason, parity, words)
        cause = fault or f"{name} is off by {error:.1e} {where}, over the {tolerance:.1e} allowed"
        layer = "" if parity.first_bad_layer is None else f" It starts at layer {parity.first_bad_layer}."
        return Finding("mismatch", f"{cause}.{layer}", parity, words)


class _Words:
    """Answers in words, until a batch has none."""

    def __init__(self, judge: OutputJudge) -> None:
        self._subject, self._batches = judge.subject, judge.batches
        self.so_far: list[str] | None = [] if judge.workload else None

    def add(self, index: int, outputs: Outputs) -> None:
        if self.so_far is not None and (more := in_words(self._subject, self._batches[index], outputs)) is not None:
            self.so_far += more
        else:
            self.so_far = None
