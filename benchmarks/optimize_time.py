"""How long `optimize` takes on speech, a chat model and images, where the time goes, and how its progress moves."""

import argparse
import itertools
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from common import announce
from long_recordings import record
from transformers import logging

import workbench as wb
from workbench.data.samples import FOLDER

MODELS = {
    "whisper": "openai/whisper-tiny",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "vit": "google/vit-base-patch16-224",
}
MOST_S, SPEECH_MINUTES = 120, 2


def search(name: str, inputs: Any, max_drop: float | None) -> None:
    print(f"\n{name}, with max_drop={max_drop}", flush=True)
    start = time.perf_counter()
    told: list[tuple[float, str, float]] = []  # the seconds so far, the step, and the share that is done

    def watch(progress: Any) -> None:
        if progress.is_estimate:
            return
        seconds, step = time.perf_counter() - start, re.sub(r" \(.*?\)|: round.*", "", progress.message)
        if not told or step != told[-1][1]:
            print(f"  {seconds:5.1f} s {progress.fraction:4.0%} {step}", flush=True)
        told.append((seconds, step, progress.fraction))

    best = wb.optimize(name, inputs, max_drop=max_drop, device="cpu", watch=watch)
    told.append((seconds := time.perf_counter() - start, "", 1.0))
    print(" ", best.verdict, *(note for note in best.report.notes if re.search("dropped|not tried|apart", note)))
    moves = [next(same)[0] for _, same in itertools.groupby(told, key=lambda each: f"{each[2]:.0%}")]
    print(f"  The percentage stood still for {max(b - a for a, b in itertools.pairwise(moves)):.0f} s at most.")
    print(f"  target: within {MOST_S} s: {seconds:.0f} s, {'met' if seconds <= MOST_S else 'MISSED'}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--clips", type=Path, default=FOLDER, help="a folder of English speech")
    parser.add_argument("--max-drop", type=float)
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    announce(torch.device("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        for key in arguments.models:
            inputs = None  # the built-in sample
            if key == "whisper":
                inputs = [Path(scratch, "speech.wav")]
                record(inputs[0], wb.read_inputs(arguments.clips), SPEECH_MINUTES)
            wb.load(MODELS[key], device="cpu")  # so that no download is timed
            search(MODELS[key], inputs, arguments.max_drop)
