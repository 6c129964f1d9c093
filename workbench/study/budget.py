"""Latency as a server would see it: each distinct batch once, from raw inputs to outputs."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from workbench.measure.reference import Run
from workbench.measure.tail import FEWEST_TO_MEET, chance_of_at_most
from workbench.measure.timing import timed
from workbench.models.generation import Decoding
from workbench.models.inputs import place
from workbench.models.loading import Subject
from workbench.models.workload import Batch, Workload

MOST_SAMPLES = 300
ENOUGH_S = 60.0  # after which it ends, once a budget could have been met


def serve(
    subject: Subject,
    workload: Workload,
    decoding: Decoding | None,
    batch_size: int,
    runs: Mapping[str, Run],
    budget_ms: float,
    pause: Callable[[], None],
) -> Iterator[tuple[float, dict[str, list[float]]]]:
    """After each batch, the share that is done and each run's milliseconds so far. Only full batches count."""
    order, start = random.Random(0), time.perf_counter()
    rows = list({key: row for row, key in enumerate(workload.keys)}.values())
    order.shuffle(rows)  # a file that is sorted by length would hide the padding
    count = min(MOST_SAMPLES, len(rows) // batch_size)
    samples: dict[str, list[float]] = {name: [] for name in runs}

    def prepared(chosen: list[int]) -> Batch:
        return place(workload.encode(chosen), subject.device, subject.dtype)

    def request(run: Run, chosen: list[int], prompt: Batch) -> Any:
        return run(prepared(chosen) | prompt)

    for done in range(1, count + 1):
        chosen = rows[(done - 1) * batch_size : done * batch_size]
        prompted = decoding.prompted(subject.model, prepared(chosen)) if decoding else {}
        prompt = {name: value for name, value in prompted.items() if name == "decoder_input_ids"}
        for name in order.sample(list(runs), len(runs)):
            pause()
            samples[name].append(timed(partial(request, runs[name], chosen, prompt), subject.device)[1])
        yield done / count, samples
        late = min(sum(ms > budget_ms for ms in times) for times in samples.values())
        if chance_of_at_most(late - 1, done) > 1 - 1e-6:  # every one misses, beyond doubt
            return
        if done >= FEWEST_TO_MEET and time.perf_counter() - start > ENOUGH_S:
            return
