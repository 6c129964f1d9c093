"""The machine that measures, and the conditions that it measures under."""

import ctypes
import gc
import math
import os
import platform
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from workbench.hub.reading import quiet
from workbench.runtime import cgroups
from workbench.runtime.forking import fork_safe_lock

_LOCK = fork_safe_lock()
_IS_INSIDE = ContextVar("is_inside", default=False)  # of `exclusive`
CUDNN_PRECISION = "float32 precision in cuDNN"
_BACKENDS: Any = torch.backends
_PACKAGES = ("optimization-workbench", "torch", "transformers", "onnxruntime", "onnxruntime-gpu", "triton")


class Setting(NamedTuple):
    """One that the whole process shares."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    @contextmanager
    def at(self, value: Any) -> Iterator[None]:
        """Change it for a while. If a user's own cell changes it meanwhile, theirs stays."""
        if (before := self.get()) != value:
            self.set(value)
        ours = self.get()
        try:
            yield
        finally:
            if before != ours == self.get():
                self.set(before)


def _precision(old: Setting, *switches: Any, unset: str = "none") -> Setting:
    """torch has an old switch for TF32 and several new ones, and raises on reading the old one while they disagree.

    `unset` is what a new switch is read as while it has no value.
    """

    def get() -> tuple[Any, ...]:
        value = None
        with suppress(RuntimeError):
            value = old.get()
        return value, *(switch.fp32_precision.replace("none", unset) for switch in switches)

    def set_all(values: tuple[Any, ...]) -> None:
        if values[0] is not None:
            old.set(values[0])
        for switch, value in zip(switches, values[1:], strict=True):
            switch.fp32_precision = value

    return Setting(get, set_all)


_MATMUL = Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
_CUDNN = Setting(partial(getattr, _BACKENDS.cudnn, "allow_tf32"), partial(setattr, _BACKENDS.cudnn, "allow_tf32"))
SETTINGS = {
    "number of threads": Setting(torch.get_num_threads, torch.set_num_threads),
    "default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
    "gradient mode": Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "float32 precision": _precision(_MATMUL, _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul),
    # torch.export leaves these unset where they were "ieee", which computes the same.
    CUDNN_PRECISION: _precision(_CUDNN, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn, unset="ieee"),
}


@contextmanager
def exclusive(device: torch.device, threads: int | None = None) -> Iterator[None]:
    """Convert or measure alone in this process, without gradients or TF32.

    By default it takes torch's threads, or as many as a container's CPU quota can keep running.
    """
    with _LOCK, quiet(), torch.no_grad(), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        most = math.inf if _IS_INSIDE.get() else max(cgroups.cpu_quota(), 1)  # an outer one has chosen already
        stack.callback(_IS_INSIDE.reset, _IS_INSIDE.set(True))
        stack.enter_context(SETTINGS["number of threads"].at(threads or int(min(torch.get_num_threads(), most))))
        stack.enter_context(SETTINGS["default dtype"].at(torch.float32))
        for name, off in (("float32 precision", "highest"), (CUDNN_PRECISION, False)):
            is_readable = SETTINGS[name].get()[0] is not None
            stack.enter_context(SETTINGS[name].at((off if is_readable else None, "ieee", "ieee")))
        yield


def settings() -> dict[str, object]:
    return {name: setting.get() for name, setting in SETTINGS.items()}


def restore(before: dict[str, object]) -> list[str]:
    """Put back any of these `settings` that differ, and name them."""
    changed = [name for name, value in settings().items() if value != before[name]]
    for name in changed:
        SETTINGS[name].set(before[name])
    return changed


@contextmanager
def wait_for_lock(stop: threading.Event, waiting: Callable[[], None]) -> Iterator[bool]:
    """Hold the lock of `exclusive` through several runs. Yields False if `stop` was set while another held it."""
    while not (held := _LOCK.acquire(timeout=0.1)) and not stop.is_set():
        waiting()
    try:
        yield held
    finally:
        if held:
            _LOCK.release()


def free_memory() -> None:
    """Hand back what is no longer used. A converted model refers to itself, so only a collection frees it."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":  # it would keep hundreds of MB for later
        ctypes.CDLL(None).malloc_trim(0)


def released(error: BaseException) -> BaseException:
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
    limit = f", with a CPU quota of {quota:g}" if (quota := cgroups.cpu_quota()) < (os.cpu_count() or 1) else ""
    return f"{name}, {torch.get_num_threads()} of {os.cpu_count()} threads{limit}"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
