"""Whether the timer can be trusted: a model against a copy of itself, and against a copy slowed by a known factor."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from common import announce
from transformers import PreTrainedModel

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.measure import timing
from workbench.records import direction
from workbench.report.phrases import speed

FACTOR = 1.5
# Bursts of uneven length, which disturb a benchmark more than a steady load does.
LOAD = """
import random, time
while True:
    end = time.time() + random.uniform(0.05, 1)
    while time.time() < end: pass
    time.sleep(random.uniform(0, 0.3))
"""


def itself(model: PreTrainedModel) -> PreTrainedModel:
    return model


def slowed(model: PreTrainedModel) -> Callable[..., Any]:
    def run(**batch: Any) -> Any:
        start = time.perf_counter()
        output = model(**batch)
        end = start + FACTOR * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return output

    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--loaded", action="store_true", help="with another process using the machine")
    parser.add_argument("--seconds", type=float, default=timing.BUDGET_S, help="the most that each run is timed for")
    arguments = parser.parse_args()
    timing.BUDGET_S = arguments.seconds
    subject, texts = wb.load("sentence-transformers/all-MiniLM-L6-v2"), wb.read_inputs(FOLDER / "texts.txt")[:4]
    announce(torch.device(subject.device))
    reports = []
    with ExitStack() as stack:
        if arguments.loaded:
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", LOAD])).kill)
        for _ in range(arguments.runs):
            reports.append(report := wb.compare(subject, [itself, slowed], texts))
            print(f"  {speed(report['itself'])}; slowed {1 / report['slowed'].speedup:.2f}×", flush=True)
    different = sum(direction(report["itself"]) != 0 for report in reports)
    near = sum(abs(1 / report["slowed"].speedup / FACTOR - 1) <= 0.1 for report in reports)
    print(f"Of {len(reports)} runs, {different} called the model different from itself (target: 1 in 20 at most),")
    print(f"{near} measured a slowing of {FACTOR}× within 10%, and {sum(r.noisy for r in reports)} were called noisy.")
