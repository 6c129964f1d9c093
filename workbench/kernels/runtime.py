"""What our CPU kernels need from the process: torch's own OpenMP threads, a safe fork, and a way into profiles."""

import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from workbench.runtime.forking import at_fork

Region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_SOFT_PAUSE = 1  # omp_pause_soft, which keeps the runtime's settings


@dataclass
class KernelProfile:
    """Of the kernels that torch's profiler cannot see."""

    seconds: Counter[str] = field(default_factory=Counter)  # by name
    workspace_bytes: int = 0


PROFILE: ContextVar[KernelProfile | None] = ContextVar("profile", default=None)


@contextmanager
def profiled() -> Iterator[KernelProfile]:
    token = PROFILE.set(found := KernelProfile())
    try:
        yield found
    finally:
        PROFILE.reset(token)


def _openmp(name: str, *arguments: Any) -> Any:
    """A function of the OpenMP runtime that torch calls, or None where that lacks it.

    The search is in the dynamic linker's order, so a preloaded runtime comes before the one that torch is linked with.
    """
    for library in (None, torch._C.__file__) if os.name == "posix" else ():
        if function := getattr(ctypes.CDLL(library), name, None):
            function.argtypes, function.restype = arguments, None
            return function
    return None


OPENMP = _openmp("GOMP_parallel", Region, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

# A forked child has none of OpenMP's threads, and GNU's runtime would wait for them for good. So they are ended before
# a fork, and each process starts its own at its next parallel region.
if _pause := _openmp("omp_pause_resource_all", ctypes.c_int):
    at_fork(before=partial(_pause, _SOFT_PAUSE))
