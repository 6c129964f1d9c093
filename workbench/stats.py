"""Intervals: of a median time, of a 95th percentile against a budget, and of a fall in quality."""

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

FEWEST_ROUNDS = 3
# Two copies of one model differ by about this much for a whole run (where their weights lie, say), and no number of
# rounds averages that out. Every speed-up's interval is widened by it.
STANDING_BIAS = 1.02
_STUDENT_95 = {3: 4.303, 4: 3.182, 5: 2.776}  # by the number of samples
TAIL = 0.05  # the share of calls that may pass the budget
DOUBT = 0.05  # how often a latency that sits right at the budget may get each definite answer
RESAMPLES = 1000
FEWEST_TO_MEET = math.ceil(math.log(DOUBT) / math.log(1 - TAIL))


def median_interval(samples: Sequence[float]) -> tuple[float, float] | None:
    """An interval that holds the median of positive samples at least 95% of the time. None under three samples.

    From six samples on it is a pair of order statistics, which assumes nothing about the noise. No pair of fewer
    reaches 95%, so there it is Student's interval on the logarithms, widened to hold every sample.
    """
    count, ordered = len(samples), sorted(samples)
    if count < FEWEST_ROUNDS:
        return None
    if count in _STUDENT_95:
        logs = [math.log(sample) for sample in samples]
        centre, reach = statistics.mean(logs), _STUDENT_95[count] * statistics.stdev(logs) / math.sqrt(count)
        return min(math.exp(centre - reach), ordered[0]), max(math.exp(centre + reach), ordered[-1])
    trim, ways = 0, 1
    while (ways := ways + math.comb(count, trim + 1)) / 2**count <= 0.025:
        trim += 1
    return ordered[trim], ordered[-1 - trim]


def speedup(baseline: Sequence[float], variant: Sequence[float]) -> tuple[float | None, tuple[float, float] | None]:
    """The median of the ratios within each round, and its interval."""
    ratios = [before / after for before, after in zip(baseline, variant, strict=True)]
    interval = median_interval(ratios)
    return (
        statistics.median(ratios) if ratios else None,
        interval and (interval[0] / STANDING_BIAS, interval[1] * STANDING_BIAS),
    )


def chance_of_at_most(late: int, count: int) -> float:
    """That so few of `count` calls are late, if the 95th percentile were exactly the budget."""
    return sum(math.comb(count, k) * TAIL**k * (1 - TAIL) ** (count - k) for k in range(late + 1))


def paired_bootstrap(counts: np.ndarray, statistic: Callable[[np.ndarray], float]) -> tuple[float, float]:
    """A seeded 95% interval of a statistic of the sum of the rows. Each row holds both sides' counts for one input."""
    kinds, repeats = np.unique(counts, axis=0, return_counts=True)
    draws, shares = np.random.default_rng(0), repeats / len(counts)
    values = [
        statistic(draws.multinomial(len(counts), shares) @ kinds) for _ in range(RESAMPLES if kinds[1:].size else 1)
    ]
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def inputs_to_decide(count: int, drop: float, interval: tuple[float, float], limit: float) -> int | None:
    """About how many inputs would tell which side of the limit a drop is on. None if `count` already does.

    Resampling cannot show a change that no input happened to have. Among n inputs, one that strikes 3 in n goes unseen
    one time in twenty, so it takes 3 / limit of them to be under a limit.
    """
    low, high = interval
    fewest = math.ceil(3 / max(limit, 1e-3) - 1e-9) if drop <= limit else 0
    if count >= fewest and (low > limit or high <= limit):
        return None
    reach, gap = high - drop if drop <= limit else drop - low, max(abs(limit - drop), limit / 10, 1e-3)
    needed = max(fewest, count + 1, math.ceil(count * (reach / gap) ** 2))
    step = 10 ** max(0, len(str(needed)) - 2)
    return math.ceil(needed / step) * step
