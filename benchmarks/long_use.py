"""Memory over long use: thirty runs over changing models, ten times the texts, and batches of changing shapes."""

import argparse
import itertools
import multiprocessing
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModel, AutoTokenizer

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.measure import timing
from workbench.units import size_text

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]
TEXTS = wb.read_inputs(FOLDER / "texts.txt")


def thirty_runs() -> None:
    process = psutil.Process()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        for number, name in enumerate(itertools.islice(itertools.cycle(MODELS), 30), 1):
            wb.compare(name, inputs=[text[:80] for text in TEXTS[number % 8 :][:4]])
            if number % 9 == 3:
                files = len(list(Path(tempfile.tempdir).rglob("*")))
                print(
                    f"after run {number}: {process.memory_info().rss / 1e6:,.0f} MB, {threading.active_count()} Python "
                    f"threads, {process.num_threads()} in all, {files} temporary files",
                    flush=True,
                )


def check_all(count: int) -> str:
    """Run it in a process of its own."""
    timing.BUDGET_S, subject, process = 0, wb.load(MODELS[0]), psutil.Process()
    texts = [f"{number} {text[:60]}" for number, text in zip(range(count), itertools.cycle(TEXTS))]
    wb.compare(subject, ["jagged"], texts[:32])
    start, before, sizes = time.perf_counter(), process.memory_info().rss, []
    report = wb.compare(
        subject, ["jagged"], texts, sample="all", watch=lambda _: sizes.append(process.memory_info().rss)
    )
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        saved = report.save(Path(folder, "run.json")).stat().st_size
    added = size_text(max(sizes) - before)
    return f"{count:,} texts: {seconds:.0f} s, {added} more memory, a report of {size_text(saved)}"


@torch.no_grad()
def serve(name: str) -> str:
    """A thousand batches of 1 to 32 texts, each cut to 240 characters or fewer. Run it in a process of its own."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODELS[0]), AutoModel.from_pretrained(MODELS[0])
    model = wb.jagged.substitute(model) if name == "jagged" else model
    dice, process, sizes, start = random.Random(0), psutil.Process(), [], time.perf_counter()
    for _ in range(1001):
        texts = [text[: dice.randint(10, 240)] for text in dice.choices(TEXTS, k=dice.randint(1, 32))]
        model(**tokenizer(texts, padding=True, return_tensors="pt"))
        sizes.append(process.memory_info().rss)
    added = ", ".join(size_text(max(sizes[: count + 1]) - sizes[0]) for count in (100, 500, 1000))
    return f"{name}: {time.perf_counter() - start:.0f} s; after 100, 500 and 1,000 batches, {added} more memory"


def each_in_a_process(measure: Callable[[Any], str], cases: Iterable[Any]) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in cases:
            print(pool.apply(measure, [case]), flush=True)


PARTS: dict[str, Callable[[], None]] = {
    "runs": thirty_runs,
    "texts": partial(each_in_a_process, check_all, (1000, 10_000, 20_000)),
    "shapes": partial(each_in_a_process, serve, ("transformers", "jagged")),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    timing.BUDGET_S = 0  # the fewest rounds
    PARTS[parser.parse_args().part]()
