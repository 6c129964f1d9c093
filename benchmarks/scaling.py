"""The jagged operators on ten times the rows: their time, and the most memory that a call holds."""

import argparse
import itertools
import tracemalloc

import torch
from common import announce, measure, ratio

from workbench.models.devices import choose_device
from workbench.runs.operators.case import Data, OperatorCase
from workbench.runs.operators.implementations import OPERATORS, OURS, Call

MOST = 12


def peak_bytes(call: Call, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    tracemalloc.start()  # sees NumPy's arrays, and the profiler sees torch's
    call()
    arrays = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return arrays + max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def run_case(operator: str, device: torch.device, budget_s: float) -> None:
    segments = 64 if operator == "jagged_attention" and device.type == "cpu" else 640  # more than a cache holds
    sizes = {"base": (segments, 128), "10× segments": (10 * segments, 128), "10× length": (segments, 1280)}
    if operator == "jagged_attention":  # its arithmetic is quadratic in the length
        del sizes["10× length"]
    cases = {
        name: OperatorCase(operator, count, mean, 128, longest=round(mean / 0.3), device=device)
        for name, (count, mean) in sizes.items()
    }
    calls = {name: OPERATORS[operator](Data(case)).implementations[OURS]() for name, case in cases.items()}
    outputs = {name: call().nbytes for name, call in calls.items()}
    peaks = {name: peak_bytes(call, device) for name, call in calls.items()}
    times = measure(f"{operator}, from {cases['base'].rows:,} rows", calls, device, budget_s)
    for name in list(calls)[1:]:
        (slower, text), larger = ratio(times, "base", name), peaks[name] / peaks["base"]
        print(f"  target: {name} in at most {MOST}× the time and memory: {text} and {larger:.2f}×", end=", ")
        print("met" if max(slower, larger) <= MOST else "MISSED", end="; ")
        print(f"peak {peaks[name] / 1e6:.1f} MB, of which {outputs[name] / 1e6:.1f} MB is the output", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=OPERATORS, default=OPERATORS)
    parser.add_argument("--seconds", type=float, default=10, help="the most to spend on timing each operator")
    arguments = parser.parse_args()
    announce(device := choose_device(arguments.device))
    with torch.no_grad():
        for operator in arguments.only:
            run_case(operator, device, arguments.seconds)
