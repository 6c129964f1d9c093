"""The highest rate of requests at which 95% are answered within a budget, as in MLPerf's server scenario.

Requests arrive at random, whether or not earlier ones have been answered, and each one's time counts from when it was
due. Those that wait are given to the next free server as one batch. Times are in seconds.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from workbench.stats import FEWEST_TO_MEET, STANDING_BIAS, TAIL, median_interval

TRIAL_S, TRIAL_REQUESTS = 2.4, 100  # a trial lasts so long, or as long as so many requests take one after another
IDLE_S, MOST_REQUESTS = 1.5, 20_000
HALVINGS, MOST_HALVINGS = 3, 6  # of the range of rates. There are more of them only while no rate has met the budget.
NEAR_TRIALS = 9  # that follow at the answer so far. It is the fewest whose interval can leave out a stray one.
LIGHTER = (2 / 3, 1 / 3)  # shares of the answer at which the last trials run, to show the curve below it
NEAR_SATURATION = 0.85
GIVE_UP = 0.2  # once this share of a trial's requests has been late, it sends no more


class Servers(Protocol):
    """Each takes one batch at a time."""

    count: int

    def now(self) -> float: ...

    def send(self, server: int, inputs: Sequence[int]) -> None: ...

    def wait(self, until: float) -> tuple[int, float] | None:
        """A server that has finished, and when. It is None if none has, at the latest when the clock says `until`."""


@dataclass(frozen=True)
class Served:
    """The requests of one trial that were answered."""

    rate: float  # at which they came, in a second
    waits: np.ndarray  # from being due until a server took it
    latencies: np.ndarray  # from being due until its answer
    batches: list[list[int]]  # the inputs, in the order of the requests
    gave_up: bool = False

    @property
    def p95(self) -> float:
        return p95_of(self.latencies)


def p95_of(times: Sequence[float] | np.ndarray) -> float:
    return float(np.percentile(times, 100 * (1 - TAIL)))


def serve(
    servers: Servers, rate: float, arrivals: np.ndarray, inputs: list[int], most_batch: int, budget: float = math.inf
) -> Served:
    """Send `inputs[i]` once `arrivals[i]` have passed, and wait for the answers."""
    due, count, taken, late = servers.now() + arrivals, len(inputs), 0, 0
    started, answered, batches = np.zeros(count), np.zeros(count), list[list[int]]()
    free, busy = list(range(servers.count)), dict[int, slice]()
    while busy or taken < count:
        now = servers.now()
        arrived = min(count, int(due.searchsorted(now, "right")))
        while free and taken < arrived:
            batch = slice(taken, taken := taken + min(most_batch, math.ceil((arrived - taken) / len(free))))
            busy[server := free.pop()], started[batch] = batch, now
            batches.append(inputs[batch])
            servers.send(server, inputs[batch])
        if finished := servers.wait(due[taken] if free and taken < count else math.inf):
            free.append(finished[0])
            answered[batch := busy.pop(finished[0])] = finished[1]
            late += int((answered[batch] - due[batch] > budget).sum())
            count = taken if late > GIVE_UP * len(inputs) else count
    return Served(rate, (started - due)[:count], (answered - due)[:count], batches, count < len(inputs))


@dataclass
class RateSearch:
    """Whenever `steps` yields, and after it was interrupted, the fields hold all that has been measured."""

    servers: Servers
    inputs: int  # how many there are to draw requests from
    budget: float
    most_batch: int
    seed: int = 0
    idle: list[float] = field(default_factory=list)  # the times of requests that came one after another
    saturation: float | None = None  # the rate with a full batch always waiting, whatever the latency
    trials: list[Served] = field(default_factory=list)
    estimates: list[tuple[float, float]] = field(default_factory=list)  # two from each trial near the answer

    def __post_init__(self) -> None:
        self._draws = np.random.default_rng(self.seed)

    @property
    def misses_when_idle(self) -> bool:
        return bool(self.idle) and p95_of(self.idle) > self.budget

    @property
    def trial_s(self) -> float:
        return max(TRIAL_S, TRIAL_REQUESTS * float(np.mean(self.idle)))

    def steps(self) -> Iterator[float]:
        """Yields the share that is done, first after the idle times."""
        self._time_when_idle()
        yield 0.0
        if self.misses_when_idle:
            return
        self.saturation = high = self._saturated(IDLE_S)
        low, total = 0.0, HALVINGS + NEAR_TRIALS + len(LIGHTER)
        for number in range(1, MOST_HALVINGS + 1):
            trial = self._try(rate := (low + high) / 2)
            low, high = (rate, high) if trial.p95 <= self.budget else (low, rate)
            yield min(number, HALVINGS) / total
            if low and number >= HALVINGS:
                break
        for number in range(NEAR_TRIALS if low else 0):
            rate = statistics.median([(low + high) / 2, *(near for near, _ in self.estimates)])
            if rate > NEAR_SATURATION * self.saturation:  # then that decides, and its scatter belongs in the interval
                self.saturation = self._saturated(IDLE_S / 3)
            self.estimates.append(self._estimates(self._try(min(rate, 0.99 * self.saturation)), self.saturation))
            yield (HALVINGS + 1 + number) / total
        for number, share in enumerate(LIGHTER if low else (), HALVINGS + NEAR_TRIALS + 1):
            self._try(share * self.answer()[0])
            yield number / total

    def answer(self) -> tuple[float, tuple[float, float]]:
        """The rate and its 95% interval, from how the trials scatter. Before that, from the rates that have missed."""
        if interval := median_interval([far for _, far in self.estimates]):
            rate = statistics.median(near for near, _ in self.estimates)
            rate = min(rate, max(trial.rate for trial in self.trials))  # no claim goes beyond what was tried
            return rate, (min(interval[0], rate) / STANDING_BIAS, max(interval[1], rate) * STANDING_BIAS)
        missed = min((trial.rate for trial in self.trials if trial.p95 > self.budget), default=self.saturation or 0.0)
        met = max((trial.rate for trial in self.trials if trial.rate < missed), default=0.0)
        return met, (met, missed)

    def _estimates(self, trial: Served, saturation: float) -> tuple[float, float]:
        """In a simple queue, budget / p95 falls in a straight line from the idle servers' value to 0 at saturation.

        So a line through the trial and either end says where it is 1. Of those two rates, the one nearer the trial's is
        the steadier, and gives the answer. The farther one gives the interval, so that it does not look too sure.
        """
        rate, slack, idle_slack = trial.rate, self.budget / trial.p95, self.budget / p95_of(self.idle)
        steps = [(saturation - rate) * (slack - 1) / slack]
        steps += [rate * (slack - 1) / (idle_slack - slack)] if slack < idle_slack else []
        near, far = (min(max(rate + pick(steps, key=abs), rate / 2), 2 * rate, saturation) for pick in (min, max))
        return near, far

    def _time_when_idle(self) -> None:
        """It ends early if so many are late that no further request could save the budget."""
        self._at_once(self.servers.count)  # each server's first call is a slow one
        while len(self.idle) < FEWEST_TO_MEET or (sum(self.idle) < IDLE_S and len(self.idle) < MOST_REQUESTS):
            self.idle.append(float(self._at_once(1).latencies[0]))
            if sum(self.idle) > IDLE_S and np.sum(np.array(self.idle) > self.budget) > 2 * TAIL * FEWEST_TO_MEET:
                return

    def _saturated(self, seconds: float) -> float:
        full = self.most_batch * self.servers.count
        count = min(MOST_REQUESTS, full * math.ceil(seconds / (self.most_batch * float(np.mean(self.idle)))))
        return count / float(self._at_once(count).latencies.max())

    def _at_once(self, count: int) -> Served:
        return serve(self.servers, math.inf, np.zeros(count), self._drawn(count), self.most_batch)

    def _try(self, rate: float) -> Served:
        """The arrivals are Poisson's, given that just so many fall in the time."""
        count = min(MOST_REQUESTS, max(FEWEST_TO_MEET, round(rate * self.trial_s)))
        arrivals = np.sort(self._draws.uniform(0, count / rate, count))
        self.trials.append(serve(self.servers, rate, arrivals, self._drawn(count), self.most_batch, self.budget))
        return self.trials[-1]

    def _drawn(self, count: int) -> list[int]:
        return self._draws.integers(self.inputs, size=count).tolist()
