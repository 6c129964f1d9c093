"""Latency as a server would see it: each distinct batch once, from raw inputs to outputs."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from workbench.measure.tail import FEWEST_TO_MEET, against_budget, chance_of_at_most
from workbench.measure.timing import timed
from workbench.models.batches import place
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.workload import Batch, Workload
from workbench.study.entry import Entry

MOST_SAMPLES = 300
ENOUGH_S = 60.0  # after which it ends, once a budget could have been met


def serve(
    subject: Subject,
    workload: Workload,
    decoding: Decoding | None,
    batch_size: int,
    entries: Sequence[Entry],
    budget_ms: float,
    pause: Callable[[], None],
) -> Iterator[float]:
    """After each batch, update every entry's budget, and yield the share that is done. Only full batches count."""
    order, start = random.Random(0), time.perf_counter()
    rows = list({key: row for row, key in enumerate(workload.keys)}.values())
    order.shuffle(rows)  # a file that is sorted by length would hide the padding
    count = min(MOST_SAMPLES, len(rows) // batch_size)
    samples: list[list[float]] = [[] for _ in entries]

    def record() -> None:
        for entry, times in zip(entries, samples, strict=True):
            entry.result = replace(entry.result, budget=against_budget(times, budget_ms))

    def prepared(chosen: list[int]) -> Batch:
        return place(workload.encode(chosen), subject.device, subject.dtype)

    def request(entry: Entry, chosen: list[int], prompt: Batch) -> None:
        entry.try_batch(prepared(chosen) | prompt)

    record()
    for done in range(1, count + 1):
        chosen = rows[(done - 1) * batch_size : done * batch_size]
        prompted = decoding.prompted(subject.model, prepared(chosen)) if decoding else {}
        prompt = {name: value for name, value in prompted.items() if name == "decoder_input_ids"}
        for index in order.sample(range(len(entries)), len(entries)):
            pause()
            samples[index].append(timed(partial(request, entries[index], chosen, prompt), subject.device)[1])
        record()
        yield done / count
        late = min(sum(ms > budget_ms for ms in times) for times in samples)
        if chance_of_at_most(late - 1, done) > 1 - 1e-6:  # every one misses, beyond doubt
            return
        if done >= FEWEST_TO_MEET and time.perf_counter() - start > ENOUGH_S:
            return
