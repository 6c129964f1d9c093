"""What all our CPU kernels need from the process: torch's own OpenMP threads, and a way into its profiles."""

import ctypes
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import torch

Region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# While it is set, kernels that torch's profiler cannot see add their seconds to it, by name.
KERNEL_TIMES: ContextVar[Counter[str] | None] = ContextVar("kernel_times", default=None)


def _find_openmp() -> Any:
    """The entry to a parallel region, in the runtime that torch is linked with. None where it has no such entry."""
    with suppress(OSError, AttributeError):
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        entry.argtypes, entry.restype = (Region, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
        return entry
    return None


OPENMP = _find_openmp()
