"""Whether something else was using the machine while it was timed."""

import os
import time
from collections.abc import Iterator, Sequence

import numpy as np
import psutil

from workbench.measure.intervals import median_interval

BUSY = 0.2  # of all the processors' time, taken by other processes
SPREAD = 1.25  # the upper quartile of a lane's rounds over the lower
VAGUE = 2.0  # the top of a median's interval over its bottom
LEAST_S = 1.0  # the system counts time in ticks of 10 ms


class Noise:
    def __init__(self) -> None:
        self._wall_s = self._others_s = 0.0

    def during(self, rounds: Iterator[float]) -> Iterator[float]:
        """Pass the rounds on, and watch the machine while each runs, but not between them."""
        while True:
            start, before = time.perf_counter(), _others_s()
            share = next(rounds, None)
            self._wall_s += time.perf_counter() - start
            self._others_s += _others_s() - before
            if share is None:
                return
            yield share

    def note(self, rounds_ms: Sequence[float], *others_ms: Sequence[float]) -> str | None:
        """Takes the baseline's rounds, then each variant's."""
        signs = []
        if self._wall_s >= LEAST_S and (share := self._others_s / self._wall_s / (os.cpu_count() or 1)) > BUSY:
            signs.append(f"other processes took {min(share, 1):.0%} of the machine")
        if len(rounds_ms) >= 3 and (spread := float(np.divide(*np.percentile(rounds_ms, [75, 25])))) > SPREAD:
            signs.append(f"the middle half of the baseline's rounds spans {spread - 1:.0%}")
        # A stall in one variant hides every difference from it. Under six rounds, a quiet run's interval is wide too.
        intervals = filter(None, (median_interval(rounds) for rounds in others_ms if len(rounds) >= 6))
        if (widest := max((high / low for low, high in intervals), default=1)) > VAGUE:
            signs.append(f"a variant's time is known only within a factor of {widest:.1f}")
        return f"The run was noisy: {', and '.join(signs)}. Run it again on a quiet machine." if signs else None


def _others_s() -> float:
    machine, own = psutil.cpu_times(), psutil.Process().cpu_times()
    busy = sum(getattr(machine, kind, 0.0) for kind in ("user", "nice", "system", "steal"))
    return busy - own.user - own.system
