"""The statistics of timing, on made-up times."""

import random

import pytest

from workbench.runs.budget import against_budget
from workbench.stats import median_interval, speedup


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


def test_a_speedup_is_the_ratio_of_the_two_times_that_are_shown():
    ratio, (low, high) = speedup([300, 643, 900], [100, 319, 320])  # the median within a round would be 2.8
    assert ratio == 643 / 319 and low < ratio < high


@pytest.mark.parametrize(
    ("on_time", "late", "answer"),
    [
        *[(59, 0, "meets"), (58, 0, "too few samples"), (0, 0, "too few samples"), (0, 1, "too few samples")],
        *[(0, 2, "misses"), (196, 4, "meets"), (190, 10, "too few samples"), (183, 17, "misses")],
    ],
)
def test_a_budget_is_answered_only_when_the_samples_can_tell(on_time, late, answer):
    found = against_budget([1.0] * on_time + [3.0] * late, 2.0)
    assert (found.answer, found.samples, found.late) == (answer, on_time + late, late)
