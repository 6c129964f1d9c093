"""The scripted tensorizer: its ids and speed beside the Hub's, its growth, and its share of a joined model."""

import argparse
import functools
import random
import statistics
import string
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import announce, measure, ratio
from transformers import AutoModel, AutoTokenizer

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.hub.reading import reading
from workbench.measure.parity.differences import relative_errors
from workbench.measure.thresholds import FLOAT32_TOLERANCE
from workbench.runs.tokenization import SideBySide

CPU = torch.device("cpu")
XLM_R, ROBERTA = "FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"
LENGTHS = (1_000, 10_000, 200_000)
LOADING = (
    "import sys, time, torch; t = time.perf_counter(); torch.jit.load(sys.argv[1]); print(time.perf_counter() - t)"
)


def met(condition: bool) -> str:
    return "met" if condition else "MISSED"


def warm(calls: dict[str, Any]) -> dict[str, Any]:
    for call in [*calls.values()] * 2:  # TorchScript optimizes during its first two calls
        call()
    return calls


def tokenizer(name: str, texts: list[str]) -> None:
    both, rows = SideBySide(name), [[text] for text in texts]
    uncut = both.hub(texts, add_special_tokens=False, verbose=False).input_ids
    same = sum(
        row.same and both.scripted.tokenizer(row.sentences[0]) == ids
        for row, ids in zip(both.rows(rows), uncut, strict=True)
    )
    print(f"\n{name}\n  target: the Hub's ids on every text: {same} of {len(rows)}, {met(same == len(rows))}")
    for batch in (rows[:1], rows):
        measure(
            f"A batch of {len(batch)}", warm(dict(zip(("scripted", "Hub"), both.calls(batch), strict=True))), CPU, 2
        )

    with tempfile.TemporaryDirectory() as folder:
        path = wb.tensorizer.save(both.scripted, Path(folder, "tensorizer.pt"))
        seconds = float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", LOADING, path]))
        print(f"\nIts file is {path.stat().st_size / 1e6:.1f} MB.")
    print(f"  target: a new process loads it within 5 s: {seconds:.2f} s, {met(seconds < 5)}")

    prose, letters = " ".join(texts), "".join(random.Random(0).choices(string.ascii_lowercase, k=LENGTHS[-1]))
    kinds = {
        "prose": prose[:1000] * 200,
        "one random word": letters,
        "full-width words": "\uff4f\uff4b\u3000" * LENGTHS[-1],
    }
    for kind, text in kinds.items():
        calls = {f"{n:,}": functools.partial(both.scripted.tokenizer, text[:n]) for n in LENGTHS}
        times = measure(f"Characters of {kind}", calls, CPU, 1)
        each = [statistics.median(samples) * 1e3 / n for samples, n in zip(times.values(), LENGTHS, strict=True)]
        growth, shown = max(each) / each[0], ", ".join(f"{value:.1f}" for value in each)
        print(f"  target: linear, so under 2× the cost per character: {shown} µs, {growth:.2f}×, {met(growth < 2)}")


def joined(texts: list[str]) -> None:
    """With no head, since the head of 250,002 words would make tokenizing's share look smaller."""
    with reading(XLM_R):
        hub, model = AutoTokenizer.from_pretrained(XLM_R), AutoModel.from_pretrained(XLM_R, dtype=torch.float32)
    module = wb.tensorizer.join(wb.load(model, hub))

    def original(batch: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = hub(batch, padding=True, truncation=True, return_tensors="pt")
        return model(**inputs).last_hidden_state, inputs.attention_mask.bool()

    for batch in (texts[:1], texts[:: max(1, len(texts) // 12)]):
        rows = [[text] for text in batch]
        (expected, real), actual = original(batch), module(rows)
        calls = {
            "Hub tokenizer and transformers": functools.partial(original, batch),
            "joined": functools.partial(module, rows),
            "its tensorizer": functools.partial(module.tensorizer, rows),
        }
        warm({"its tensorizer": calls["its tensorizer"]})
        times = measure(f"{XLM_R}, a batch of {len(batch)}, {1 - real.float().mean():.0%} padding", calls, CPU, 5)
        share, error = ratio(times, "joined", "its tensorizer")[0], relative_errors(expected[real], actual[real]).max()
        print(f"  target: tokenizing under 25% of the time: {share:.1%}, {met(share < 0.25)}")
        print(
            f"  target: relative error within {FLOAT32_TOLERANCE:.0e}: {error:.1e}, {met(error <= FLOAT32_TOLERANCE)}"
        )


if __name__ == "__main__":
    parts = {
        "xlm-r": functools.partial(tokenizer, XLM_R),
        "roberta": functools.partial(tokenizer, ROBERTA),
        "joined": joined,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, default=FOLDER / "texts.txt", help="a file that read_inputs takes")
    parser.add_argument("--text", metavar="COLUMN", help="the column of texts, in a table")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    announce(CPU)
    with torch.no_grad():
        for name in [arguments.only] if arguments.only else parts:
            parts[name](wb.read_inputs(arguments.texts, arguments.text))
