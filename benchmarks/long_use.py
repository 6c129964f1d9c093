"""Thirty runs over changing models in one process; and the time and memory of ten times the texts."""

import argparse
import itertools
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path

import psutil

import workbench as wb
from workbench.measure import timing
from workbench.models.samples import FOLDER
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


def ten_times_the_texts() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for count in (1000, 10_000, 20_000):
            print(pool.apply(check_all, [count]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("runs", "texts"))
    timing.BUDGET_S = 0  # the races' fewest rounds
    thirty_runs() if parser.parse_args().part == "runs" else ten_times_the_texts()
