"""The model measured against a copy of itself, which should read "no measurable difference"."""

import argparse

import torch
from common import announce
from transformers import PreTrainedModel

import workbench as wb
from workbench.study.verdict import direction, speed


def itself(model: PreTrainedModel) -> PreTrainedModel:
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    subject = wb.load("sentence-transformers/all-MiniLM-L6-v2")
    announce(torch.device(subject.device))
    results = []
    for _ in range(runs):
        results.append(wb.compare(subject, [itself])["itself"])
        print(f"  {speed(results[-1])}, {len(results[-1].rounds_ms)} rounds", flush=True)
    print(f"No measurable difference in {sum(direction(result) == 0 for result in results)} of {runs} runs.")
