"""Check each implementation of an operator against the reference, then time them beside a plain copy."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.errors import BadArgument, Unsupported, explain
from workbench.kernels.library import backend, failures
from workbench.measure.environment import exclusive, hardware, now, versions
from workbench.measure.parity.checker import Run
from workbench.measure.parity.differences import finite, tolerance_for
from workbench.models.devices import free_bytes
from workbench.optimizations.base import Variant
from workbench.records import Parity, Result
from workbench.report.api import OperatorReport
from workbench.runs.measurement import Cancelled, Candidate, Floor, Measurement, ObservedCalls, cancel_checker
from workbench.runs.operators.case import Data, OperatorCase
from workbench.runs.operators.implementations import FBGEMM, LOOP, NESTED, OPERATORS, OURS, PADDED, Call, Problem
from workbench.units import size_text

BURST = 10  # calls queued at a time on CUDA, where one is often shorter than the wait for the device
_RAN = {
    "cpu": "Our own kernel, which is code compiled for this CPU.",
    "cuda": "Our own kernel, which is code that Triton compiles for this GPU.",
    "reference": "Plain PyTorch ran in place of our kernel, which cannot run here.",
}
_PEERS = {
    LOOP: "Plain PyTorch, on one segment after another.",
    PADDED: "Plain PyTorch, on all the segments at once, each padded to the longest.",
    NESTED: "PyTorch's own tensors for segments of different lengths.",
    FBGEMM: "Meta's library of jagged operators.",
}


def compare_operator(
    case: OperatorCase,
    watch: Callable[[str, float, OperatorReport | None], None] = lambda *_: None,
    stop: threading.Event | None = None,
    budget_s: float | None = None,
    floors: Callable[[Data], dict[str, Call]] = lambda _: {},
) -> OperatorReport:
    """`watch` is told a message, the share done and the report so far. `floors` gives more calls to time, unchecked."""
    if case.operator not in OPERATORS:
        raise BadArgument(f"Unknown operator {case.operator!r}. Choose {', '.join(OPERATORS)}.")
    device, check_cancelled, created, installed = case.device, cancel_checker(stop), now(), versions()

    def report(complete: bool = False) -> OperatorReport:
        return OperatorReport(
            model=case.operator,
            inputs=str(case),
            device=str(device),
            hardware=hardware(device),
            created=created,
            versions=installed,
            least_bytes=least_bytes,
            results=measurement.results(),
            floors=measurement.results(measurement.floors),
            complete=complete,
            **vars(measurement.noise()),
        )

    def build(name: str) -> Variant:
        if reason := _too_large(case, padded=name in (PADDED, NESTED)):
            raise Unsupported(reason)
        call = operator.implementations[name]()
        return Variant(lambda _: call(), lambda: _ran(case) if name == OURS else _PEERS[name])

    with exclusive(device):
        if reason := _too_large(case, padded=False):
            raise BadArgument(reason)
        watch("Computing the right answers", 0.0, None)
        operator = OPERATORS[case.operator](data := Data(case))
        measurement = _OperatorMeasurement(data, operator, check_cancelled=check_cancelled)
        measurement.on_step = lambda message, share: watch(message, share, report())
        least_bytes = (operator.values_read + measurement.expected.numel()) * case.dtype.itemsize
        source = torch.ones(-(-least_bytes // 8), device=device, dtype=torch.float32)
        calls: dict[str, Call] = {"copy": partial(torch.zeros_like(source).copy_, source), **floors(data)}
        peers = [name for name in operator.implementations if name != OURS]
        with suppress(Cancelled):
            measurement.start(Candidate(Result(OURS, "match", ""), build(OURS)))
            measurement.check({name: partial(Candidate.build, name, partial(build, name)) for name in peers})
            measurement.time(budget_s, [Floor(Result(name, "match", ""), [call]) for name, call in calls.items()])
            measurement.recheck()
            return report(complete=True)
        return report()


class _OperatorMeasurement(Measurement):
    """Each implementation holds its inputs in its own layout, so the one batch is empty."""

    def __init__(self, data: Data, problem: Problem, **options: Any) -> None:
        device = data.case.device
        super().__init__(device, [{}], burst=BURST if device.type == "cuda" else 1, **options)
        self.data, self.expected = data, problem.expected().float()

    def _admit(self, candidate: Candidate, tell: Callable[[float], None]) -> None:
        """One call of the loop already queues many on the device, so it needs no burst."""
        burst, self.burst = self.burst, 1 if candidate.result.name == LOOP else self.burst
        super()._admit(candidate, tell)
        self.burst = burst

    def _check(self, candidate: Candidate, run: ObservedCalls, when: str = "") -> None:
        dtype = self.data.case.dtype
        try:
            output = _as_ours(run({}), self.expected, self.data)
        except NotImplementedError as error:  # a peer lacks this dtype or device
            raise Unsupported(explain(error)) from error
        worst, tolerance = _worst_error(self.expected, output, dtype), float(tolerance_for(dtype, torch.zeros(1)))
        status, reason = ("match", "") if worst <= tolerance else ("mismatch", f"A row is off by {worst:.1e}{when}.")
        candidate.update(status=status, reason=reason, parity=Parity(max_rel=finite(worst), tolerance=tolerance))

    def _recheck(self, runs: dict[Candidate, Run]) -> None:
        for candidate, run in runs.items():
            with self.guard(candidate):
                calls = ObservedCalls(run, self.device, self.check_cancelled)
                self._check(candidate, calls, " after the timing, though it was right at first")


def _ran(case: OperatorCase) -> str:
    if case.operator == "jagged_attention" and case.device.type == "cpu":
        return "PyTorch's fused attention, on each segment at its own length."
    pools = case.operator == "AttentionPooling"
    for operator in ("jagged_softmax", "jagged_jagged_bmm") if pools else (case.operator,):
        if failure := failures.get((operator, case.device, case.dtype)):
            return f"Plain PyTorch ran in place of our kernel for {operator}, as {failure}."
    return _RAN[backend(case.device, case.dtype).__name__.rpartition(".")[2]]


def _as_ours(output: Tensor, expected: Tensor, data: Data) -> Tensor:
    if output.is_nested:
        return output.values()
    return output[data.mask] if output.ndim > expected.ndim else output


def _worst_error(expected: Tensor, actual: Tensor, dtype: torch.dtype) -> float:
    """The largest relative L2 error of a row. A sum can lie near 0 by chance, so no row counts as under the median."""
    if actual.shape != expected.shape:
        return math.inf
    sizes = expected.flatten(1).norm(dim=1)
    floor = max(float(sizes.median()), torch.finfo(dtype).tiny * math.sqrt(expected[0].numel()))
    worst = float(((actual - expected).flatten(1).norm(dim=1) / sizes.clamp(min=floor)).max())
    return math.inf if math.isnan(worst) else worst


def _too_large(case: OperatorCase, padded: bool) -> str | None:
    """Why it may not fit in memory: it takes a few copies of the values, which the reference holds in float64."""
    operator, width, heads = case.operator, case.width, case.heads
    attends, pads = operator == "jagged_attention", operator in ("jagged_to_padded_dense", "dense_to_jagged")
    pools = operator in ("jagged_jagged_bmm", "AttentionPooling")
    columns = (2 if attends else 1) * (width + (heads if pools else 0))
    needed = 32 * (case.rows * columns + (case.segments * heads * width if pools else 0))
    needed += 32 * heads * case.length**2 if attends else 0
    needed += 16 * case.segments * case.length * columns if padded or pads else 0
    if needed <= (free := free_bytes(case.device)):
        return None
    sizes = f"{size_text(needed)} on {case.device}, where {size_text(free)} is free"
    return f"This needs about {sizes}. Choose fewer, shorter or narrower segments."
