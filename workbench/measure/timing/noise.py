"""Whether something else was using the machine, or changed torch's settings, during a measurement."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from workbench.measure.environment import CUDNN_PRECISION, settings
from workbench.runtime import cgroups
from workbench.stats import median_interval

BUSY = 0.2  # of our processors' time, taken by other processes
SHORTAGE = 0.3  # cores: those that other processes took, beyond the ones that our threads leave free
WAITING = 0.2  # of the time, for which one of our threads was ready to run and had no core
SPREAD = 1.25  # the upper quartile of the original's rounds over the lower
VAGUE = 2.0  # the top of a median's interval over its bottom
LEAST_S = 0.25  # the system counts time in ticks of 10 ms


@dataclass(frozen=True)
class Noise:
    noisy: bool = False
    starved: bool = False  # a thread pool waits for its slowest thread, so losing a core can make it 100 times as slow
    notes: tuple[str, ...] = ()


class NoiseMonitor:
    def __init__(self, device: torch.device) -> None:
        self._threads = torch.get_num_threads() if device.type == "cpu" else 1
        self._cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        self._settings, self._changed = settings(), set[str]()
        if device.type != "cuda":
            del self._settings[CUDNN_PRECISION]
        self._totals, self._throttled_s = np.zeros(3), 0.0

    def during(self, rounds: Iterator[float]) -> Iterator[float]:
        """Pass the rounds on, and watch the machine while each runs, but not between them."""
        while True:
            before, throttled_before = self._clocks(), cgroups.throttled_s()
            try:
                share = next(rounds, None)
            finally:
                self._totals += self._clocks() - before
                self._throttled_s += cgroups.throttled_s() - throttled_before
            if share is None:
                return
            yield share

    @property
    def others_share(self) -> float:
        """Of our processors' time so far, what other processes took."""
        return float(self._totals[1] / max(self._totals[0], LEAST_S) / len(self._cpus))

    def noise(self, baseline_ms: Sequence[float] = (), *variants_ms: Sequence[float]) -> Noise:
        """So far, given each one's rounds."""
        signs, (wall_s, others_s, waiting_s) = [], self._totals
        cores, waiting = (others_s / wall_s, waiting_s / wall_s) if wall_s >= LEAST_S else (0.0, 0.0)
        is_short = cores - max(0, len(self._cpus) - self._threads) > SHORTAGE
        starved = bool(self._threads > 1 and is_short and not waiting < WAITING)  # where it is unknown, it is NaN
        if starved or cores > BUSY * len(self._cpus):
            signs.append(f"other processes took {min(cores / len(self._cpus), 1):.0%} of the machine")
        if wall_s >= LEAST_S and self._throttled_s > WAITING * wall_s:
            signs.append(f"the container's CPU quota of {cgroups.cpu_quota():g} kept pausing it")
            starved = self._threads > 1
        if starved:
            signs.append(f"its {self._threads} threads had to wait for a core, so the ranking is unreliable")
        if len(baseline_ms) >= 3 and (spread := float(np.divide(*np.percentile(baseline_ms, [75, 25])))) > SPREAD:
            signs.append(f"the time varied by {spread - 1:.0%} from round to round")
        # A stall in one variant hides every difference from it. Under six rounds, a quiet run's interval is wide too.
        intervals = filter(None, (median_interval(rounds) for rounds in variants_ms if len(rounds) >= 6))
        if (widest := max((high / low for low, high in intervals), default=1)) > VAGUE:
            signs.append(f"a variant's time is known only within a factor of {widest:.1f}")
        notes = [f"The run was noisy: {', and '.join(signs)}. Run it again on a quiet machine."] if signs else []
        self._changed |= {name for name, value in settings().items() if value != self._settings.get(name, value)}
        for name in sorted(self._changed):
            notes.append(f"torch's {name} was changed during the run, which may have altered it.")
        return Noise(bool(notes), starved, tuple(notes))

    def _clocks(self) -> np.ndarray:
        """In seconds: the wall clock, other processes' time on our processors, and our threads' wait for a core."""
        cpus, own = psutil.cpu_times(percpu=True), psutil.Process().cpu_times()  # with the children that have ended
        kinds = ("user", "nice", "system", "steal")
        busy = sum(getattr(cpu, kind, 0.0) for i, cpu in enumerate(cpus) if i in self._cpus for kind in kinds)
        return np.array([time.perf_counter(), busy - sum(own[:4]), _waiting_s()])


def _waiting_s() -> float:
    """Only Linux counts it."""
    waits = []
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            waits.append(int(file.read_text().split()[1]) / 1e9)
    return sum(waits) if waits else np.nan
