"""Check every contestant against the reference, then race them beside a plain copy."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from workbench.errors import BadArgument, Unsupported, explain
from workbench.kernels.library import backend
from workbench.measure.differences import tolerance_for
from workbench.measure.environment import exclusive, hardware
from workbench.measure.timing import Lane, race
from workbench.study.operators.contests import CONTESTS, FBGEMM, OURS, Call
from workbench.study.operators.report import Entry, OperatorReport
from workbench.study.operators.workload import Data, Workload
from workbench.study.room import free_bytes
from workbench.study.trial import Stopped, pause_for
from workbench.units import size_text

BURST = 10  # calls queued at a time on CUDA, where one is often shorter than the wait for the device
CHECKING = 0.3  # of the progress bar
Watch = Callable[[str, float, OperatorReport | None], None]
_RAN = {"cpu": "Numba kernels.", "cuda": "Triton kernels.", "reference": "The reference, as Triton is not installed."}


def compare_operator(
    workload: Workload,
    watch: Watch = lambda *_: None,
    stop: threading.Event | None = None,
    budget_s: float | None = None,
    floors: Callable[[Data], dict[str, Call]] = lambda _: {},
) -> OperatorReport:
    """`watch` is told a message, the share done and the report so far. `floors` gives more calls to time, unchecked."""
    if workload.operator not in CONTESTS:
        raise BadArgument(f"Unknown operator {workload.operator!r}. Choose {', '.join(CONTESTS)}.")
    device, burst = workload.device, BURST if workload.device.type == "cuda" else 1
    lanes: list[tuple[Entry, Lane]] = []
    pause = pause_for(stop)

    def enter(entry: Entry, call: Call) -> None:
        lane = Lane([partial(_repeat, call, burst)])
        lane.warm_up(device)
        lanes.append((entry, lane))

    with exclusive(device), suppress(Stopped):
        _ensure_room(_bytes_needed(workload, padded=False), device)
        watch("Computing the reference", 0.0, None)
        data = Data(workload)
        contest = CONTESTS[workload.operator](data)
        expected = contest.expected().float()
        least_bytes = (contest.values_read + expected.numel()) * workload.dtype.itemsize
        report = OperatorReport(workload, hardware(device), least_bytes, tolerance_for(workload.dtype, 0.0))

        for done, (name, prepare) in enumerate(contest.entrants.items()):
            watch(f"Checking {name}", CHECKING * done / len(contest.entrants), None)
            entry = Entry(name, note=_ran(workload) if name == OURS else "")
            try:
                _ensure_room(_bytes_needed(workload, padded=name not in (OURS, FBGEMM)), device)
                call = prepare()
                entry.error = _worst_error(expected, _as_ours(call(), expected, data), workload.dtype)
                entry.status = "match" if entry.error <= report.tolerance else "mismatch"
                enter(entry, call)
            except Exception as error:
                if name == OURS:
                    raise
                refused = isinstance(error, Unsupported | BadArgument | NotImplementedError)
                entry.status, entry.note = "unsupported" if refused else "failed", explain(error)[:300]
            report.entries.append(entry)
            pause()
        del expected

        source = torch.ones(-(-least_bytes // 8), device=device, dtype=torch.float32)
        enter(report.copy, partial(torch.zeros_like(source).copy_, source))
        for name, call in floors(data).items():
            report.floors.append(Entry(name))
            enter(report.floors[-1], call)
        for share in race([lane for _, lane in lanes], device, budget_s, pause):
            for entry, lane in lanes:
                entry.rounds_ms = [] if lane.error else [ms / burst for ms in lane.wall_ms]
                if lane.error:
                    entry.status, entry.note = "failed", explain(lane.error)[:300]
            watch(f"Timing, round {len(report.entries[0].rounds_ms)}", CHECKING + (1 - CHECKING) * share, report)
        report.complete = True
    return report


def _repeat(call: Call, times: int) -> None:
    for _ in range(times):
        call()


def _ran(workload: Workload) -> str:
    if workload.operator == "jagged_attention" and workload.device.type == "cpu":
        return "PyTorch's fused attention, on each segment at its own length."
    return _RAN[backend(workload.device, workload.dtype).__name__.rpartition(".")[2]]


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


def _bytes_needed(workload: Workload, padded: bool) -> int:
    """An upper estimate: a few copies of the values, which the reference holds in float64."""
    operator, width, heads = workload.operator, workload.width, workload.heads
    attends, pads = operator == "jagged_attention", operator in ("jagged_to_padded_dense", "dense_to_jagged")
    pools = operator in ("jagged_jagged_bmm", "AttentionPooling")
    columns = (2 if attends else 1) * (width + (heads if pools else 0))
    needed = 32 * (workload.rows * columns + (workload.segments * heads * width if pools else 0))
    needed += 32 * heads * workload.length**2 if attends else 0
    return needed + (16 * workload.segments * workload.length * columns if padded or pads else 0)


def _ensure_room(needed: int, device: torch.device) -> None:
    if needed > (free := free_bytes(device)):
        raise BadArgument(
            f"This needs about {size_text(needed)} on {device}, where {size_text(free)} is free. "
            "Choose fewer, shorter or narrower segments."
        )
