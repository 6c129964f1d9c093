"""What our CPU kernels need from the process: torch's own OpenMP threads, a safe fork, and a way into profiles."""

import ctypes
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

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


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, which Windows lacks."""
    if os.name == "posix":
        os.register_at_fork(**hooks)


def fork_safe_lock() -> Any:
    """A reentrant lock that is free in a forked child if another thread held it, since that thread is not there."""
    lock: Any = threading.RLock()
    at_fork(after_in_child=lambda: lock._is_owned() or lock._at_fork_reinit())
    return lock


def never_free_after_fork(owner: object) -> None:
    """For an object with a native thread pool. Freed in a child, it would wait for threads that are not there."""
    _POOL_OWNERS.add(owner)


_POOL_OWNERS: WeakSet[object] = WeakSet()
at_fork(after_in_child=lambda: [ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner)) for owner in _POOL_OWNERS])

OPENMP = _openmp("GOMP_parallel", Region, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

# A forked child has none of OpenMP's threads, and GNU's runtime would wait for them for good. So they are ended before
# a fork, and each process starts its own at its next parallel region.
if _pause := _openmp("omp_pause_resource_all", ctypes.c_int):
    at_fork(before=partial(_pause, _SOFT_PAUSE))
