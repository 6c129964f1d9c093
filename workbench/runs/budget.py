"""Latency as a server would see it: the inputs as requests, each as often as it comes, from raw form to outputs."""

import random
import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from workbench.data.batches import place
from workbench.measure.parity.checker import Run
from workbench.measure.timing import timed
from workbench.records import Budget, BudgetAnswer
from workbench.runs.model_measurement import ModelMeasurement
from workbench.runs.work import Settings, Work
from workbench.stats import DOUBT, FEWEST_TO_MEET, chance_of_at_most
from workbench.tasks import Batch

FEWEST_SAMPLES, MOST_SAMPLES = 5, 300  # fewer batches than the first are timed again, which can show only a miss
ENOUGH_S = 60.0  # after which it ends, once a budget could have been met


def budget_notes(work: Work) -> Iterator[str]:
    """What these inputs cannot show about a budget, whatever their times."""
    workload, batch_size = work.workload, work.settings.batch_size
    if not work.settings.budget_ms:
        return
    if not workload.is_raw:
        yield "The inputs came as tensors, so the budget does not count preparing them."
    count = len(workload.display_names)
    if (fit := count // batch_size) < FEWEST_TO_MEET:
        other = f", or {FEWEST_TO_MEET} at a batch size of 1" if batch_size > 1 else ""
        if count >= FEWEST_TO_MEET:
            other = f", or use a batch size of {count // FEWEST_TO_MEET}"
        yield (
            f"These inputs can show that the budget is missed, but not that it is met. That takes {FEWEST_TO_MEET} "
            f"full batches, and they make {fit}. Give {FEWEST_TO_MEET * batch_size:,} inputs{other}."
        )


def check_budget(measurement: ModelMeasurement, settings: Settings) -> Iterator[float]:
    """After each batch, update every variant's budget, and yield the share that is done."""
    batch_size, budget_ms = settings.batch_size, settings.budget_ms
    if not budget_ms:
        return
    original, workload, order, start = measurement.original, measurement.workload, random.Random(0), time.perf_counter()
    rows, device = list(range(len(workload.display_names))), measurement.device
    count, batches = max(FEWEST_SAMPLES, min(MOST_SAMPLES, len(rows) // batch_size)), list[list[int]]()
    while len(batches) < count:
        order.shuffle(rows)  # a file that is sorted by length would hide the padding
        batches += [rows[i * batch_size : (i + 1) * batch_size] for i in range(max(1, len(rows) // batch_size))]
    for candidate in measurement.running:
        candidate.requests_ms = []

    def prepared(chosen: list[int]) -> Batch:
        return place(workload.encode(chosen), device, original.subject.dtype)

    def request(run: Run, chosen: list[int], prompt: Batch) -> None:
        run(prepared(chosen) | prompt if prompt else prepared(chosen))

    for done, chosen in enumerate(batches[:count], 1):
        prompt = original.prompt_for(prepared(chosen)) if original.decoding else {}
        for candidate, variant in order.sample(list(measurement.running.items()), len(measurement.running)):
            measurement.check_cancelled()
            with measurement.guard(candidate, "While it was being measured: "):
                candidate.requests_ms.append(timed(partial(request, variant.run, chosen, prompt), device)[1])
                candidate.update(budget=against_budget(candidate.requests_ms, budget_ms))
                measurement.note_what_ran(candidate)
        yield done / count
        late = min(sum(ms > budget_ms for ms in candidate.requests_ms) for candidate in measurement.running)
        if chance_of_at_most(late - 1, done) > 1 - 1e-6:  # every one misses, beyond doubt
            return
        if done >= FEWEST_TO_MEET and time.perf_counter() - start > ENOUGH_S:
            return


def against_budget(samples_ms: Sequence[float], budget_ms: float) -> Budget:
    """An exact binomial test each way, which assumes nothing about the shape of the latencies."""
    count, late = len(samples_ms), sum(sample > budget_ms for sample in samples_ms)
    answer: BudgetAnswer = "too few samples"
    if chance_of_at_most(late, count) <= DOUBT:
        answer = "meets"
    elif 1 - chance_of_at_most(late - 1, count) < DOUBT - 1e-9:
        answer = "misses"
    return Budget(answer, float(np.percentile(samples_ms, 95)) if count else None, count, late)
