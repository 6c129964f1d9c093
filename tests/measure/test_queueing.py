"""The search for a rate, on a fake clock, against queues whose answer is known."""

import heapq
import math

import numpy as np
import pytest
from scipy.optimize import brentq

from workbench.measure.timing.queueing import RateSearch, serve


class Simulated:
    """`seconds` gives the time of a batch from its inputs."""

    def __init__(self, seconds, count=1):
        self.count, self.clock, self._seconds, self._ends = count, 0.0, seconds, []

    def now(self):
        return self.clock

    def send(self, server, inputs):
        assert server not in [busy for _, busy in self._ends]
        heapq.heappush(self._ends, (self.clock + self._seconds(inputs), server))

    def wait(self, until):
        if self._ends and self._ends[0][0] <= until:
            self.clock, server = heapq.heappop(self._ends)
            return server, self.clock
        self.clock = max(self.clock, until)
        return None


def searched(servers, budget, most_batch=1, inputs=1, seed=0):
    search = RateSearch(servers, inputs, budget, most_batch, seed)
    shares = list(search.steps())
    assert shares == sorted(shares)
    return search


def exponential(mean, seed):
    draws = np.random.default_rng([seed, 1])
    return lambda inputs: draws.exponential(mean)


def late_in_md1(rate, service, budget):
    """Erlang's formula for the wait behind one server that always takes the same time."""
    wait = budget - service
    steps = [rate * (k * service - wait) for k in range(int(wait / service) + 1)]
    return 1 - (1 - rate * service) * sum(x**k / math.factorial(k) * math.exp(-x) for k, x in enumerate(steps))


def late_in_mm2(rate, service, budget):
    load, mu = rate * service / 2, 1 / service
    waits, drains = 2 * load**2 / (1 + load), 2 * mu - rate
    both = (drains * math.exp(-mu * budget) - mu * math.exp(-drains * budget)) / (drains - mu)
    return (1 - waits) * math.exp(-mu * budget) + waits * both


QUEUES = {
    "M/M/1": (lambda seed: Simulated(exponential(0.002, seed)), 0.02, 500 - math.log(20) / 0.02),
    "M/D/1": (
        lambda seed: Simulated(lambda inputs: 0.004),
        0.014,
        brentq(lambda rate: late_in_md1(rate, 0.004, 0.014) - 0.05, 1, 249),
    ),
    "M/M/2": (
        lambda seed: Simulated(exponential(0.004, seed), count=2),
        0.025,
        brentq(lambda rate: late_in_mm2(rate, 0.004, 0.025) - 0.05, 251, 499),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", QUEUES)
def test_it_finds_the_rate_and_its_interval_holds_it(name):
    servers, budget, right = QUEUES[name]
    answers = [searched(servers(seed), budget, seed=seed).answer() for seed in range(8)]
    assert np.median([rate for rate, _ in answers]) == pytest.approx(right, rel=0.07)
    assert sum(low <= right <= high for _, (low, high) in answers) >= 7
    assert np.median([high / low for _, (low, high) in answers]) < 1.7


def test_time_counts_from_when_a_request_was_due_and_those_that_wait_are_batched():
    served = serve(Simulated(lambda inputs: 1.0), 1.0, np.array([0, 0.1, 0.2, 0.3, 5]), [7, 8, 9, 10, 11], 2)
    assert served.batches == [[7], [8, 9], [10], [11]]
    assert served.latencies == pytest.approx([1, 1.9, 1.8, 2.7, 1]) and served.waits[3] == pytest.approx(1.7)


def test_batches_raise_the_rate_but_never_past_what_the_server_can_do():
    def rate(most_batch, budget):
        return searched(Simulated(lambda inputs: 0.01 + 0.002 * len(inputs)), budget, most_batch).answer()[0]

    assert rate(8, 0.1) > 3 * rate(1, 0.1)
    assert 0.95 * 8 / 0.026 < rate(8, 60.0) <= 8 / 0.026


def test_requests_are_drawn_as_often_as_they_occur():
    """The long input misses the budget by itself, which the p95 sees only if it is over 5% of the requests."""
    rare, common = (searched(Simulated(lambda rows: 0.002 if rows[0] else 0.02), 0.015, inputs=n) for n in (200, 5))
    assert rare.answer()[0] > 100 and common.misses_when_idle


def test_a_budget_that_an_idle_server_misses_is_known_at_once():
    search = searched(servers := Simulated(lambda inputs: 0.5), 0.1)
    assert search.misses_when_idle and search.answer() == (0, (0, 0)) and servers.clock < 5


def test_an_overloaded_trial_gives_up():
    servers = Simulated(lambda inputs: 0.1)
    served = serve(servers, 100, np.arange(1000) / 100, [0] * 1000, 1, budget=0.2)
    assert served.gave_up and servers.clock < 21


def test_on_a_machine_that_keeps_getting_quieter_it_claims_no_rate_that_it_did_not_try():
    servers = Simulated(lambda inputs: 0.02 * 0.97**servers.clock)
    search = searched(servers, 0.03)
    assert 0 < search.answer()[0] <= max(trial.rate for trial in search.trials)
