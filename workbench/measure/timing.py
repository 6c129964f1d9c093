"""Timing several callables against each other, interleaved in rounds."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.measure.environment import released
from workbench.measure.intervals import FEWEST_ROUNDS, speedup

BUDGET_S = 30.0
ENOUGH_ROUNDS = 8  # before a tight interval may end the race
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


@dataclass
class Lane:
    """One contestant: a call for each batch. Its times are milliseconds for each call, one for each round."""

    calls: Sequence[Callable[[], Any]]
    repeats: int = 1
    wall_ms: list[float] = field(default_factory=list)
    device_ms: list[float] = field(default_factory=list)
    calls_ms: list[float] = field(default_factory=list)  # of every single call in a round
    error: Exception | None = None

    def sample(self, device: torch.device, pause: Callable[[], None]) -> tuple[list[float], list[float]]:
        """Each call's time, by the clock and between CUDA events."""
        wall, events = [], []
        for call in list(self.calls) * self.repeats:
            pause()
            wall_ms, device_ms = timed(call, device)[1:]
            wall.append(wall_ms)
            events += [] if device_ms is None else [device_ms]
        return wall, events

    def warm_up(self, device: torch.device, pause: Callable[[], None] = lambda: None) -> float:
        """Run every call once, and learn how many passes make a sample. Returns the time for each call."""
        call_ms = statistics.fmean(self.sample(device, pause)[0])
        self.repeats = math.ceil(SAMPLE_S * 1e3 / (call_ms * len(self.calls)))
        return call_ms


def race(
    lanes: Sequence[Lane], device: torch.device, budget_s: float | None = None, pause: Callable[[], None] = lambda: None
) -> Iterator[float]:
    """Time every lane once a round, in a shuffled order, until each is known well against the first or time is up.

    Yields the share of the race that is over after each round. A lane that raises keeps its error and leaves.
    `pause` is called between calls, off the clock; if it raises, the unfinished round is dropped.
    """
    budget_s = BUDGET_S if budget_s is None else budget_s
    order, start = random.Random(0), time.perf_counter()
    for done in range(1, MOST_ROUNDS + 1):
        running = [lane for lane in lanes if lane.error is None]
        samples = []
        gc.collect(1)  # so that one lane's garbage is not collected on another's clock
        for lane in order.sample(running, len(running)):
            try:
                samples.append((lane, *lane.sample(device, pause)))
            except Exception as error:
                if lane is lanes[0]:
                    raise
                lane.error = released(error)
        for lane, wall, events in samples:
            lane.calls_ms += wall
            lane.wall_ms.append(statistics.fmean(wall))
            lane.device_ms += [statistics.fmean(events)] if events else []

        spent = (time.perf_counter() - start) / budget_s if budget_s else 1.0
        intervals = [speedup(lanes[0].wall_ms, lane.wall_ms)[1] for lane in lanes[1:] if lane.error is None]
        settled = done >= (ENOUGH_ROUNDS if intervals else FEWEST_ROUNDS) and all(
            interval and interval[1] / interval[0] <= TIGHT for interval in intervals
        )
        share = 1.0 if settled else min(max(spent, done / MOST_ROUNDS), done / FEWEST_ROUNDS, 1.0)
        yield share
        if share == 1.0:
            return
