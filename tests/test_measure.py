"""The timing statistics, on made-up times, and the conditions of measuring."""

import random

import pytest
import torch

from workbench.measure import timing
from workbench.measure.environment import exclusive
from workbench.measure.intervals import median_interval, speedup

CPU = torch.device("cpu")


def test_intervals_are_the_textbook_order_statistics():
    assert median_interval([1, 2]) is None
    assert [median_interval(range(1, count + 1)) for count in (6, 9, 20)] == [(1, 6), (2, 8), (6, 15)]


@pytest.mark.parametrize("rounds", [3, 5, 6, 12, 40])
def test_equal_speeds_are_seldom_called_different(rounds):
    noise = random.Random(rounds)

    def times():
        return [noise.lognormvariate(0, 0.1) * noise.choice([1] * 9 + [3]) for _ in range(rounds)]

    intervals = [speedup(times(), times())[1] for _ in range(1000)]
    assert sum(not low <= 1 <= high for low, high in intervals) <= 50


def test_a_drift_that_slows_both_sides_cancels():
    ratio, (low, high) = speedup([10, 20, 40, 80, 30, 10], [5, 10, 20, 40, 15, 5])
    assert ratio == 2
    assert 1.9 < low < 2 < high < 2.1


@pytest.fixture
def made_up_clock(monkeypatch):
    """A call's result is taken for its time."""
    monkeypatch.setattr(timing, "timed", lambda call, device: (None, call(), None))


def test_a_race_interleaves_and_ends_once_it_is_sure(made_up_clock):
    order = []
    lanes = [timing.Lane([lambda ms=ms: order.append(ms) or ms]) for ms in (6.0, 2.0)]
    shares = list(timing.race(lanes, CPU, budget_s=1e6))
    assert len(shares) == timing.ENOUGH_ROUNDS
    assert shares[-1] == 1
    assert {tuple(order[i : i + 2]) for i in range(0, len(order), 2)} == {(6, 2), (2, 6)}


def test_a_noisy_race_goes_on_and_a_failing_lane_leaves_it(made_up_clock):
    noise, times = random.Random(0), iter([1.0, 1.0])
    lanes = [timing.Lane([call]) for call in (lambda: 1.0, lambda: noise.uniform(1, 9), lambda: next(times))]
    assert len(list(timing.race(lanes, CPU, budget_s=1e6))) == timing.MOST_ROUNDS
    assert [type(lane.error) for lane in lanes] == [type(None), type(None), StopIteration]


@pytest.mark.parametrize("switch", ["old", "new"])
def test_tf32_is_off_inside_and_settings_come_back(switch):
    matmul, threads = torch.backends.cuda.matmul, torch.get_num_threads()
    with exclusive(CPU):  # puts back what this test changes
        if switch == "old":
            torch.set_float32_matmul_precision("high")
        else:
            matmul.fp32_precision = "tf32"
        with pytest.raises(ZeroDivisionError), exclusive(CPU, threads=1):
            inside = matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision, torch.get_num_threads()
            raise ZeroDivisionError
        assert "tf32" not in inside
        assert inside[2] == 1
        assert (matmul.fp32_precision, torch.get_num_threads()) == ("tf32", threads)
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.backends.cudnn.allow_tf32
