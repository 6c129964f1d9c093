"""The statistics of timing: medians with their intervals, and whether a 95th percentile is within a budget."""

import math
import statistics
from collections.abc import Sequence

FEWEST_ROUNDS = 3
# Two copies of one model differ by about this much for a whole run (where their weights lie, say), and no number of
# rounds averages that out. Every speed-up's interval is widened by it.
STANDING_BIAS = 1.02
_STUDENT_95 = {3: 4.303, 4: 3.182, 5: 2.776}  # by the number of samples
TAIL = 0.05  # the share of calls that may pass the budget
DOUBT = 0.05  # how often a latency that sits right at the budget may get each definite answer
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
