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
UNSEEN = 3  # among n inputs, a change that strikes 3 in n goes unseen one time in twenty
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
    """The ratio of the two median times, which are the ones that are shown, and its interval.

    The interval is that of the ratios within each round, where a machine's drift cancels. It is widened to hold the
    ratio of the medians, which noise can move out of it.
    """
    if not variant:
        return None, None
    ratio = statistics.median(baseline) / statistics.median(variant)
    interval = median_interval([before / after for before, after in zip(baseline, variant, strict=True)])
    return ratio, interval and (min(interval[0], ratio) / STANDING_BIAS, max(interval[1], ratio) * STANDING_BIAS)


def chance_of_at_most(late: int, count: int) -> float:
    """That so few of `count` calls are late, if the 95th percentile were exactly the budget."""
    return sum(math.comb(count, k) * TAIL**k * (1 - TAIL) ** (count - k) for k in range(late + 1))


def paired_bootstrap(counts: np.ndarray, statistic: Callable[[np.ndarray], float]) -> tuple[float, float]:
    """A seeded 95% interval of a statistic of the sum of the rows. Each row holds both sides' counts for one input.

    It is the Bayesian bootstrap, with one more input for each end: the one that pulls hardest that way. Plain
    resampling is too sure of a rare change. For a share of inputs, this gives Clopper and Pearson's exact interval.
    """
    kinds, repeats = np.unique(counts, axis=0, return_counts=True)
    total, draws = counts.sum(axis=0), np.random.default_rng(0)
    if len(kinds) == 1:
        return statistic(total), statistic(total)
    pulls = [statistic(total + kind) for kind in kinds]
    lowest, highest, lows, highs = kinds[np.argmin(pulls)], kinds[np.argmax(pulls)], [], []
    for _ in range(RESAMPLES):
        weights, extra = draws.gamma(repeats), draws.exponential()
        sums, scale = weights @ kinds, len(counts) / (weights.sum() + extra)
        lows.append(statistic(scale * (sums + extra * lowest)))
        highs.append(statistic(scale * (sums + extra * highest)))
    return float(np.percentile(lows, 2.5)), float(np.percentile(highs, 97.5))


def limit_to_be_sure(count: int, interval: tuple[float, float]) -> float:
    """The tightest limit that a drop with this interval, on so many inputs, is shown to be within."""
    return min(1.0, max(interval[1], UNSEEN / max(1, count)))


def inputs_to_decide(count: int, drop: float, interval: tuple[float, float], limit: float) -> int | None:
    """About how many inputs would tell which side of the limit a drop is on. None if `count` already does.

    Resampling cannot show a change that no input happened to have. So it takes 3 / limit inputs to be under a limit,
    whatever the interval says.
    """
    low, high = interval
    fewest = math.ceil(UNSEEN / max(limit, 1e-3) - 1e-9) if drop <= limit else 0
    if count >= fewest and (low > limit or high <= limit):
        return None
    reach, gap = high - drop if drop <= limit else drop - low, max(abs(limit - drop), limit / 10, 1e-3)
    needed = max(fewest, count + 1, math.ceil(count * (reach / gap) ** 2))
    step = 10 ** max(0, len(str(needed)) - 2)
    return math.ceil(needed / step) * step
