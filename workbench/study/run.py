"""One comparison, step by step: the baseline, then each variant's parity, then timing in rounds."""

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

from workbench.errors import BadArgument, Unsupported, WorkbenchError, explain
from workbench.measure import environment
from workbench.measure.findings import Parity
from workbench.measure.intervals import median_interval, speedup
from workbench.measure.parity import OutputJudge, Run
from workbench.measure.timing import Lane, race, timed
from workbench.measure.tokens import TokenJudge
from workbench.models.devices import dtype_name
from workbench.models.generation import decoding_for
from workbench.models.inputs import Batch, copied, padding_share, prepare, sorted_by_length
from workbench.models.loading import Subject
from workbench.optimizations.base import Optimization, torch_variant
from workbench.optimizations.conversion import describe, revert
from workbench.study.report import BASELINE, InputSummary, Report, Result

ROUND_MS = 3000  # of the baseline; where the inputs take longer, a round times evenly spaced batches
FEWEST_TIMED_BATCHES = 4  # so that sorting by length has something to sort
WARM_MS = 1000  # on a CPU, the pass that checked parity is warm-up enough if it took longer than this


@dataclass(frozen=True)
class Progress:
    message: str
    fraction: float
    report: Report | None


class _Stopped(BaseException):
    """Not an Exception, so that nothing takes it for a variant's failure."""


@dataclass
class _Entry:
    result: Result
    lane: Lane | None = None


class Study:
    def __init__(
        self,
        subject: Subject,
        inputs: Any,
        batch_size: int,
        max_length: int | None,
        generate: Mapping[str, Any] | None,
        watch: Callable[[Progress], None],
        stop: threading.Event,
    ) -> None:
        self._watch, self._stop, self._notes = watch, stop, list(subject.notes)
        if describe(subject.model):
            self._notes.append("The model came already converted. The baseline is its original.")
        self._subject = subject = replace(subject, model=revert(subject.model))
        if not subject.task.generates and getattr(subject.model.config, "use_cache", False):
            subject.model.config.use_cache = False  # nothing would read it
        self._decoding = decoding = decoding_for(subject, generate)
        new_tokens = decoding.settings.get("max_new_tokens", 0) if decoding else 0
        self._workload = workload = prepare(subject, inputs, batch_size, max_length, new_tokens)
        self._notes += workload.notes
        if pooling := subject.sentences.pooling:
            self._notes.append(f"Parity covers the final embedding: {pooling}.")
        if decoding:
            workload.batches = [decoding.prompted(subject.model, batch) for batch in workload.batches]
            self._notes += decoding.notes

        count, batches = len(workload.labels), workload.batches
        self._blank = Report(
            model=subject.name,
            task=subject.task.name,
            device=str(subject.device),
            dtype=dtype_name(subject.dtype),
            hardware=environment.hardware(subject.device),
            versions=environment.versions(),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            inputs=InputSummary(
                workload.source, count, len(batches), min(batch_size, count), padding_share(batches), workload.truncated
            ),
            generate=decoding.asked or None if decoding else None,
            results=(),
        )
        self._baseline = _Entry(Result(BASELINE, "match", "The untouched model.", parity=Parity(max_abs=0.0)))
        self._sorted: _Entry | None = None
        self._variants: list[_Entry] = []
        self._timed = list(range(len(batches)))  # which batches a round takes

    def run(self, chosen: Mapping[str, Optimization]) -> Report:
        with suppress(_Stopped):
            self._watch(Progress("Running the untouched model", 0.05, None))
            judge = self._run_baseline()
            for index, (name, optimization) in enumerate(chosen.items()):
                self._tell(f"Building and checking {name}", 0.15 + 0.3 * index / len(chosen))
                self._variants.append(self._run_variant(name, optimization, judge))
            self._tell("Timing", 0.45)
            self._add_sorted_baseline()
            lanes = [entry.lane for entry in (self._baseline, self._sorted, *self._variants) if entry and entry.lane]
            for number, share in enumerate(race(lanes, self._subject.device, pause=self._pause), 1):
                self._tell(f"Timing: round {number} done", 0.45 + 0.55 * share)
            return self._report(complete=True)
        self._notes.append("The run was stopped early.")
        return self._report(complete=False)

    def _run_baseline(self) -> OutputJudge | TokenJudge:
        subject, batches, times = self._subject, self._workload.batches, list[float]()
        run = torch_variant(subject.model, self._decoding, str).run
        checked = partial(self._call, run, times)
        try:
            judge: OutputJudge | TokenJudge = (
                TokenJudge(subject, self._workload, checked, self._decoding)
                if self._decoding
                else OutputJudge(subject, batches, checked, self._workload.queries)
            )
        except WorkbenchError:
            raise
        except Exception as error:
            raise BadArgument(f"The untouched model fails on these inputs. {explain(error)}") from error

        fitting = max(FEWEST_TIMED_BATCHES, int(ROUND_MS / statistics.median(times)))
        if fitting < len(batches):
            self._timed = ((np.arange(fitting) + 0.5) * len(batches) / fitting).astype(int).tolist()
            self._notes.append(f"Parity covers all {len(batches)} batches, and timing {fitting} evenly spaced ones.")
        attention = subject.model.config._attn_implementation
        result = replace(self._baseline.result, ran=f"It runs as transformers does, with {attention} attention.")
        self._baseline = self._entered(result, run, times)
        return judge

    def _run_variant(self, name: str, optimization: Optimization, judge: OutputJudge | TokenJudge) -> _Entry:
        subject, times = self._subject, list[float]()
        self._pause()
        if not (support := optimization.support(subject.model.config, subject.task)):
            return _Entry(Result(name, "unsupported", support.reason))
        try:
            start = time.perf_counter()
            variant = optimization.build(subject, self._decoding)
            conversion_s = time.perf_counter() - start
            finding = judge.judge(partial(self._call, variant.run, times), variant.hidden_states, variant.lossy)
            result = Result(
                name,
                finding.status,
                finding.reason,
                variant.describe(),
                conversion_s=conversion_s,
                parity=finding.parity,
                file=variant.file,
            )
            return self._entered(result, variant.run, times)
        except Unsupported as error:
            return _Entry(Result(name, "unsupported", explain(error)))
        except Exception as error:
            torch.cuda.empty_cache()
            return _Entry(Result(name, "failed", explain(error)))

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

    def _call(self, run: Run, times: list[float], batch: Batch) -> Any:
        """One call of the pass that checks parity."""
        self._pause()
        output, wall_ms, _ = timed(partial(run, copied(batch)), self._subject.device)
        times.append(wall_ms)
        return output

    def _entered(self, result: Result, run: Run, times: list[float]) -> _Entry:
        """Give a checked variant its lane, and a first estimate of its time."""
        lane = Lane([partial(run, copied(self._workload.batches[index])) for index in self._timed])
        if self._subject.device.type == "cpu" and len(times) == len(self._workload.batches) and min(times) > WARM_MS:
            estimate = statistics.mean(times[index] for index in self._timed)
        else:
            estimate = lane.warm_up(self._subject.device, self._pause)
        return _Entry(replace(result, first_call_ms=times[0], latency_ms=estimate), lane)

    def _pause(self) -> None:
        if self._stop.is_set():
            raise _Stopped

    def _tell(self, message: str, fraction: float) -> None:
        self._watch(Progress(message, fraction, self._report(complete=False)))

    def _report(self, complete: bool) -> Report:
        return replace(
            self._blank,
            results=tuple(self._with_times(entry) for entry in (self._baseline, *self._variants)),
            sorted_baseline=self._with_times(self._sorted) if self._sorted else None,
            notes=tuple(self._notes),
            complete=complete,
        )

    def _with_times(self, entry: _Entry) -> Result:
        lane, baseline = entry.lane, self._baseline.lane
        if lane and lane.error:
            return Result(entry.result.name, "failed", f"While it was being timed: {explain(lane.error)}")
        if not (lane and baseline and lane.wall_ms):
            return entry.result
        ratio, interval = (1.0, (1.0, 1.0)) if lane is baseline else speedup(baseline.wall_ms, lane.wall_ms)
        return replace(
            entry.result,
            speedup=ratio,
            speedup_interval=interval,
            latency_ms=statistics.median(lane.wall_ms),
            latency_interval_ms=median_interval(lane.wall_ms),
            device_ms=statistics.median(lane.device_ms) if lane.device_ms else None,
            rounds_ms=tuple(lane.wall_ms),
        )
