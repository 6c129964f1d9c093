"""Whisper on a CPU, one clip at a time, beside generate() and CTranslate2, each in its own process."""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jiwer
import torch
from common import announce, matmul_share, ratio, target
from generators import ctranslate2_search
from processes import Contestant, Processes
from transformers import logging

import workbench as wb
from workbench.data.inputs import prepare
from workbench.data.samples import FOLDER
from workbench.kernels import machine
from workbench.measure.timing.profile import onnx_profile
from workbench.models.generation import decoding_of
from workbench.models.generation.settings import prompt_length
from workbench.optimizations.onnx.export import open_file
from workbench.tasks import Batch
from workbench.units import duration

# For each model: its contestants, with the float32 one to hold the others' words to first; its beams; and its target.
CASES = {
    "tiny": (("generate() fp32", "onnx fp32", "jagged fp32"), (4,), ("jagged fp32", "generate() fp32", 4.5)),
    "base": (
        ("jagged fp32", "CTranslate2 int8", "onnx int8", "jagged int8"),
        (1, 4),
        ("jagged int8", "CTranslate2 int8", 2.0),
    ),
}


def build(name: str, label: str, clips: list[Any], all_beams: tuple[int, ...], folder: Path) -> Contestant:
    logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    subject, (tool, precision) = wb.load(name, device="cpu"), label.split()
    (folder := folder / label).mkdir()
    path = wb.onnx.export(subject, folder / "model.onnx", precision) if tool == "onnx" else None
    runners = [wb.onnx.load(path, "cpu")] if path else []
    model = (
        wb.jagged.substitute(subject, None if precision == "fp32" else precision) if tool == "jagged" else subject.model
    )

    def search(beams: int) -> Callable[[Batch], list[list[int]]]:
        decoding = decoding_of(subject.model, {"num_beams": beams})
        if tool == "CTranslate2":
            (own := folder / str(beams)).mkdir()
            return ctranslate2_search(subject, decoding, own, precision)

        def run(batch: Batch) -> list[list[int]]:
            found = runners[-1].generate(**batch, num_beams=beams) if path else decoding.generate(model, batch)
            return found[:, prompt_length(subject.model, batch) :].tolist()

        return run

    def floor(call: Callable[[], Any]) -> float:
        assert path
        runners.append(open_file(path, torch.device("cpu"), trace=folder / "trace"))
        call()
        profile = onnx_profile(runners.pop().session.end_trace())
        print("    its profile:", ", ".join(f"{each.name} {each.share:.0%}" for each in profile.operators), flush=True)
        return profile.product_share

    english = decoding_of(subject.model, {"language": "en"})
    batches = [english.prompted(subject.model, batch) for batch in prepare(subject, clips, 1, None).batches]
    calls = {str(beams): [partial(run, batch) for batch in batches] for beams in all_beams for run in [search(beams)]}
    decode = partial(subject.tokenizer.decode, skip_special_tokens=True)
    texts = {work: [decode(call()[0]).strip() for call in steps] for work, steps in calls.items()}
    return Contestant(calls, texts, floor if path else matmul_share if tool == "jagged" else None)


def contest(size: str, clips: list[Any], rounds: int, with_onnx: bool, folder: Path) -> None:
    (labels, all_beams, goal), name = CASES[size], f"openai/whisper-{size}"
    labels = tuple(label for label in labels if with_onnx or not label.startswith("onnx"))
    processes = Processes({label: partial(build, name, label, clips, all_beams, folder) for label in labels})
    for work in map(str, all_beams):
        times = processes.times(work, rounds)
        print(f"\n{name}, {work} beams, {len(clips)} clips one by one")
        for label, samples in times.items():
            errors = jiwer.wer(*(processes.outputs[each][work] for each in (labels[0], label)))
            floor, gain = (
                processes.floor_ms(label, work, times),
                ratio(times, label, labels[0])[1] * (label != labels[0]),
            )
            line = f"  {label:18}{duration(statistics.median(samples)):>9} {gain:19} {errors:.1%} word errors"
            print(f"{line}; floor {duration(floor)}" if floor else line, flush=True)
        if set(goal[:2]) <= times.keys():
            target(times, *goal)
    processes.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--clips", type=Path, default=FOLDER, help="a folder of English speech")
    parser.add_argument("--count", type=int, default=4, help="of clips")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--without-onnx", action="store_true")
    arguments = parser.parse_args()
    announce(torch.device("cpu"))
    print(f"Instructions: {machine.host()}")
    for key in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            found = list(itertools.islice(wb.read_inputs(arguments.clips), arguments.count))
            contest(key, found, arguments.rounds, not arguments.without_onnx, Path(scratch))
