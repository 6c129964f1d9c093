"""The jagged operators beside a Python loop, padded PyTorch, torch.nested, FBGEMM where it is installed, and a copy."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
from common import Times, announce, ratio, target

from workbench.models.devices import choose_device, choose_dtype
from workbench.runs.operators.case import Data, OperatorCase
from workbench.runs.operators.compare import compare_operator
from workbench.runs.operators.implementations import FBGEMM, OPERATORS, OURS
from workbench.units import duration

EXP = "values.exp()"
# Segments, their mean length and the width; then the floor, and how many times its time softmax may take.
SOFTMAX = {
    "cpu": [(1024, 128, 128, EXP, 1.25), (16384, 16, 64, EXP, 1.25)],
    "cuda": [(4096, 128, 128, "copy", 1.35), (65536, 16, 64, "copy", 1.5), (64, 8000, 128, "copy", 2)],
}


def run_case(case: OperatorCase, budget_s: float, floors: Callable[[Data], dict[str, Any]] = lambda _: {}) -> Times:
    report = compare_operator(case, budget_s=budget_s, floors=floors)
    results = [*report.results, *report.floors]
    times = {result.name: result.rounds_ms for result in results if result.rounds_ms and result.status == "match"}
    print(f"\n{case.operator}, {case.segments:,} of mean {case.mean_length:,} × {case.width}", end=", ")
    print(f"{case.padding:.0%} padding; {len(report.results[0].rounds_ms)} rounds")
    if OURS not in times:
        raise SystemExit(report.verdict)
    for result in results:
        if result.name in times:
            lead = "" if result.name == OURS else f"ours at {ratio(times, OURS, result.name)[1]}"
            print(
                f"  {result.name:16}{duration(result.latency_ms):>10}{report.bandwidth(result):9.1f} GB/s  {lead}",
                flush=True,
            )
        else:
            print(f"  {result.name:16}{result.status}. {result.reason}")
    print(*(f"  {note}\n" for note in report.notes), sep="", end="")
    peers = [result.name for result in report.results[1:] if result.name in times]
    target(times, OURS, min(peers, key=lambda name: statistics.median(times[name])), 1)
    return times


def softmax(budget_s: float, **where: Any) -> None:
    for segments, mean, width, floor, most in SOFTMAX[where["device"].type]:
        case = OperatorCase("jagged_softmax", segments, mean, width, **where)
        times = run_case(case, budget_s, lambda data: {EXP: data.values(data.case.width).exp})
        slower, text = ratio(times, floor, OURS)
        print(f"  target: at most {most}× the time of {floor}: {text}, {'met' if slower <= most else 'MISSED'}")
        if floor == EXP and FBGEMM in times:
            target(times, OURS, FBGEMM, 4)


def at_70_percent_padding(operator: str, budget_s: float, **where: Any) -> None:
    segments = (4096 if where["device"].type == "cuda" else 1024) // (8 if operator == "jagged_attention" else 1)
    case = OperatorCase(operator, segments, 128, 128, longest=round(128 / 0.3), **where)
    run_case(case, budget_s)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", nargs="+", choices=OPERATORS, default=OPERATORS)
    parser.add_argument("--seconds", type=float, default=20, help="the most to spend on timing each case")
    arguments = parser.parse_args()
    device: torch.device = choose_device(arguments.device)
    where = {"device": device, "dtype": choose_dtype(arguments.dtype, device)}
    announce(device)
    for operator in arguments.only:
        if operator == "jagged_softmax":
            softmax(arguments.seconds, **where)
        else:
            at_70_percent_padding(operator, arguments.seconds, **where)
