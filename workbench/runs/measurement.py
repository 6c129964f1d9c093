"""The one way to measure: build, check, time, check again, and notice noise."""

import statistics
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from workbench.data.batches import copied, rows_in
from workbench.errors import BadArgument, Unsupported, explain
from workbench.measure import environment
from workbench.measure.parity.checker import Run
from workbench.measure.timing import Timer, benchmark, race, timed, undecided
from workbench.measure.timing.noise import Noise, NoiseMonitor
from workbench.optimizations.base import Variant, describe_fallbacks
from workbench.records import Result
from workbench.stats import median_interval, speedup
from workbench.tasks import Batch

Builders: TypeAlias = Mapping[str, Callable[[], "Candidate"]]
CheckCancelled: TypeAlias = Callable[[], None]
WARM_MS = 1000  # on a CPU, the calls that checked the answers are warm-up enough if each took longer than this
TELLING_S = 2.0  # after so long in one check, its progress is told between two batches
RACE_STARTS = 0.8  # the share of a measurement that is done by then


class Cancelled(BaseException):
    """Not an Exception, so that nothing takes it for a variant's failure."""


def cancel_checker(stop: threading.Event | None) -> CheckCancelled:
    """A function to call between measurements, which raises `Cancelled` once `stop` is set."""
    if not (stop is None or hasattr(stop, "is_set")):
        raise BadArgument(f"stop must be a threading.Event, not {stop!r}.")

    def check_cancelled() -> None:
        if stop and stop.is_set():
            raise Cancelled

    return check_cancelled


@dataclass(eq=False)
class Candidate:
    """A variant on its way to a result. One that was refused, has failed or was released has no variant."""

    result: Result
    variant: Variant | None = None
    timer: Timer | None = None
    earlier_fallbacks: Counter[str] = field(default_factory=Counter)  # as at a sweep's other points
    is_lossy: bool = False  # whether its variant gives up precision
    requests_ms: list[float] = field(default_factory=list)  # from raw inputs to outputs, where a budget is checked

    @classmethod
    def build(cls, name: str, make: Callable[[], Variant]) -> "Candidate":
        candidate, start = cls(Result(name, "match", "")), time.perf_counter()
        with candidate.failing_alone():
            candidate.variant = make()
            candidate.update(conversion_s=time.perf_counter() - start, file=candidate.variant.file)
            candidate.is_lossy = candidate.variant.lossy
        return candidate

    def anew(self) -> "Candidate":
        """The same variant, to be measured on other batches."""
        return Candidate(self.result, self.variant, is_lossy=self.is_lossy)

    def update(self, **fields: Any) -> None:
        self.result = self.result.updated(**fields)

    @contextmanager
    def failing_alone(self, when: str = "") -> Iterator[None]:
        """An error inside becomes this candidate's result, and the run goes on."""
        try:
            yield
        except (Exception, SystemExit) as error:
            status: Any = "unsupported" if isinstance(error, Unsupported) else "failed"
            reason = when + explain(environment.released(error))
            self.result = Result(self.result.name, status, reason, entry=self.result.entry)
            self.variant = self.timer = None


class Floor(Candidate):
    """Timed beside the variants, and not checked."""

    def __init__(
        self, result: Result, calls: Sequence[Callable[[], Any]], weights: Sequence[float] | None = None
    ) -> None:
        super().__init__(result, timer=Timer(calls, weights=weights))


@dataclass(eq=False)
class Measurement(ABC):
    """A baseline and its variants on the same batches. A subclass says how their outputs are checked.

    The baseline is the first candidate: the original in a run on a model, and our own kernel in the Kernel tab.

    The steps are `start`, `check`, `time` and `recheck`. `on_step` is told what comes next, and the share that is done.
    Whenever it is called, and after `Cancelled`, the results, the noise and the notes hold all that has been measured.
    """

    device: torch.device
    batches: Sequence[Batch]
    check_cancelled: CheckCancelled
    on_step: Callable[[str, float], None] = lambda *_: None
    is_timed: bool = True  # if not, it only checks
    burst: int = 1  # calls that are timed as one

    def __post_init__(self) -> None:
        self.candidates: list[Candidate] = []  # the baseline first
        self.floors: list[Candidate] = []
        self.timed_batches: Sequence[int] = range(len(self.batches))
        self._monitor = NoiseMonitor(self.device)

    def start(self, baseline: Candidate, tell: Callable[[float], None] = lambda _: None) -> None:
        """Check and warm up the baseline, whose failure ends the run. If that is slow, `tell` gets the share done."""
        self.candidates.append(baseline)
        self._admit(baseline, tell)

    def check(self, builders: Builders) -> None:
        """Build these variants, check them against the baseline, and warm them up."""

        def tell(index: int, name: str, share: float) -> None:
            self.on_step(f"Building and checking {name}", 0.3 * (index + share) / len(builders))

        for index, (name, build) in enumerate(builders.items()):
            tell(index, name, 0.0)
            self.check_cancelled()
            self._admit(candidate := build(), partial(tell, index, name))
            self.candidates.append(candidate)
        self._finish_checks()

    def time(self, seconds: float | None = None, floors: Sequence[Floor] = (), before_race: bool = False) -> None:
        """Time every variant and floor beside the baseline, in rounds that take about `seconds` at most."""
        self.on_step("Timing", 0.4)
        for floor in floors:
            with floor.failing_alone():
                assert floor.timer
                floor.timer.burst = self.burst
                floor.update(latency_ms=floor.timer.warm_up(self.device, self.check_cancelled))
            self.floors.append(floor)
        timers = {c: c.timer for c in (*self.candidates, *self.floors) if c.timer and c.timer.calls}
        rounds = benchmark(list(timers.values()), self.device, seconds, self.check_cancelled)
        self._take(rounds, timers, "Timing", (0.4, RACE_STARTS if before_race else 1.0))

    def race(self, candidates: Sequence[Candidate], seconds: float) -> bool:
        """After `time`, go on with those of these variants that may be the fastest. Returns whether that is known."""
        timers = {c: c.timer for c in (self.candidates[0], *candidates) if c.timer}
        rounds = race(list(timers.values()), self.device, seconds, self.check_cancelled)
        self._take(rounds, timers, "Timing the fastest", (RACE_STARTS, 1.0))
        return not undecided(list(timers.values()))

    def recheck(self) -> None:
        self.on_step("Checking once more", 1.0)
        self._recheck({each: variant.run for each, variant in self.running.items() if each.result.kept_parity})

    @abstractmethod
    def _check(self, candidate: Candidate, run: "ObservedCalls") -> None:
        """Call `run`, and give the candidate its status."""

    def _finish_checks(self) -> None:  # noqa: B027
        """Any checking that is done for all the variants together."""

    @abstractmethod
    def _recheck(self, runs: dict[Candidate, Run]) -> None:
        """Catch an answer that depends on earlier calls, as through a stale buffer."""

    def baseline_errors(self) -> AbstractContextManager[None]:
        """Around a call of the baseline."""
        return nullcontext()

    def guard(self, candidate: Candidate, when: str = "") -> AbstractContextManager[None]:
        """Around any call of a candidate: a variant's failure is its result, and the baseline's is raised."""
        return self.baseline_errors() if candidate is self.candidates[0] else candidate.failing_alone(when)

    @property
    def running(self) -> dict[Candidate, Variant]:
        """The candidates that still have a variant, the baseline first."""
        return {candidate: candidate.variant for candidate in self.candidates if candidate.variant}

    def release(self) -> None:
        """Keep the figures of the variants so far, and free their models."""
        for candidate in (*self.candidates[1:], *self.floors):
            candidate.variant = None
            if candidate.timer:
                candidate.timer.calls = ()
        environment.free_memory()

    def results(self, candidates: Sequence[Candidate] | None = None) -> tuple[Result, ...]:
        return tuple(map(self._with_times, self.candidates if candidates is None else candidates))

    def noise(self) -> Noise:
        return self._monitor.noise(*(candidate.timer.wall_ms for candidate in self.candidates if candidate.timer))

    def note_what_ran(self, candidate: Candidate) -> None:
        if variant := candidate.variant:
            fallbacks = variant.fallbacks() - candidate.earlier_fallbacks
            ran = f"{variant.describe()} {describe_fallbacks(fallbacks)}".strip()
            candidate.update(ran=ran, detoured=bool(fallbacks))

    def _admit(self, candidate: Candidate, tell: Callable[[float], None]) -> None:
        """Check a candidate that was built, and give it a timer and a first estimate of its time."""
        if not (variant := candidate.variant):
            return
        with self.guard(candidate):
            candidate.earlier_fallbacks = variant.fallbacks()
            calls = ObservedCalls(variant.run, self.device, self.check_cancelled)
            calls.tell = lambda count: tell(min(1.0, count / len(self.batches)))
            self._check(candidate, calls)
            calls.tell = None  # streamed batches come later, and tell their own progress
            self.note_what_ran(candidate)
            if not self.is_timed:
                return
            timer = Timer([partial(variant.run, copied(self.batches[i])) for i in self.timed_batches], self.burst)
            is_warm = self.device.type == "cpu" and min(calls.times) > WARM_MS
            estimate = statistics.mean(calls.times) if is_warm else timer.warm_up(self.device, self.check_cancelled)
            peak = None if variant.profile else calls.peak_bytes or None  # torch cannot see another runtime's memory
            candidate.update(first_call_ms=calls.times[0], latency_ms=estimate, peak_bytes=peak)
            candidate.timer = timer

    def _take(
        self, rounds: Iterator[float], timers: Mapping[Candidate, Timer], what: str, span: tuple[float, float]
    ) -> None:
        for number, share in enumerate(self._monitor.during(rounds), 1):
            for candidate, timer in timers.items():
                with self.guard(candidate, "While it was being measured: "):
                    if candidate.timer and timer.error:
                        raise timer.error
                    self.note_what_ran(candidate)
            self.on_step(f"{what}: round {number} done", span[0] + (span[1] - span[0]) * share)

    def _with_times(self, candidate: Candidate) -> Result:
        if not ((timer := candidate.timer) and timer.wall_ms):
            return candidate.result
        baseline = self.candidates[0].timer
        assert baseline
        ratio, interval = (1.0, (1.0, 1.0)) if timer is baseline else speedup(timer.baseline_ms, timer.wall_ms)
        # A variant that took only some of the rounds is shown as it would be at the baseline's pace over all of them.
        pace = statistics.median(baseline.wall_ms) / statistics.median(timer.baseline_ms)
        latency, span = pace * statistics.median(timer.wall_ms), median_interval([pace * ms for ms in timer.wall_ms])
        calls = candidate.requests_ms or timer.calls_ms
        p50, p95 = np.percentile(calls, [50, 95]).tolist() if calls else (None, None)
        rows = [rows_in(batch) for index in self.timed_batches if (batch := self.batches[index])]
        return candidate.result.updated(
            speedup=ratio,
            speedup_interval=interval,
            latency_ms=latency,
            latency_interval_ms=span,
            device_ms=statistics.median(timer.device_ms) if timer.device_ms else None,
            rounds_ms=tuple(timer.wall_ms),
            p50_ms=p50,
            p95_ms=p95,
            throughput=1e3 * statistics.mean(rows) / latency if rows else None,
        )


class ObservedCalls:
    """The calls that check the answers, with their times, and on CUDA the most memory that one took."""

    def __init__(self, run: Run, device: torch.device, check_cancelled: CheckCancelled) -> None:
        self._run, self._device, self._check_cancelled = run, device, check_cancelled
        self.times: list[float] = []
        self.peak_bytes = 0
        self.tell: Callable[[int], None] | None = None  # gets the number of calls so far, every few seconds
        self._told = time.perf_counter()

    def __call__(self, batch: Batch) -> Any:
        if self.tell and time.perf_counter() - self._told > TELLING_S:
            self.tell(len(self.times))
            self._told = time.perf_counter()
        self._check_cancelled()
        call, on_gpu, before = partial(self._run, copied(batch)), self._device.type == "cuda", 0
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
            before = torch.cuda.memory_allocated(self._device)
        output, wall_ms, _ = timed(call, self._device)
        if on_gpu:  # here, since a CUDA graph takes its memory on the first call only
            self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated(self._device) - before)
        self.times.append(wall_ms)
        return output
