"""The steps of `optimize`: drop clear losers, check until quality is decided, and time until the race is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from workbench.data.batches import Workload
from workbench.data.inputs import Sample
from workbench.measure import timing
from workbench.models.loading import Subject
from workbench.optimizations.base import Optimization
from workbench.records import Objective, Result
from workbench.report.api import Report
from workbench.runs import snippets
from workbench.runs.measurement import Builders, Cancelled, CheckCancelled, Measurement
from workbench.runs.memory import MemoryPlan
from workbench.runs.model_measurement import FEWEST_TIMED_BATCHES, Original
from workbench.runs.screening import CLEARLY_SLOWER, screen
from workbench.runs.shelf import Shelf
from workbench.runs.trial import Trial
from workbench.runs.work import Settings, Watch, Work
from workbench.tasks import Task

FIRST_TEXTS, FIRST_OTHERS = 256, 32  # inputs in the first sample; the second is for audio, images and generation
LEAST_GROWTH, MOST_GROWTH = 2, 8  # of the sample. Each look is one more chance of a lucky answer, so there are few.
MOST_CHECKING_S = 300  # that checking one larger sample may be expected to take
ROUNDS_SHARE, RACE_SHARE = 0.4, 2  # of a comparison's time: for rounds of all variants, then of those still in the race


@dataclass(frozen=True)
class Selection:
    chosen: Mapping[str, Optimization]
    inputs: Any
    settings: Settings
    goal: str
    watch: Watch
    check_cancelled: CheckCancelled
    shelf: Shelf  # it gets each variant that passed and did not win
    is_listed: bool = False  # whether the user named the variants, and so wants each of them checked
    only_checks: bool = False  # if so it times nothing, and every variant that passed goes to the shelf

    def __call__(self, subject: Subject, plan: MemoryPlan) -> tuple[Report, Subject, Any]:
        """The report, the original, and the model that won."""
        original, dropped = Original.of(subject, self.settings.generate), list[str]()
        trial = self._trial(original, first_sample(subject.task, self.settings.sample), plan)
        builders = trial.builders
        try:
            trial.start()
            if not (plan.one_at_a_time or self.is_listed):
                trial.builders, dropped = screen(trial.measurement, builders, partial(_tell_of_screening, trial))
                trial.begin_at(trial.done)
            while larger := self._measure(trial, plan):
                trial.tell(f"Checking {larger:,} inputs, since fewer cannot show whether the quality is kept", 0.1)
                trial = self._trial(original, larger, plan, earlier=trial)
                trial.start()
        except Cancelled:
            report = trial.stopped()
        else:
            report = trial.finished()
        report, best = replace(report, notes=(*report.notes, *dropped)), report.winner
        if not (report.stopped or plan.one_at_a_time):
            self._shelve(trial, but=best.name if best else None)
        if not best:
            return report, original.subject, original.subject.model
        variant = next(each.variant for each in trial.measurement.candidates if each.result.name == best.name)
        if not variant and best.name in self.shelf:  # it was freed to save memory
            trial.measurement.release()
            return report, original.subject, self.shelf.take(best.name, original.subject.model)
        variant = variant or builders[best.name]().variant
        return report, original.subject, variant and variant.model

    def _shelve(self, trial: Trial, but: str | None = None) -> None:
        for candidate, variant in list(trial.measurement.running.items())[1:]:
            if candidate.result.kept_parity and candidate.result.name != but:
                self.shelf.keep(candidate.result.name, variant.model)

    def _trial(self, original: Original, sample: Any, plan: MemoryPlan, earlier: Trial | None = None) -> Trial:
        """After an `earlier` trial, it takes the same variants, and does not build again those that are still held."""
        work = Work.prepare(original, self.inputs, settings := replace(self.settings, sample=sample))
        # A few inputs go into smaller batches, so that sorting removes their padding, as it would a large job's.
        if (size := max(4, len(work.workload.sample) // FEWEST_TIMED_BATCHES)) < work.settings.batch_size:
            work = Work.prepare(original, self.inputs, replace(settings, batch_size=size))
        builders: Builders = work.original.builders(self.chosen, plan.refused)
        if earlier:
            held = {c.result.name: c.anew for c in earlier.measurement.running}
            builders = {name: held.get(name, builders[name]) for name in earlier.builders}
        asked = work.asked | {"sample": self.settings.sample}
        asked |= {"optimizations": list(self.chosen)} if self.is_listed else {}
        code = snippets.optimizing(original.subject, self.goal, self.inputs, asked)
        objective = Objective(self.goal, self.settings.max_drop)
        trial = Trial(work, builders, plan, self.watch, self.check_cancelled, code, objective)
        trial.begin_at(earlier.done if earlier else 0.0)
        return trial

    def _measure(self, trial: Trial, plan: MemoryPlan) -> int | None:
        """It ends early, with the size of a larger sample, if this one leaves a variant's quality in doubt."""
        measurement, workload = trial.measurement, trial.measurement.workload
        for group in trial.groups():
            measurement.check(group)
            results = [candidate.result for candidate in measurement.running]
            may_grow = self.settings.max_drop and self.settings.sample == "auto"
            if may_grow and (larger := larger_sample(workload, results, len(workload.batches))):
                return larger
            if not self.only_checks:
                trial.notes += time_and_race(measurement, self.settings.max_drop, RACE_SHARE)
            measurement.recheck()
            if not self.only_checks:
                trial.profile()
            if plan.one_at_a_time:  # the next group frees this one
                self._shelve(trial)
        return None


def first_sample(task: Task, sample: Sample) -> Sample:
    return sample if sample != "auto" else FIRST_TEXTS if task.takes_text and not task.generates else FIRST_OTHERS


def time_and_race(measurement: Measurement, max_drop: float | None, race_share: float) -> list[str]:
    """Rounds of all the variants, and then of those that may win. Returns a note if the race stays undecided."""
    measurement.time(ROUNDS_SHARE * timing.BUDGET_S, before_race=True)
    passed = [each for each in list(measurement.running)[1:] if each.result.kept_parity]
    allowed = [each for each in passed if not (each.result.is_unproved or (each.is_lossy and not max_drop))]
    is_decided = measurement.race(allowed, seconds := race_share * timing.BUDGET_S) or not seconds
    return [] if is_decided else [f"{seconds:.0f} s of further rounds did not tell the fastest variants apart."]


def _tell_of_screening(trial: Trial, message: str, share: float) -> None:
    trial.tell(message, 0.1 + 0.3 * share)


def larger_sample(workload: Workload, results: Sequence[Result], calls: float) -> int | None:
    """None if no variant that could win is in doubt, or if more inputs cannot be had or would take too long.

    `calls` is how many timed calls the present sample amounts to.
    """
    times_ms = {result.name: result.timing.latency_ms or 0 for result in results}
    best_ms = min(times_ms[each.name] or math.inf for each in results if each.kept_parity and not each.is_unproved)
    growths = [
        quality.needed / max(1, quality.count)
        for result in results
        if (quality := result.quality) and quality.needed and quality.needed > quality.count
        if (result.kept_parity or not quality.is_within) and times_ms[result.name] < CLEARLY_SLOWER * best_ms
    ]
    size, seconds = len(workload.sample), sum(times_ms.values()) * calls / 1e3
    if not growths or size == workload.given:
        return None
    growth = min(max(LEAST_GROWTH, min(growths)), MOST_GROWTH, MOST_CHECKING_S / seconds)
    larger = min(workload.given, math.ceil(size * growth))
    return larger if larger == workload.given or growth >= LEAST_GROWTH else None
