"""Timing callables with the library's own timer, and printing ratios beside their targets."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from workbench.measure import environment
from workbench.measure.timing import Timer, benchmark
from workbench.runtime.kernels.profile import profiled
from workbench.stats import speedup
from workbench.units import duration

Times = dict[str, list[float]]


def announce(device: torch.device) -> None:
    print(environment.hardware(device), *(f"{name} {v}" for name, v in environment.versions().items()), sep="; ")


def measure(title: str, calls: Mapping[str, Callable[[], Any]], device: torch.device, budget_s: float) -> Times:
    """Print each call's time and its speed-up over the first. Each must already have run once."""
    timers = {name: Timer([call]) for name, call in calls.items()}
    with environment.exclusive(device):
        for timer in timers.values() if device.type == "cuda" else ():
            timer.warm_up(device)
        rounds = len(list(benchmark(list(timers.values()), device, budget_s)))
    for timer in timers.values():
        if timer.error:
            raise timer.error
    times = {name: timer.wall_ms for name, timer in timers.items()}
    print(f"\n{title}; {rounds} rounds")
    first = next(iter(times))
    for name, samples in times.items():
        against = "" if name == first else ratio(times, name, first)[1]
        print(f"  {name:32}{duration(statistics.median(samples)):>10}  {against}", flush=True)
    return times


def matmul_share(call: Callable[[], Any]) -> float:
    """The share of a call's time that our kernels spend in linear layers. It prints their profile."""
    with profiled() as profile:
        start = time.perf_counter()
        call()
        whole = time.perf_counter() - start
    shares = {name: seconds / whole for name, seconds in profile.seconds.most_common()}
    shares["outside the kernels"] = 1 - sum(shares.values())
    print("    its profile:", ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.01))
    return sum(share for name, share in shares.items() if "matmul" in name)


def ratio(times: Times, name: str, against: str) -> tuple[float, str]:
    median, (low, high) = speedup(times[against], times[name])
    return median, f"{median:.2f}× ({low:.2f}–{high:.2f})"


def target(times: Times, name: str, against: str, least: float) -> None:
    median, text = ratio(times, name, against)
    print(f"  target: {name} at {least}× {against}: {text}, {'met' if median >= least else 'MISSED'}", flush=True)
