"""The machine that measures, and the conditions that it measures under."""

import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from workbench.models.hub import quiet

_LOCK = threading.RLock()
_PACKAGES = ("optimization-workbench", "torch", "transformers", "onnxruntime", "onnxruntime-gpu", "triton")


@contextmanager
def exclusive(device: torch.device, threads: int | None = None) -> Iterator[None]:
    """Convert or measure alone in this process, without gradients or TF32. torch's settings are put back after."""
    with _LOCK, quiet(), torch.no_grad(), _full_float32(), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if threads is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


@contextmanager
def turn(stop: threading.Event, waiting: Callable[[], None]) -> Iterator[bool]:
    """Hold the lock of `exclusive` through several runs. Yields False if `stop` was set while another held it."""
    while not (held := _LOCK.acquire(timeout=0.1)) and not stop.is_set():
        waiting()
    try:
        yield held
    finally:
        if held:
            _LOCK.release()


@contextmanager
def _full_float32() -> Iterator[None]:
    # torch has an old and a new switch for this, and raises on reading the old one while they disagree.
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    with ExitStack() as restore:
        for switch in switches:
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for switch in switches:
            if switch.fp32_precision != "none":
                switch.fp32_precision = "ieee"
        yield


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    names = []
    with suppress(OSError):
        names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    name = names[0].partition(":")[2].strip() if names else platform.processor() or platform.machine()
    return f"{name}, {torch.get_num_threads()} of {os.cpu_count()} threads"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
