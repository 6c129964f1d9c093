"""Both conversions on real checkpoints: their parity on eight inputs, and the memory that they add to the weights'."""

import argparse
import gc

import torch
from torch import Tensor

import workbench as wb
from workbench.data.inputs import prepare
from workbench.data.samples import for_subject
from workbench.measure.parity.outputs import ParityChecker

MODELS = [
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilbert-base-cased-distilled-squad",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "facebook/bart-large-mnli",
    "google/vit-base-patch16-224",
    "facebook/wav2vec2-base-960h",
]


def tensor_bytes() -> int:
    """Of every tensor alive, with shared storage counted once."""
    gc.collect()
    storages = [found.untyped_storage() for found in gc.get_objects() if issubclass(type(found), Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def check(name: str) -> None:
    subject = wb.load(name, device="cpu")
    model, sample = subject.model, for_subject(subject, 512)[1]
    longest = 96 if subject.task.takes_text else None
    workload = prepare(subject, sample[: 8 if longest else 2], 8, longest)
    checker = ParityChecker(subject, workload.batches, lambda batch: model(**batch), workload)
    weights = sum(weight.nbytes for weight in model.parameters())
    for how, convert in {"bettertransformer": wb.bettertransformer.convert, "jagged": wb.jagged.substitute}.items():
        if not wb.check(model)[how]:
            continue
        before = tensor_bytes()
        converted = convert(model)
        finding = checker.check(lambda batch, run=converted: run(**batch))
        added = (tensor_bytes() - before) / weights
        measures = "; ".join(found.text for found in (finding.parity.agreement, finding.parity.ranking) if found)
        print(
            f"{name}, {how}: {finding.status}. {finding.reason} {measures}. Adds {added:.0%} to the weights' memory.",
            flush=True,
        )
        del converted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    with torch.no_grad():
        for name in parser.parse_args().models:
            check(name)
