"""The machine that measures, and the conditions that it measures under."""

import ctypes
import gc
import os
import platform
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from workbench.models.hub import quiet

_LOCK = threading.RLock()
_BACKENDS: Any = torch.backends
_SWITCHES = (_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn)
_PACKAGES = ("optimization-workbench", "torch", "transformers", "onnxruntime", "onnxruntime-gpu", "triton")


@contextmanager
def exclusive(device: torch.device, threads: int | None = None) -> Iterator[None]:
    """Convert or measure alone in this process, without gradients or TF32. torch's settings are put back after."""
    with _LOCK, quiet(), torch.no_grad(), _full_float32(), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.callback(_use_threads, torch.get_num_threads())
        _use_threads(threads or torch.get_num_threads())
        yield


def settings() -> dict[str, object]:
    """Those that `exclusive` puts back."""
    return {
        "number of threads": torch.get_num_threads(),
        "default dtype": torch.get_default_dtype(),
        "gradient mode": torch.is_grad_enabled(),
        "float32 precision": [switch.fp32_precision for switch in _SWITCHES],
    }


def _use_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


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
    with ExitStack() as restore:
        for switch in _SWITCHES:
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, _BACKENDS.cudnn, "allow_tf32", _BACKENDS.cudnn.allow_tf32)
            _BACKENDS.cudnn.allow_tf32 = False
        for switch in _SWITCHES:
            if switch.fp32_precision != "none":
                switch.fp32_precision = "ieee"
        yield


def free_memory() -> None:
    """Hand back what is no longer used. A converted model refers to itself, so only a collection frees it."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":  # it would keep hundreds of MB for later
        ctypes.CDLL(None).malloc_trim(0)


def released(error: Exception) -> Exception:
    """The error, without the tensors that its traceback held. Those may be what ran out of memory."""
    cause: BaseException | None = error
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    torch.cuda.empty_cache()
    return error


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
