"""What `capacity` finds, as plain data."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LoadPoint:
    """One trial of `capacity`. A request's time counts from when it was due."""

    requests_per_s: float
    count: int  # of the requests that were answered
    p50_ms: float
    p95_ms: float
    mean_batch: float
    overloaded: bool  # whether it was ended early, as so many were late


@dataclass(frozen=True)
class Layout:
    """One way to use the cores, and the highest rate at which it keeps the budget."""

    processes: int
    threads: int  # of each
    requests_per_s: float = 0.0
    interval: tuple[float, float] = (0.0, 0.0)
    idle_p95_ms: float = 0.0  # of requests that come one at a time
    saturation_per_s: float | None = None  # with a full batch always waiting, whatever the latency
    points: tuple[LoadPoint, ...] = ()
    first_token_p95_ms: float | None = None  # of a generator, at about `requests_per_s`


@dataclass(frozen=True, repr=False)
class CapacityRun:
    """The data of `Capacity`."""

    model: str
    device: str
    hardware: str
    versions: dict[str, str]
    created: str
    p95_ms: float  # the budget
    source: str  # of the inputs
    inputs: int
    options: dict[str, Any]  # of each request
    layouts: tuple[Layout, ...] = ()
    complete: bool = False
    stopped: bool = False
    failure: str = ""  # why it stopped, if a process died or could not use an input
    others_share: float = 0.0  # of the machine, that other processes took, if that was much

    @property
    def best(self) -> Layout | None:
        return max(self.layouts, key=lambda layout: layout.requests_per_s, default=None)

    @property
    def requests_per_s(self) -> float:
        """The highest rate that keeps the budget, in the better layout. It is 0 if none does."""
        return self.best.requests_per_s if self.best else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        return self.best.interval if self.best else (0.0, 0.0)

    @property
    def cores(self) -> int:
        return self.best.processes * self.best.threads if self.best else 0

    def scaled_cores(self, rate: float) -> int:
        """For as many copies of a measured process as that rate takes."""
        layouts = [layout for layout in self.layouts if layout.requests_per_s]
        return min(x.threads * math.ceil(rate * x.processes / x.requests_per_s - 1e-9) for x in layouts)
