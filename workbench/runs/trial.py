"""The steps that `compare` and `optimize` are made of, and the report that grows with them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from workbench.data.batches import copied, padding_share, size_of
from workbench.errors import explain
from workbench.measure import environment, timing
from workbench.measure.timing.profile import torch_profile
from workbench.models.devices import dtype_name
from workbench.records import InputSummary, Objective
from workbench.report.api import Report
from workbench.runs.bulk import BulkTimes
from workbench.runs.fingerprint import fingerprint
from workbench.runs.measurement import Builders, CheckCancelled
from workbench.runs.memory import MemoryPlan
from workbench.runs.model_measurement import FEWEST_TIMED_BATCHES, ModelMeasurement
from workbench.runs.work import Progress, Watch, Work
from workbench.stats import FEWEST_ROUNDS
from workbench.tasks import Batch
from workbench.units import counted

LONG_S = 120  # a run that may take longer says so first


class Trial:
    """Some variants against the original, on one workload. `watch` is told of each step, with the report so far."""

    def __init__(
        self,
        work: Work,
        builders: Builders,
        plan: MemoryPlan,
        watch: Watch,
        check_cancelled: CheckCancelled,
        code: str,
        objective: Objective | None = None,
    ) -> None:
        self.builders, self._watch = builders, watch
        self._blank = replace(_blank_report(work, plan), code=code, objective=objective)
        self.notes = list(self._blank.notes)
        self.measurement = ModelMeasurement(work.original, work.workload, check_cancelled, work.settings.max_drop)
        self.measurement.on_step, self.measurement.on_first_calls = self._measuring, self._estimate
        self.bulk = BulkTimes(self.measurement)
        self._group, self._time_in_all = 0, ""
        self._begins = self.done = 0.0  # shares of the whole run: where this trial's steps begin, and the latest told

    def begin_at(self, fraction: float) -> None:
        """The steps that follow share what is left of the run's progress after `fraction`."""
        self._begins = self.done = fraction

    def start(self) -> None:
        def tell(share: float) -> None:
            self._watch(Progress("Running the original", self._advance(0.05 + 0.05 * share), None))

        tell(0.0)
        self.measurement.start(self.measurement.original.baseline(), tell)

    def groups(self) -> Iterator[Builders]:
        """All the variants together; or if memory is short, one at a time, each freed before the next."""
        groups = [self.builders] if self._blank.interleaved else [{n: build} for n, build in self.builders.items()]
        for self._group, group in enumerate(groups):
            if self._group:
                self.measurement.release()
            yield group

    def profile(self) -> None:
        self.tell("Profiling", 0.97)
        self.notes += _profile(self.measurement)

    def finished(self) -> Report:
        return replace(self._so_far(), complete=True)

    def stopped(self) -> Report:
        return replace(self._so_far("The run was stopped early."), stopped=True)

    def tell(self, message: str, fraction: float) -> None:
        self._watch(Progress(message + self._time_in_all, self._advance(fraction), self._so_far()))

    def _advance(self, fraction: float) -> float:
        """From a share of this group's steps to one of the whole run, which never falls."""
        groups = 1 if self._blank.interleaved else max(1, len(self.builders))
        self.done = max(self.done, self._begins + (1 - self._begins) * (self._group + fraction) / groups)
        return self.done

    def _so_far(self, *more_notes: str) -> Report:
        measurement, noise, objective = self.measurement, self.measurement.noise(), self._blank.objective
        lossy = tuple(candidate.result.name for candidate in measurement.candidates if candidate.is_lossy)
        return replace(
            self._blank,
            objective=objective and replace(objective, lossy=lossy),
            results=self.bulk.added_to(measurement.results()),
            sorted_baseline=self.bulk.baseline(),
            stable_dtype=measurement.stable_dtype,
            chance=measurement.grader.chance,
            notes=(*self.notes, *measurement.notes, *more_notes, *noise.notes),
            noisy=noise.noisy,
            starved=noise.starved,
        )

    def _measuring(self, message: str, share: float) -> None:
        self.tell(message, 0.1 + share * (0.6 if self._blank.budget_ms else 0.85))

    def _estimate(self, batch_ms: float, batch: Batch) -> None:
        """A variant is taken to cost what the original does, so this errs on the long side."""
        workload, runs = self.measurement.workload, 1 + len(self.builders)
        whole_s = batch_ms / 1e3 * sum(map(size_of, workload.batches)) / size_of(batch)
        round_s = whole_s * min(1, FEWEST_TIMED_BATCHES / len(workload.batches))
        seconds = runs * (whole_s + round_s) + max(timing.BUDGET_S, FEWEST_ROUNDS * runs * round_s)
        if (is_sample := self._blank.inputs.given) or seconds > LONG_S:
            time = f"up to about {math.ceil(seconds / 60):,} min"
            count = f"{len(workload.sample):,} of " if is_sample else ""
            self._time_in_all = f" ({time} in all)"
            message = f"Checking {count}{counted(workload.given, 'input')} will take {time}."
            self._watch(Progress(message, self.done, None, True))


def _profile(measurement: ModelMeasurement) -> Iterator[str]:
    """Profile each variant on the largest batch. Yields a note for any that cannot be."""
    batch = max(measurement.batches, key=size_of)
    for candidate, variant in measurement.running.items():
        measurement.check_cancelled()
        call = partial(variant.run, copied(batch))
        try:
            found = variant.profile(batch) if variant.profile else torch_profile(call, measurement.device)
        except (Exception, SystemExit) as error:  # as when the user's own profiler is on
            yield f"{candidate.result.name} could not be profiled. {explain(error)}"
            continue
        peak = candidate.result.costs.peak_bytes or found.peak_bytes
        candidate.update(operators=found.operators, product_share=found.product_share, peak_bytes=peak)


def _blank_report(work: Work, plan: MemoryPlan) -> Report:
    """All that is known before anything runs."""
    subject, workload, settings = work.original.subject, work.workload, work.settings
    batches, count = workload.batches, len(workload.display_names)
    size, given = min(settings.batch_size, count), workload.given if len(workload.sample) < workload.given else None
    inputs = InputSummary(
        workload.source, count, len(batches), size, padding_share(batches), workload.truncated, given, settings.sort
    )
    return Report(
        model=subject.name,
        task=subject.task.name,
        device=str(subject.device),
        dtype=dtype_name(subject.dtype),
        hardware=environment.hardware(subject.device),
        versions=environment.versions(),
        created=environment.now(),
        inputs=inputs,
        generate=work.asked["generate"],
        results=(),
        notes=(*subject.notes, *workload.notes, *plan.notes),
        complete=False,
        budget_ms=settings.budget_ms,
        interleaved=not plan.one_at_a_time,
        fingerprint=fingerprint(subject, workload, work.asked),
    )
