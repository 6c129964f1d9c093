"""Timing in interleaved rounds, on made-up clocks."""

import random
import time

import numpy as np
import pytest
import torch
from small_models import encoder, ragged

import workbench as wb
from workbench.measure import timing
from workbench.stats import speedup

CPU = torch.device("cpu")


@pytest.fixture
def made_up_clock(monkeypatch):
    """A call's result is taken for its time."""
    monkeypatch.setattr(timing, "timed", lambda call, device: (None, call(), None))


def test_a_benchmark_interleaves_and_ends_once_it_is_sure(made_up_clock):
    order = []
    timers = [timing.Timer([lambda ms=ms: order.append(ms) or ms]) for ms in (6.0, 2.0)]
    shares = list(timing.benchmark(timers, CPU, budget_s=1e6))
    assert len(shares) == timing.ENOUGH_ROUNDS
    assert shares[-1] == 1
    assert {tuple(order[i : i + 2]) for i in range(0, len(order), 2)} == {(6, 2), (2, 6)}


def test_a_noisy_benchmark_goes_on_and_a_failing_timer_leaves_it(made_up_clock):
    noise, times = random.Random(0), iter([1.0, 1.0])
    timers = [timing.Timer([call]) for call in (lambda: 1.0, lambda: noise.uniform(1, 9), lambda: next(times))]
    assert len(list(timing.benchmark(timers, CPU, budget_s=1e6))) == timing.MOST_ROUNDS
    assert [type(timer.error) for timer in timers] == [type(None), type(None), StopIteration]


def test_a_race_goes_on_without_the_losers_until_it_is_decided(made_up_clock):
    noise = random.Random(3)
    baseline, loser, fast = timers = [
        timing.Timer([lambda ms=ms: ms * noise.lognormvariate(0, 0.25)]) for ms in (16.0, 90.0, 10.0)
    ]
    assert len(list(timing.benchmark(timers, CPU, budget_s=0))) == 3 and timing.undecided(timers) == [fast]
    assert not list(timing.race(timers, CPU, budget_s=0))
    list(timing.race(timers, CPU, budget_s=1e6))
    assert not timing.undecided(timers) and speedup(baseline.wall_ms, fast.wall_ms)[1][0] > 1
    assert len(loser.wall_ms) == 3 < len(fast.wall_ms) < timing.MOST_ROUNDS


def test_a_known_slowing_is_measured_on_a_drifting_clock(monkeypatch):
    now, draws = [0.0], np.random.default_rng(0)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds * (1 + now[0] / 20) * draws.lognormal(0, 0.05)  # the machine slows as it warms

    def slowed(model):
        model.register_forward_hook(lambda *_: spend(0.07))
        return model

    model = encoder(num_hidden_layers=1)
    model.register_forward_hook(lambda *_: spend(0.1))
    monkeypatch.setattr(timing, "BUDGET_S", 30)
    report = wb.compare(model, [slowed], ragged(model))
    assert 1 / report["slowed"].speedup == pytest.approx(1.7, rel=0.1) and "slowed is slower" in report.verdict
    assert report["slowed"].speedup == pytest.approx(report["baseline"].latency_ms / report["slowed"].latency_ms)
