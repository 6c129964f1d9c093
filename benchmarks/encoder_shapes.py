"""The jagged encoder where it has least to gain, on BERT-base's shapes with random weights, packing included.

On a CPU: a batch of 1, and one with no padding. On CUDA, in float16: four shapes against the best of transformers, the
fused layer and torch.compile with CUDA graphs, and then a stream of batches whose shapes keep changing.
"""

import argparse
import statistics
import warnings
from functools import partial

import torch
from common import announce, measure, ratio, target
from encoders import BARE, bare_encoder
from transformers import BertConfig, BertModel

import workbench as wb
from workbench.data.batches import padding_share, place
from workbench.data.samples import random_tokens
from workbench.measure.parity.outputs import ParityChecker
from workbench.measure.timing import timed
from workbench.runs.operators.case import OperatorCase
from workbench.tasks import Batch


def ragged(rows: int, mean: int, longest: int) -> list[int]:
    """Log-normal lengths, and one of the longest."""
    return [longest, *OperatorCase("", rows - 1, mean, 1, longest=longest).lengths.tolist()]


def batch_of(model: BertModel, lengths: list[int]) -> Batch:
    return place(random_tokens(model.config, lengths), model.device, model.dtype)


def run_case(model: BertModel, lengths: list[int], least: float, budget_s: float) -> None:
    batch, jagged, peers = batch_of(model, lengths), wb.jagged.substitute(model), {"transformers": model}
    status = ParityChecker(wb.load(model), [batch], lambda batch: model(**batch)).check(lambda b: jagged(**b)).status
    if model.device.type == "cuda":
        peers |= {
            BARE: bare_encoder(model),
            "torch.compile": torch.compile(model, mode="reduce-overhead", dynamic=False),
        }
        for run in [*peers.values()] * 3:  # torch.compile records its graph on the second call
            run(**batch)
    calls = {name: partial(run, **batch) for name, run in {**peers, "jagged": jagged}.items()}
    title = f"{len(lengths)} rows up to {max(lengths)}, {padding_share([batch]):.0%} padding; parity: {status}"
    times = measure(title, calls, model.device, budget_s)
    target(times, "jagged", min(peers, key=lambda name: statistics.median(times[name])), least)


def changing_shapes(model: BertModel, count: int) -> None:
    """One pass over the batches, against the sum of their times when each is warm and repeated."""
    jagged, batches = wb.jagged.substitute(model), []
    for rows in torch.randint(1, 33, (count,)).tolist():
        batches.append(batch_of(model, (torch.randn(rows) * 0.8 + 4).exp().clamp(4, 512).int().tolist()))

    def stream(order: list[Batch]) -> None:
        for batch in order:
            jagged(**batch)

    def fixed_ms(batch: Batch) -> float:
        jagged(**batch)
        return timed(partial(stream, [batch] * 4), model.device)[1] / 4

    held = []
    for _ in range(3):
        stream(batches)
        held.append(torch.cuda.memory_reserved() / 1e6)
    times = {"fixed": [], "changing": []}
    for _ in range(6):
        times["fixed"].append(sum(map(fixed_ms, batches)))
        times["changing"].append(timed(partial(stream, batches), model.device)[1])
    slower, text = ratio(times, "fixed", "changing")
    print(f"\n{count:,} batches of changing shapes: {statistics.median(times['changing']) / count:.2f} ms each")
    print(f"  target: at most 1.2× the time at fixed shapes: {text}, {'met' if slower <= 1.2 else 'MISSED'}")
    print(f"  target: bounded memory: {', '.join(f'{mb:,.0f}' for mb in held)} MB reserved after each pass", end=", ")
    print("met" if held[2] <= 1.02 * held[1] else "MISSED")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=20, help="the most to spend on timing each shape")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    announce(torch.device(arguments.device))
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    bert = BertModel(BertConfig()).eval()
    if arguments.device == "cpu":
        for lengths in ([32], [256], [128] * 8):
            run_case(bert, lengths, 0.95, arguments.seconds)
    else:
        bert.to("cuda", torch.float16)
        for lengths, least in (([32], 1.7), (ragged(8, 36, 128), 1.7), (ragged(64, 128, 512), 3), ([256] * 64, 1.2)):
            run_case(bert, lengths, least, arguments.seconds)
        changing_shapes(bert, 1000)
