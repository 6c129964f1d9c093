"""Whether the 95th percentile of a latency is within a budget, and whether the samples are enough to tell."""

import math
from collections.abc import Sequence

import numpy as np

from workbench.measure.findings import Budget, BudgetAnswer

TAIL = 0.05  # the share of calls that may pass the budget
DOUBT = 0.05  # how often a latency that sits right at the budget may get each definite answer
FEWEST_TO_MEET = math.ceil(math.log(DOUBT) / math.log(1 - TAIL))


def chance_of_at_most(late: int, count: int) -> float:
    """That so few of `count` calls are late, if the 95th percentile were exactly the budget."""
    return sum(math.comb(count, k) * TAIL**k * (1 - TAIL) ** (count - k) for k in range(late + 1))


def against_budget(samples_ms: Sequence[float], budget_ms: float) -> Budget:
    """An exact binomial test each way, which assumes nothing about the shape of the latencies."""
    count, late = len(samples_ms), sum(sample > budget_ms for sample in samples_ms)
    answer: BudgetAnswer = "too few samples"
    if chance_of_at_most(late, count) <= DOUBT:
        answer = "meets"
    elif 1 - chance_of_at_most(late - 1, count) < DOUBT - 1e-9:
        answer = "misses"
    return Budget(answer, float(np.percentile(samples_ms, 95)) if count else None, count, late)
