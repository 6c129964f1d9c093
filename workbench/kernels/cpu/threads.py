"""Sharing a kernel's segments among torch's own threads.

After each operator, torch's OpenMP threads spin for milliseconds, so a second pool would fight them for the cores.
Numba's OpenMP layer is not used either: starting it overwrites torch's thread count, and it ends a forked process, such
as a data loader's worker.
"""

import ctypes
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

GRAIN = 2**17  # values; fewer take less time than waking a thread
SHARES = 4  # for each thread, so that one that starts late holds nobody up
_Region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _find_openmp() -> Any:
    """The entry to a parallel region, in the runtime that torch is linked with. None where it has no such entry."""
    with suppress(OSError, AttributeError):
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        entry.argtypes, entry.restype = (_Region, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
        return entry
    return None


_OPENMP = _find_openmp()


def share_out(run: Callable[[int, int, np.ndarray], None], offsets: Tensor, values: int, even: bool = False) -> None:
    """Call `run(first, last, edges)` on ranges of segments with like numbers of rows, or if `even`, of segments."""
    edges = np.ascontiguousarray(offsets.numpy(), np.int64)
    segments, threads = len(edges) - 1, torch.get_num_threads()
    count = min(segments, threads * SHARES, values // GRAIN)
    if threads < 2 or count < 2:
        run(0, segments, edges)
        return
    marks = np.arange(1, count) * (segments if even else edges[-1]) // count
    cuts = marks if even else edges[:-1].searchsorted(marks)
    shares = iter(list(itertools.pairwise(sorted({0, *cuts.tolist(), segments}))))
    errors: list[BaseException] = []

    def work(_: object) -> None:
        try:
            for first, last in shares:
                run(first, last, edges)
        except BaseException as error:  # it cannot pass through C
            errors.append(error)

    if _OPENMP:
        _OPENMP(_Region(work), None, threads, 0)  # the whole team, since OpenMP ends the threads that a region omits
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(work, range(min(threads, count)))
    if errors:
        raise errors[0]
    if next(shares, None):  # an interrupt can land before `try`, and ctypes swallows it
        raise KeyboardInterrupt
