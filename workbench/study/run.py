"""One comparison, step by step: the baseline, each variant's parity, timing in rounds, a budget, and profiles."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.errors import explain
from workbench.measure import environment
from workbench.measure.answers import Scorer, changes
from workbench.measure.findings import Parity
from workbench.measure.parity import Run
from workbench.measure.profile import torch_profile
from workbench.measure.tail import against_budget
from workbench.measure.timing import Lane, race, timed
from workbench.models.devices import dtype_name
from workbench.models.inputs import Batch, copied, padding_share, prepare, rows_in, sorted_by_length
from workbench.models.loading import Subject
from workbench.optimizations.base import Optimization, Variant, torch_variant
from workbench.study import code
from workbench.study.budget import serve
from workbench.study.report import BASELINE, InputSummary, Report, Result
from workbench.study.trial import Judge, Stopped, failure, judge_for, pause_for, untouched, with_times

ROUND_MS = 3000  # of the baseline; where the inputs take longer, a round times evenly spaced batches
FEWEST_TIMED_BATCHES = 4  # so that sorting by length has something to sort
WARM_MS = 1000  # on a CPU, the pass that checked parity is warm-up enough if it took longer than this


@dataclass(frozen=True)
class Progress:
    message: str
    fraction: float
    report: Report | None


@dataclass(frozen=True)
class Settings:
    batch_size: int
    max_length: int | None
    generate: Mapping[str, Any] | None
    threads: int | None
    budget_ms: float | None


@dataclass
class _Entry:
    result: Result
    lane: Lane | None = None
    variant: Variant | None = None


class _Pass:
    """The calls that check parity, with their times, and on CUDA the most memory that one took."""

    def __init__(self, run: Run, device: torch.device, pause: Callable[[], None]) -> None:
        self._run, self._device, self._pause = run, device, pause
        self.times: list[float] = []
        self.peak_bytes = 0

    def __call__(self, batch: Batch) -> Any:
        self._pause()
        call, on_gpu, before = partial(self._run, copied(batch)), self._device.type == "cuda", 0
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
            before = torch.cuda.memory_allocated(self._device)
        output, wall_ms, _ = timed(call, self._device)
        if on_gpu:  # here, since a CUDA graph takes its memory on the first call only
            self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated(self._device) - before)
        self.times.append(wall_ms)
        return output


class Study:
    def __init__(
        self,
        subject: Subject,
        chosen: Mapping[str, Optimization],
        inputs: Any,
        settings: Settings,
        watch: Callable[[Progress], None],
        stop: threading.Event,
    ) -> None:
        subject, decoding = untouched(subject, settings.generate)
        self._subject, self._decoding, self._chosen, self._settings = subject, decoding, chosen, settings
        self._watch, self._pause = watch, pause_for(stop)
        new_tokens = decoding.settings.get("max_new_tokens", 0) if decoding else 0
        self._workload = workload = prepare(subject, inputs, settings.batch_size, settings.max_length, new_tokens)
        self._notes = [*subject.notes, *workload.notes]
        if decoding:
            workload.batches = [decoding.prompted(subject.model, batch) for batch in workload.batches]
        labels = getattr(inputs, "labels", None) if isinstance(inputs, list) else None
        self._scorer = None if labels is None else Scorer(subject, workload, labels)

        count, batches, generate = len(workload.labels), workload.batches, decoding.asked or None if decoding else None
        size = min(settings.batch_size, count)
        self._blank = Report(
            model=subject.name,
            task=subject.task.name,
            device=str(subject.device),
            dtype=dtype_name(subject.dtype),
            hardware=environment.hardware(subject.device),
            versions=environment.versions(),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            inputs=InputSummary(workload.source, count, len(batches), size, padding_share(batches), workload.truncated),
            generate=generate,
            results=(),
            budget_ms=settings.budget_ms,
            code=code.repeating(subject, chosen, inputs, vars(replace(settings, generate=generate))),
        )
        self._baseline = _Entry(Result(BASELINE, "match", "The untouched model.", parity=Parity(max_abs=0.0)))
        self._sorted: _Entry | None = None
        self._variants: list[_Entry] = []
        self._timed = list(range(len(batches)))  # which batches a round takes

    def run(self) -> Report:
        with suppress(Stopped):
            self._watch(Progress("Running the untouched model", 0.05, None))
            judge = self._run_baseline()
            for index, (name, optimization) in enumerate(self._chosen.items()):
                self._tell(f"Building and checking {name}", 0.15 + 0.3 * index / len(self._chosen))
                self._variants.append(self._run_variant(name, optimization, judge))
            self._tell("Timing", 0.45)
            self._add_sorted_baseline()
            lanes = [entry.lane for entry in (self._baseline, self._sorted, *self._variants) if entry and entry.lane]
            span = 0.25 if self._settings.budget_ms else 0.5
            for number, share in enumerate(race(lanes, self._subject.device, pause=self._pause), 1):
                self._tell(f"Timing: round {number} done", 0.45 + span * share)
            if self._settings.budget_ms:
                self._hold_to_budget(self._settings.budget_ms)
            self._profile()
            return self._report(complete=True)
        self._notes.append("The run was stopped early.")
        return self._report(complete=False)

    def _run_baseline(self) -> Judge:
        subject, batches = self._subject, self._workload.batches
        variant = torch_variant(subject.model, self._decoding, str)
        checked = _Pass(variant.run, subject.device, self._pause)
        judge = judge_for(subject, self._workload, self._decoding, checked)

        fitting = max(FEWEST_TIMED_BATCHES, int(ROUND_MS / statistics.median(checked.times)))
        if fitting < len(batches):
            self._timed = ((np.arange(fitting) + 0.5) * len(batches) / fitting).astype(int).tolist()
            self._notes.append(f"Parity covers all {len(batches)} batches, and timing {fitting} evenly spaced ones.")
        if self._scorer and judge.answers is None:
            self._notes.append("The labels are not scored: the model has no tokenizer to put its answers in words.")
        result = replace(
            self._baseline.result,
            ran=f"It runs as transformers does, with {subject.model.config._attn_implementation} attention.",
            score=self._scorer.score(judge.answers) if self._scorer and judge.answers else None,
        )
        self._baseline = self._entered(result, variant, checked)
        return judge

    def _run_variant(self, name: str, optimization: Optimization, judge: Judge) -> _Entry:
        subject = self._subject
        self._pause()
        if not (support := optimization.support(subject.model.config, subject.task)):
            return _Entry(Result(name, "unsupported", support.reason))
        try:
            start = time.perf_counter()
            variant = optimization.build(subject, self._decoding)
            conversion_s = time.perf_counter() - start
            checked = _Pass(variant.run, subject.device, self._pause)
            finding = judge.judge(checked, variant.hidden_states, variant.lossy)
            parity, score = finding.parity, None
            if finding.answers and judge.answers:
                if not self._decoding:  # a generator's texts are all listed
                    parity = replace(parity, changed=changes(self._workload, judge.answers, finding.answers))
                score = self._scorer.score(finding.answers, self._baseline.result.score) if self._scorer else None
            result = Result(
                name,
                finding.status,
                finding.reason,
                variant.describe(),
                conversion_s=conversion_s,
                parity=parity,
                file=variant.file,
                score=score,
                code=code.applying(optimization, subject, self._decoding),
            )
            return self._entered(result, variant, checked)
        except Exception as error:
            return _Entry(failure(name, error))

    def _entered(self, result: Result, variant: Variant, checked: _Pass) -> _Entry:
        """Give a checked variant its lane, and a first estimate of its time."""
        batches, times = self._workload.batches, checked.times
        lane = Lane([partial(variant.run, copied(batches[index])) for index in self._timed])
        if self._subject.device.type == "cpu" and len(times) == len(batches) and min(times) > WARM_MS:
            estimate = statistics.mean(times[index] for index in self._timed)
        else:
            estimate = lane.warm_up(self._subject.device, self._pause)
        peak = None if variant.profile else checked.peak_bytes or None  # torch cannot see another runtime's memory
        return _Entry(replace(result, first_call_ms=times[0], latency_ms=estimate, peak_bytes=peak), lane, variant)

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
            self._sorted = _Entry(result, lane)

    def _running(self) -> list[tuple[_Entry, Variant, Lane]]:
        entries = (self._baseline, *self._variants)
        return [(e, e.variant, e.lane) for e in entries if e.variant and e.lane and not e.lane.error]

    def _hold_to_budget(self, budget_ms: float) -> None:
        def guarded(run: Run, lane: Lane, batch: Batch) -> None:
            try:
                run(batch)
            except Exception as error:
                lane.error = error

        running, size = self._running(), self._settings.batch_size
        runs = {entry.result.name: partial(guarded, variant.run, lane) for entry, variant, lane in running}
        if not self._workload.is_raw:
            self._notes.append("The inputs came as tensors, so the budget does not count preparing them.")
        for entry, _, _ in running:
            entry.result = replace(entry.result, budget=against_budget([], budget_ms))
        for share, samples in serve(self._subject, self._workload, self._decoding, size, runs, budget_ms, self._pause):
            for entry, _, _ in running:
                entry.result = replace(entry.result, budget=against_budget(samples[entry.result.name], budget_ms))
            self._tell("Timing each distinct batch once, for the budget", 0.7 + 0.25 * share)

    def _profile(self) -> None:
        largest = max(self._workload.batches, key=lambda batch: sum(value.numel() for value in batch.values()))
        self._tell("Profiling", 0.95)
        for entry, variant, _ in self._running():
            self._pause()
            try:
                call = partial(variant.run, copied(largest))
                found = variant.profile(largest) if variant.profile else torch_profile(call, self._subject.device)
            except Exception as error:  # as when the user's own profiler is on
                self._notes.append(f"{entry.result.name} could not be profiled. {explain(error)}")
                continue
            entry.result = replace(
                entry.result,
                operators=found.operators,
                product_share=found.product_share,
                peak_bytes=entry.result.peak_bytes or found.peak_bytes,
            )

    def _tell(self, message: str, fraction: float) -> None:
        self._watch(Progress(message, fraction, self._report(complete=False)))

    def _report(self, complete: bool) -> Report:
        rows = statistics.mean(rows_in(self._workload.batches[index]) for index in self._timed)

        def timed_result(entry: _Entry) -> Result:
            return with_times(entry.result, entry.lane, self._baseline.lane, rows)

        return replace(
            self._blank,
            results=tuple(map(timed_result, (self._baseline, *self._variants))),
            sorted_baseline=timed_result(self._sorted) if self._sorted else None,
            notes=tuple(self._notes),
            complete=complete,
        )
