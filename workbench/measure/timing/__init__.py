"""Timing several callables against each other, interleaved in rounds."""

import gc
import itertools
import math
import operator
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from workbench.measure.environment import released
from workbench.stats import FEWEST_ROUNDS, speedup

BUDGET_S = 30.0
ENOUGH_ROUNDS = 8  # before a tight interval may end the benchmark
MOST_ROUNDS = 100
TIGHT = 1.12  # an interval's top over its bottom
SAMPLE_S = 0.03  # a faster pass is repeated until it fills this


def timed(call: Callable[[], Any], device: torch.device) -> tuple[Any, float, float | None]:
    """The call's result, the milliseconds that its caller waits, and on CUDA those between two events around it."""
    if device.type != "cuda":
        start = time.perf_counter()
        result = call()
        return result, (time.perf_counter() - start) * 1e3, None
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream(device)
    after.record(stream)  # an event is created when first recorded; keep that off the clock
    torch.cuda.synchronize(device)
    before.record(stream)
    start = time.perf_counter()
    result = call()
    after.record(stream)
    torch.cuda.synchronize(device)
    return result, (time.perf_counter() - start) * 1e3, before.elapsed_time(after)


@dataclass(eq=False)
class Timer:
    """A call for each batch. Its times are milliseconds for each call, one for each round."""

    calls: Sequence[Callable[[], Any]]
    burst: int = 1  # calls that are queued together, and timed as one
    weights: Sequence[float] | None = None  # of each call's time in a round's; by default they are averaged
    repeats: int = 1
    wall_ms: list[float] = field(default_factory=list)
    baseline_ms: list[float] = field(default_factory=list)  # the first timer's, in the same rounds
    device_ms: list[float] = field(default_factory=list)
    calls_ms: list[float] = field(default_factory=list)  # of every single call in a round, unless they have weights
    error: BaseException | None = None

    def sample(self, device: torch.device, check_cancelled: Callable[[], None]) -> tuple[list[float], list[float]]:
        """Each call's time, by the clock and between CUDA events."""
        wall, events = [], []
        for call in list(self.calls) * self.repeats:
            check_cancelled()
            wall_ms, device_ms = timed(call if self.burst == 1 else partial(_repeat, call, self.burst), device)[1:]
            wall.append(wall_ms / self.burst)
            events += [] if device_ms is None else [device_ms / self.burst]
        return wall, events

    def per_batch(self, times: Sequence[float]) -> float:
        if self.weights is None:
            return statistics.fmean(times)
        return sum(map(operator.mul, times, itertools.cycle(self.weights))) * len(self.weights) / len(times)

    def warm_up(self, device: torch.device, check_cancelled: Callable[[], None] = lambda: None) -> float:
        """Run every call once, and learn how many passes make a sample. Returns the time for each call."""
        times = self.sample(device, check_cancelled)[0]
        self.repeats = math.ceil(SAMPLE_S * 1e3 / (statistics.fmean(times) * self.burst * len(self.calls)))
        return self.per_batch(times)


def _repeat(call: Callable[[], Any], times: int) -> None:
    for _ in range(times):
        call()


def benchmark(
    timers: Sequence[Timer],
    device: torch.device,
    budget_s: float | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> Iterator[float]:
    """Sample every timer once a round, in a shuffled order, until each is known well against the first or time is up.

    Yields the share that is done after each round. A timer whose call raises keeps the error and leaves; if it is the
    first, that round is the last. `check_cancelled` is called off the clock, and if it raises, the round is dropped.
    """
    budget_s = BUDGET_S if budget_s is None else budget_s
    order, start = random.Random(0), time.perf_counter()
    for done in range(1, MOST_ROUNDS + 1):
        _take_round(timers, order, device, check_cancelled)
        if timers[0].error:
            yield 1.0
            return
        spent = (time.perf_counter() - start) / budget_s if budget_s else 1.0
        intervals = [speedup(timer.baseline_ms, timer.wall_ms)[1] for timer in timers[1:] if timer.error is None]
        settled = done >= (ENOUGH_ROUNDS if intervals else FEWEST_ROUNDS) and all(
            interval and interval[1] / interval[0] <= TIGHT for interval in intervals
        )
        share = 1.0 if settled else min(max(spent, done / MOST_ROUNDS), done / FEWEST_ROUNDS, 1.0)
        yield share
        if share == 1.0:
            return


def race(
    timers: Sequence[Timer], device: torch.device, budget_s: float, check_cancelled: Callable[[], None] = lambda: None
) -> Iterator[float]:
    """After a benchmark, go on without the losers until the fastest timer is known or time is up.

    The first timer, which is the original's, takes every round. Yields the share of the time that is spent.
    """
    baseline, order, start = timers[0], random.Random(1), time.perf_counter()
    for _ in range(MOST_ROUNDS):
        if baseline.error or not (racing := undecided(timers)) or time.perf_counter() - start >= budget_s:
            return
        _take_round([baseline, *racing], order, device, check_cancelled)
        yield min(1.0, (time.perf_counter() - start) / budget_s)


def undecided(timers: Sequence[Timer]) -> list[Timer]:
    """The leader, and those that may yet prove clearly faster than it. Empty if there are none of those.

    The leader is the fastest that surely beats the first timer, or else that one, which is never listed. A timer that
    has missed a round is out.
    """
    baseline = timers[0]
    racing = [timer for timer in timers[1:] if not timer.error and len(timer.wall_ms) == len(baseline.wall_ms)]

    def interval(before: Timer, after: Timer) -> tuple[float, float]:
        return speedup(before.wall_ms, after.wall_ms)[1] or (0.0, math.inf)

    winning = [timer for timer in racing if interval(baseline, timer)[0] > 1]
    leader = min(winning, key=lambda timer: statistics.median(timer.wall_ms), default=baseline)
    rivals = [timer for timer in racing if timer is not leader and interval(leader, timer)[1] > TIGHT]
    return rivals + [leader] * (bool(rivals) and leader is not baseline)


def _take_round(
    timers: Sequence[Timer], order: random.Random, device: torch.device, check_cancelled: Callable[[], None]
) -> None:
    running, samples = [timer for timer in timers if timer.error is None], {}
    gc.collect(1)  # so that one call's garbage is not collected on another's clock
    for timer in order.sample(running, len(running)):
        try:
            samples[timer] = timer.sample(device, check_cancelled)
        except (Exception, SystemExit) as error:
            timer.error = released(error)
    for timer, (wall, events) in samples.items() if timers[0].error is None else ():
        timer.calls_ms += wall if timer.weights is None else []
        timer.wall_ms.append(timer.per_batch(wall))
        timer.baseline_ms.append(statistics.fmean(samples[timers[0]][0]))
        timer.device_ms += [timer.per_batch(events)] if events else []
