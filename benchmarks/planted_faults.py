"""Whether the checker can be trusted on real models: no planted fault may pass, and every honest variant must."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from common import announce
from transformers import AutoModel, AutoTokenizer, logging

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.measure.environment import exclusive
from workbench.models.loading import Subject
from workbench.records import Result
from workbench.runs.catalog import resolve
from workbench.runs.model_measurement import ModelMeasurement, Original
from workbench.runs.work import Settings, Work

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from faults import as_lossy, faults_for, in_bfloat16, int8_weights

MODELS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "encoder": "answerdotai/ModernBERT-base",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "classifier": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "entities": "dslim/bert-base-NER",
    "answers": "distilbert/distilbert-base-cased-distilled-squad",
    "speech": "openai/whisper-tiny",
    "translation": "google-t5/t5-small",
    "text": "distilbert/distilgpt2",
}
PRECISIONS = ("float32", "float16", "bfloat16", "lossy")


def load(task: str, dtype: str) -> Subject:
    name = MODELS[task]
    if task == "encoder":  # without its masked-word head
        return wb.load(AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name), dtype=dtype)
    return wb.load(name, dtype=dtype)


def inputs_for(task: str, subject: Subject, count: int) -> list[Any]:
    """Of the built-in samples, the shortest: half precision is slow on most CPUs."""
    if subject.task.takes == "audio":
        return sorted(FOLDER.glob("*.flac"))[:2]
    pairs = subject.task.takes == "pairs"
    items = (
        wb.read_inputs(FOLDER / "pairs.tsv", "question", "passage") if pairs else wb.read_inputs(FOLDER / "texts.txt")
    )
    items = sorted(items, key=lambda item: len("".join(item)))[:: 5 if subject.task.generates else 1][:count]
    if task == "text":  # after a whole sentence, distilgpt2 writes only line breaks
        return [" ".join(text.split()[: 2 + len(text.split()) // 2]).rstrip(".?!") for text in items]
    return [f"translate English to German: {text}" for text in items] if task == "translation" else items


def run(task: str, precision: str, count: int) -> tuple[list[Result], list[Result]]:
    original = Original.of(subject := load(task, precision.replace("lossy", "float32")), None)
    inputs = inputs_for(task, subject, count // 4 if subject.task.generates else count)
    work = Work.prepare(original, inputs, Settings())
    cut = int(0.6 * max(work.workload.lengths))
    faults, honest = faults_for(subject, cut), ["jagged" if task != "speech" else "bettertransformer"]
    if precision == "lossy":
        faults, honest = list(map(as_lossy, faults)), [wb.lossy(int8_weights), wb.lossy(in_bfloat16)]
        honest += ["onnx:int8"] if task != "encoder" else []  # which would be traced
    with exclusive(subject.device):
        measurement = ModelMeasurement(work.original, work.workload, check_cancelled=lambda: None, is_timed=False)
        measurement.start(work.original.baseline())
        for name, build in work.original.builders(resolve([*faults, *honest]), {}).items():
            measurement.check({name: build})
            measurement.recheck()
            measurement.release()
    results = list(measurement.results()[1:])
    return results[: len(faults)], results[len(faults) :]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--inputs", type=int, default=16, help="for each encoder; a generator gets a quarter")
    parser.add_argument("--reasons", action="store_true", help="print every result's, and not only the wrong ones'")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    announce(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    totals = [0, 0, 0, 0]
    for task in arguments.only:
        for precision in arguments.precisions:
            faults, honest = run(task, precision, arguments.inputs)
            caught, passed = [r for r in faults if r.status == "mismatch"], [r for r in honest if r.kept_parity]
            counts = len(caught), len(faults), len(passed), len(honest)
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
            print("{:12}{:9} {} of {} faults caught, {} of {} honest pass".format(task, precision, *counts), flush=True)
            for result in (*faults, *honest):
                if arguments.reasons or not any(result is right for right in (*caught, *passed)):
                    print(f"    {result.name}: {result.status}. {result.reason}", flush=True)
    print("target: all of both. {} of {} faults caught, {} of {} honest variants pass".format(*totals))
