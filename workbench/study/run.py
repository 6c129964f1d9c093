"""One comparison, step by step: the baseline, each variant's parity, timing in rounds, a budget, and profiles."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

from workbench.errors import explain
from workbench.measure import environment, timing
from workbench.measure.answers import Scorer, changes
from workbench.measure.findings import Finding, Parity, Score
from workbench.measure.intervals import FEWEST_ROUNDS
from workbench.measure.noise import Noise
from workbench.measure.parity import Hearing, OutputJudge
from workbench.measure.timing import Lane, race
from workbench.models.batches import copied, padding_share, rows_in, size_of, sorted_by_length
from workbench.models.devices import dtype_name
from workbench.models.inputs import prepare
from workbench.models.loading import Subject
from workbench.models.sampling import Sample, sample_size
from workbench.models.workload import Batch
from workbench.optimizations.base import Optimization, Variant, torch_variant
from workbench.study import code
from workbench.study.budget import serve
from workbench.study.entry import Checked, Entry
from workbench.study.recheck import recheck
from workbench.study.report import BASELINE, InputSummary, Report, Result
from workbench.study.room import Plan
from workbench.study.trial import (
    Judge,
    Stopped,
    blaming_the_inputs,
    failure,
    judge_for,
    untouched,
    with_times,
)

ROUND_MS = 3000  # of the baseline; where the inputs take longer, a round times evenly spaced batches
FEWEST_TIMED_BATCHES = 4  # so that sorting by length has something to sort
LONG_S = 120  # a run that may take longer says so first
WARM_MS = 1000  # on a CPU, the pass that checked parity is warm-up enough if it took longer than this


@dataclass(frozen=True)
class Progress:
    message: str
    fraction: float
    report: Report | None
    is_estimate: bool = False  # told once, before the bulk of a run that is sampled or long


@dataclass(frozen=True)
class Settings:
    batch_size: int
    max_length: int | None
    generate: Mapping[str, Any] | None
    threads: int | None
    budget_ms: float | None
    sample: Sample


class Study:
    def __init__(
        self,
        subject: Subject,
        chosen: Mapping[str, Optimization],
        inputs: Any,
        settings: Settings,
        room: Plan,
        watch: Callable[[Progress], None],
        pause: Callable[[], None],
    ) -> None:
        subject, decoding = untouched(subject, settings.generate)
        self._subject, self._decoding, self._chosen, self._settings = subject, decoding, chosen, settings
        self._room, self._watch, self._pause, self._noise = room, watch, pause, Noise()
        new_tokens = decoding.settings.get("max_new_tokens", 0) if decoding else 0
        most = sample_size(settings.sample, subject.task, 100 * settings.batch_size if settings.budget_ms else 0)
        self._workload = workload = prepare(subject, inputs, settings.batch_size, settings.max_length, new_tokens, most)
        self._notes = [*subject.notes, *workload.notes, *room.notes]
        if decoding:
            workload.batches = [decoding.prompted(subject.model, batch) for batch in workload.batches]
        labels = getattr(inputs, "labels", None) if isinstance(inputs, list) else None
        self._scorer = None if labels is None else Scorer(subject, workload, labels)

        count, batches, generate = len(workload.labels), workload.batches, decoding.asked or None if decoding else None
        size, given = min(settings.batch_size, count), workload.given if len(workload.sample) < workload.given else None
        asked = {name: value for name, value in vars(replace(settings, generate=generate)).items() if value != "auto"}
        self._blank = Report(
            model=subject.name,
            task=subject.task.name,
            device=str(subject.device),
            dtype=dtype_name(subject.dtype),
            hardware=environment.hardware(subject.device),
            versions=environment.versions(),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            inputs=InputSummary(
                workload.source, count, len(batches), size, padding_share(batches), workload.truncated, given
            ),
            generate=generate,
            results=(),
            budget_ms=settings.budget_ms,
            code=code.repeating(subject, chosen, inputs, asked),
        )
        self._baseline = Entry(Result(BASELINE, "match", "The untouched model.", parity=Parity(max_abs=0.0)))
        self._sorted: Entry | None = None
        self._variants: list[Entry] = []
        self._timed = list(range(len(batches)))  # which batches a round takes
        self._estimate, self._unchecked, self._noisy = "", 0, ""
        self._stage = 0, 1  # which group of variants is running, of how many

    def run(self) -> Report:
        names = list(self._chosen)
        groups = [[name] for name in names] if self._room.one_at_a_time else [names]
        with suppress(Stopped):
            self._watch(Progress("Running the untouched model", 0.05, None))
            judge = self._run_baseline()
            for index, group in enumerate(groups):
                self._stage = index, len(groups)
                self._run_group(group, judge)
            return self._report(complete=True)
        self._notes.append("The run was stopped early.")
        return self._report(complete=False)

    def _run_group(self, names: list[str], judge: Judge) -> None:
        self._make_room()
        for index, name in enumerate(names):
            self._tell(f"Building and checking {name}", 0.1 + 0.25 * index / len(names))
            self._variants.append(self._run_variant(name, judge))
        if isinstance(judge, OutputJudge):
            self._check_later_batches(judge)
        self._tell("Timing", 0.45)
        if not self._stage[0]:
            self._add_sorted_baseline()
        lanes = [entry.lane for entry in (self._baseline, self._sorted, *self._variants) if entry and entry.lane]
        span = 0.25 if self._settings.budget_ms else 0.5
        for number, share in enumerate(self._noise.during(race(lanes, self._subject.device, pause=self._pause)), 1):
            self._tell(f"Timing: round {number} done", 0.45 + span * share)
        self._noisy = self._noisy or self._noise.note(*(lane.wall_ms for lane in lanes)) or ""
        if self._settings.budget_ms:
            self._hold_to_budget(self._settings.budget_ms)
        self._tell("Checking once more", 0.95)
        recheck(self._subject, self._workload, self._timed, self._decoding, self._running(), self._pause)
        self._tell("Profiling", 0.97)
        for entry in self._running():
            self._pause()
            try:
                entry.profile(max(self._workload.batches, key=size_of), self._subject.device)
            except Exception as error:  # as when the user's own profiler is on
                self._notes.append(f"{entry.result.name} could not be profiled. {explain(error)}")

    def _hold_to_budget(self, budget_ms: float) -> None:
        if not self._workload.is_raw and not self._stage[0]:
            self._notes.append("The inputs came as tensors, so the budget does not count preparing them.")
        size, entries = self._settings.batch_size, self._running()
        for share in serve(self._subject, self._workload, self._decoding, size, entries, budget_ms, self._pause):
            self._tell("Timing each distinct batch once, for the budget", 0.7 + 0.25 * share)

    def _make_room(self) -> None:
        """Keep the figures of the variants that have run, and let go of their models."""
        if self._variants and (lane := self._baseline.lane):
            for entry in filter(None, (self._sorted, *self._variants)):
                entry.end(self._with_times(entry))
            self._baseline = replace(
                self._baseline, result=self._with_times(self._baseline), lane=Lane(lane.calls, lane.repeats)
            )
            environment.free_memory()

    def _run_baseline(self) -> Judge:
        subject, batches = self._subject, self._workload.batches
        variant = torch_variant(subject.model, self._decoding, str)
        checked = Checked(variant.run, subject.device, self._pause)

        def baseline(batch: Batch) -> Any:
            output = checked(batch)
            if len(checked.times) == min(2, len(batches)):  # the first call may be a slow one
                self._foresee(checked.times[-1], batch)
            return output

        judge = judge_for(subject, self._workload, self._decoding, baseline)
        fitting = max(FEWEST_TIMED_BATCHES, int(ROUND_MS / statistics.median(checked.times)))
        if fitting < len(batches):
            self._timed = ((np.arange(fitting) + 0.5) * len(batches) / fitting).astype(int).tolist()
            self._notes.append(f"Parity covers all {len(batches)} batches, and timing {fitting} evenly spaced ones.")
        if self._scorer and judge.answers is None:
            self._notes.append("The labels are not scored: the model has no tokenizer to put its answers in words.")
        self._unchecked = len(judge.later) if isinstance(judge, OutputJudge) else 0
        ran = f"It runs as transformers does, with {subject.model.config._attn_implementation} attention."
        self._baseline = self._entered(
            replace(self._baseline.result, ran=ran, score=self._score(judge.answers)), variant, checked
        )
        return judge

    def _foresee(self, batch_ms: float, batch: Batch) -> None:
        """A variant is taken to cost what the baseline does, so this errs on the long side."""
        batches, inputs, runs = self._workload.batches, self._blank.inputs, 1 + len(self._chosen)
        whole_s = batch_ms / 1e3 * sum(map(size_of, batches)) / size_of(batch)
        round_s = whole_s * min(1, FEWEST_TIMED_BATCHES / len(batches))
        seconds = runs * (whole_s + round_s) + max(timing.BUDGET_S, FEWEST_ROUNDS * runs * round_s)
        if inputs.given or seconds > LONG_S:
            self._estimate = f"up to about {math.ceil(seconds / 60):,} min"
            count = (
                f"{len(self._workload.sample):,} of {inputs.given:,}" if inputs.given else f"{self._workload.given:,}"
            )
            self._watch(Progress(f"Checking {count} inputs will take {self._estimate}.", 0.05, None, True))

    def _run_variant(self, name: str, judge: Judge) -> Entry:
        subject, optimization = self._subject, self._chosen[name]
        self._pause()
        if not (support := optimization.support(subject.model.config, subject.task)) or name in self._room.refused:
            return Entry(Result(name, "unsupported", self._room.refused.get(name, support.reason)))
        try:
            start = time.perf_counter()
            variant = optimization.build(subject, self._decoding)
            result = Result(name, "match", "", conversion_s=time.perf_counter() - start, file=variant.file)
            checked, hearing = Checked(variant.run, subject.device, self._pause), None
            if isinstance(judge, OutputJudge):
                hearing = judge.open(checked, variant.hidden_states, variant.lossy)
            finding = hearing.finding() if hearing else judge.judge(checked, None, variant.lossy)
            result = replace(_as_it_ran(result, variant), code=code.applying(optimization, subject, self._decoding))
            return replace(self._entered(self._with_finding(result, finding, judge), variant, checked), hearing=hearing)
        except Exception as error:
            return Entry(failure(name, error))

    def _check_later_batches(self, judge: OutputJudge) -> None:
        """Every variant takes each batch in turn, so the original runs it once, and its outputs are not kept."""

        def each(step: Callable[[Entry, Hearing, Variant], None]) -> None:
            for entry in self._variants:
                try:
                    if entry.hearing and entry.variant:
                        step(entry, entry.hearing, entry.variant)
                except Exception as error:
                    entry.end(failure(entry.result.name, error))

        def conclude(entry: Entry, hearing: Hearing, variant: Variant) -> None:
            entry.result = _as_it_ran(self._with_finding(entry.result, hearing.finding(), judge), variant)

        later = judge.later
        self._unchecked = len(later)
        for index in later:
            self._tell(f"Checking batch {index + 1} of {later.stop}", 0.35 + 0.1 * index / later.stop)
            with blaming_the_inputs():
                judge.advance(index)
            each(lambda entry, hearing, variant: hearing.take(index))  # noqa: B023
        if later:
            self._baseline.result = replace(self._baseline.result, score=self._score(judge.answers))
            each(conclude)
        self._unchecked = 0

    def _with_finding(self, result: Result, finding: Finding, judge: Judge) -> Result:
        parity = finding.parity
        if finding.answers and judge.answers and not self._decoding:  # a generator's texts are listed anyway
            parity = replace(parity, changed=changes(self._workload, judge.answers, finding.answers))
        score = self._score(finding.answers, self._baseline.result.score)
        return replace(result, status=finding.status, reason=finding.reason, parity=parity, score=score)

    def _score(self, answers: list[str] | None, baseline: Score | None = None) -> Score | None:
        is_whole = answers and len(answers) == len(self._workload.labels)
        return self._scorer.score(answers, baseline) if self._scorer and answers and is_whole else None

    def _entered(self, result: Result, variant: Variant, checked: Checked) -> Entry:
        """Give a checked variant its lane, and a first estimate of its time."""
        batches, times = self._workload.batches, checked.times
        lane = Lane([partial(variant.run, copied(batches[index])) for index in self._timed])
        if self._subject.device.type == "cpu" and min(times) > WARM_MS:
            estimate = statistics.mean(times)
        else:
            estimate = lane.warm_up(self._subject.device, self._pause)
        peak = None if variant.profile else checked.peak_bytes or None  # torch cannot see another runtime's memory
        return Entry(replace(result, first_call_ms=times[0], latency_ms=estimate, peak_bytes=peak), lane, variant)

    def _add_sorted_baseline(self) -> None:
        batches = None if self._decoding else sorted_by_length([self._workload.batches[i] for i in self._timed])
        if batches:
            reason = (
                f"The untouched model on the same inputs sorted by length, at {padding_share(batches):.0%} padding."
            )
            lane = Lane([partial(self._subject.model, **batch) for batch in batches])
            result = Result(
                "sorted baseline", "match", reason, latency_ms=lane.warm_up(self._subject.device, self._pause)
            )
            self._sorted = Entry(result, lane)

    def _running(self) -> list[Entry]:
        return [entry for entry in (self._baseline, *self._variants) if entry.lane and not entry.lane.error]

    def _tell(self, message: str, fraction: float) -> None:
        (done, count), estimate = self._stage, f" ({self._estimate} in all)" if self._estimate else ""
        self._watch(Progress(message + estimate, (done + fraction) / count, self._report(complete=False)))

    def _with_times(self, entry: Entry) -> Result:
        rows = statistics.mean(rows_in(self._workload.batches[index]) for index in self._timed)
        return with_times(entry.result, entry.lane, self._baseline.lane, rows)

    def _report(self, complete: bool) -> Report:
        notes, total = [*self._notes, *filter(None, [self._noisy])], len(self._workload.batches)
        if self._unchecked:
            notes = [note for note in notes if not note.startswith("Parity covers all")]
            notes.append(f"So far, parity covers only the first {total - self._unchecked} of {total} batches.")
        return replace(
            self._blank,
            results=tuple(map(self._with_times, (self._baseline, *self._variants))),
            sorted_baseline=self._with_times(self._sorted) if self._sorted else None,
            notes=tuple(notes),
            complete=complete,
            noisy=bool(self._noisy),
        )


def _as_it_ran(result: Result, variant: Variant) -> Result:
    return replace(result, ran=variant.describe(), detoured=variant.detoured())
