"""Latency as a server would see it: each distinct batch once, from raw inputs to outputs."""

import random
import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from workbench.data.batches import Workload, place
from workbench.measure.timing import timed
from workbench.report.data import Budget, BudgetAnswer
from workbench.runs.measurement import Candidate
from workbench.runs.model_measurement import ModelMeasurement
from workbench.stats import DOUBT, FEWEST_TO_MEET, chance_of_at_most
from workbench.tasks import Batch

MOST_SAMPLES = 300
FAR_OVER = 1.5  # a median this many times the budget misses it, however few the samples
ENOUGH_S = 60.0  # after which it ends, once a budget could have been met


def why_undecidable(workload: Workload, batch_size: int) -> str | None:
    """If these inputs cannot show that a budget is met, whatever their times."""
    distinct = len(set(workload.keys))
    if (fit := distinct // batch_size) >= FEWEST_TO_MEET:
        return None
    other = f", or {FEWEST_TO_MEET} at a batch size of 1" if batch_size > 1 else ""
    if distinct >= FEWEST_TO_MEET:
        other = f", or use a batch size of {distinct // FEWEST_TO_MEET}"
    return (
        f"These inputs can show that the budget is missed, but not that it is met. That takes {FEWEST_TO_MEET} "
        f"distinct full batches, and they make {fit}. Give {FEWEST_TO_MEET * batch_size:,} distinct inputs{other}."
    )


def check_budget(measurement: ModelMeasurement, batch_size: int, budget_ms: float) -> Iterator[float]:
    """After each batch, update every variant's budget, and yield the share that is done. Only full batches count."""
    original, workload, order, start = measurement.original, measurement.workload, random.Random(0), time.perf_counter()
    rows = list({key: row for row, key in enumerate(workload.keys)}.values())
    order.shuffle(rows)  # a file that is sorted by length would hide the padding
    count, device = min(MOST_SAMPLES, len(rows) // batch_size), measurement.device
    samples: dict[Candidate, list[float]] = {candidate: [] for candidate in measurement.running}
    medians = {c: result.latency_ms for c, result in zip(samples, measurement.results(list(samples)), strict=True)}

    def prepared(chosen: list[int]) -> Batch:
        return place(workload.encode(chosen), device, original.subject.dtype)

    def request(candidate: Candidate, chosen: list[int], prompt: Batch) -> None:
        assert candidate.variant
        candidate.variant.run(prepared(chosen) | prompt)

    for candidate in samples:
        candidate.update(budget=against_budget([], budget_ms, medians[candidate]))
    for done in range(1, count + 1):
        chosen = rows[(done - 1) * batch_size : done * batch_size]
        prompted = original.prompted(prepared(chosen)) if original.decoding else {}
        prompt = {name: value for name, value in prompted.items() if name == "decoder_input_ids"}
        for candidate in order.sample(measurement.running, len(measurement.running)):
            measurement.check_cancelled()
            with measurement.guard(candidate, "While it was being measured: "):
                samples[candidate].append(timed(partial(request, candidate, chosen, prompt), device)[1])
                candidate.update(budget=against_budget(samples[candidate], budget_ms, medians[candidate]))
                measurement.note_what_ran(candidate)
        yield done / count
        late = min(sum(ms > budget_ms for ms in samples[candidate]) for candidate in measurement.running)
        if chance_of_at_most(late - 1, done) > 1 - 1e-6:  # every one misses, beyond doubt
            return
        if done >= FEWEST_TO_MEET and time.perf_counter() - start > ENOUGH_S:
            return


def against_budget(samples_ms: Sequence[float], budget_ms: float, median_ms: float | None = None) -> Budget:
    """An exact binomial test each way, which assumes nothing about the shape of the latencies.

    `median_ms` is from the rounds, which leave out preparing the inputs and so can only be shorter.
    """
    count, late = len(samples_ms), sum(sample > budget_ms for sample in samples_ms)
    answer: BudgetAnswer = "too few samples"
    if chance_of_at_most(late, count) <= DOUBT:
        answer = "meets"
    elif 1 - chance_of_at_most(late - 1, count) < DOUBT - 1e-9 or (median_ms or 0) > FAR_OVER * budget_ms:
        answer = "misses"
    return Budget(answer, float(np.percentile(samples_ms, 95)) if count else None, count, late)
