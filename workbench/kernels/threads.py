"""The threads that our CPU kernels run on in a process that has torch.

After each operator, torch's OpenMP threads spin for milliseconds, and a second pool would fight them for the cores. So
we borrow them where there are any, and use the runtime's own threads elsewhere.
"""

import ctypes
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from workbench.runtime.forking import at_fork
from workbench.runtime.kernels.target import Target

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps the runtime's settings


@dataclass(frozen=True)
class TorchThreads:
    target: Target

    @property
    def count(self) -> int:
        return torch.get_num_threads()

    def run(self, kernel: int, argument: int, count: int) -> None:
        if OPENMP:
            OPENMP(kernel, argument, count, 0)
        else:
            from workbench.runtime.kernels.threads import OwnThreads

            OwnThreads(self.target, count).run(kernel, argument, count)


def _openmp(name: str, *arguments: Any) -> Any:
    """A function of the OpenMP runtime that torch calls, or None where that lacks it.

    The search is in the dynamic linker's order, so a preloaded runtime comes before the one that torch is linked with.
    """
    for library in (None, torch._C.__file__) if os.name == "posix" else ():
        if function := getattr(ctypes.CDLL(library), name, None):
            function.argtypes, function.restype = arguments, None
            return function
    return None


OPENMP = _openmp("GOMP_parallel", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

# A forked child has none of OpenMP's threads, and GNU's runtime would wait for them for good. So they are ended before
# a fork, and each process starts its own at its next parallel region.
if _pause := _openmp("omp_pause_resource_all", ctypes.c_int):
    at_fork(before=partial(_pause, _SOFT_PAUSE))
