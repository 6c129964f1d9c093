"""Where one call's time goes, and the memory that it takes, read from a profiler's trace."""

import json
import os
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from workbench.records import Operator, Profile
from workbench.runtime.kernels.profile import profiled

TOP = 6
_MATMULS = re.compile(r"^(?!.*(fmha|flash)).*(mm\b|mm_|linear|gemm|matmul|conv|cutlass|xmma|nvjet)", re.IGNORECASE)
Event = dict[str, Any]


def torch_profile(call: Callable[[], object], device: torch.device) -> Profile:
    """On CUDA the operators are kernels, by their time on the device."""
    on_gpu, kinds = device.type == "cuda", torch.profiler.ProfilerActivity
    profiler = torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * on_gpu], profile_memory=not on_gpu)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        with _no_stderr():
            profiler.start()
        try:
            with profiled() as unseen:
                call()
        finally:
            with _no_stderr():
                profiler.stop()
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_bytes())["traceEvents"]

    held = peak = 0
    for event in sorted((e for e in events if e.get("name") == "[memory]"), key=lambda event: event["ts"]):
        held += event["args"]["Bytes"]
        peak = max(peak, held)
    spans = [event for event in events if event.get("cat") == ("kernel" if on_gpu else "cpu_op")]
    spans += [{"name": name, "tid": name, "ts": 0, "dur": 1e6 * seconds} for name, seconds in unseen.seconds.items()]
    peak += unseen.workspace_bytes
    return _summary(spans, lambda event: event["name"].removeprefix("aten::")[:60], peak or None)


def onnx_profile(trace: Path) -> Profile:
    """ONNX Runtime's trace has the memory in use from its recent versions on."""
    nodes = [event for event in json.loads(trace.read_bytes()) if event["name"].endswith("_kernel_time")]
    used = [int(node["args"].get("mem_bytes_in_use", 0)) for node in nodes]
    before = used[0] - int(nodes[0]["args"].get("mem_in_use_delta", 0))
    return _summary(nodes, lambda node: node["args"]["op_name"], max(used) - before or None)


def _summary(spans: list[Event], name_of: Callable[[Event], str], peak: int | None) -> Profile:
    own: dict[str, float] = defaultdict(float)  # an operator's time, without that of the operators that it calls
    open_spans: dict[Any, list[Event]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        callers = open_spans[span["tid"]]
        while callers and callers[-1]["ts"] + callers[-1]["dur"] <= span["ts"]:
            callers.pop()
        own[name_of(span)] += span["dur"]
        if callers:
            own[name_of(callers[-1])] -= span["dur"]
        callers.append(span)
    total = sum(own.values()) or 1.0
    top = tuple(Operator(name, round(time / total, 4)) for name, time in Counter(own).most_common(TOP) if time > 0)
    return Profile(top, round(sum(time for name, time in own.items() if _MATMULS.search(name)) / total, 4), peak)


@contextmanager
def _no_stderr() -> Iterator[None]:
    """torch's profiler announces its start and stop there, from C++."""
    with open(os.devnull, "w") as sink:  # noqa: PTH123
        kept = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)
