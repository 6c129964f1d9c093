"""What all our CPU kernels need from the process: torch's own OpenMP threads, and a way into its profiles."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

Region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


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


def _find_openmp() -> Any:
    """The entry to a parallel region, in the runtime that torch is linked with. None where it has no such entry."""
    with suppress(OSError, AttributeError):
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        entry.argtypes, entry.restype = (Region, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
        return entry
    return None


OPENMP = _find_openmp()
