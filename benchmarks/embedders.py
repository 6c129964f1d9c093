"""mpnet and ModernBERT on one batch of 32 texts: jagged beside transformers, packing included."""

import argparse
from functools import partial
from pathlib import Path

import torch
import transformers
from common import announce, measure, target
from transformers import AutoModel, AutoTokenizer

import workbench as wb
from workbench.data.batches import padding_share, place
from workbench.data.samples import FOLDER
from workbench.measure.parity.outputs import ParityChecker

MODELS = ["sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"]


def run_case(name: str, texts: list[str], device: torch.device) -> None:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    model = AutoModel.from_pretrained(name, dtype=dtype).to(device)
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, truncation=True, return_tensors="pt")
    batch, fast = place(dict(batch), device, dtype), wb.jagged.substitute(model)
    status = (
        ParityChecker(wb.load(model), [batch], lambda batch: model(**batch)).check(lambda batch: fast(**batch)).status
    )
    calls = {"transformers": partial(model, **batch), "jagged": partial(fast, **batch)}
    times = measure(f"{name}, {padding_share([batch]):.0%} padding; parity: {status}", calls, device, 60)
    target(times, "jagged", "transformers", 2.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--texts", type=Path, default=FOLDER / "texts.txt", help="its first 32 lines are used")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    announce(arguments.device)
    with torch.no_grad():
        for name in arguments.models:
            run_case(name, wb.read_inputs(arguments.texts)[:32], arguments.device)
