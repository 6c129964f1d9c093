"""Compiling a kernel, handing it tensors, and sharing its segments among torch's own threads.

After each operator, torch's OpenMP threads spin for milliseconds, so a second pool would fight them for the cores.
Numba's OpenMP layer is not used either: starting it overwrites torch's thread count, and it ends a forked process, such
as a data loader's worker.
"""

import ctypes
import functools
import itertools
import mmap
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from workbench.kernels.threads import OPENMP, Region

GRAIN = 2**17  # values; fewer take less time than waking a thread
SHARES = 4  # for each thread, so that one that starts late holds nobody up
HUGE_PAGE = 2**21
_STORED_AS = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}
# Every processor with AVX2 converts float16. On an older x86, LLVM would call a helper that Numba does not link.
_HAS_FLOAT16 = platform.machine() in ("arm64", "aarch64") or torch.backends.cpu.get_cpu_capability().startswith("AVX")
# For a function that only kernels call.
helper: Any = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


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

    if OPENMP:
        OPENMP(Region(work), None, threads, 0)  # the whole team, since OpenMP ends the threads that a region omits
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(work, range(min(threads, count)))
    if errors:
        raise errors[0]
    if next(shares, None):  # an interrupt can land before `try`, and ctypes swallows it
        raise KeyboardInterrupt


def kernel(function: Callable[..., Any]) -> Any:
    compiler = functools.partial(numba.njit, function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        return compiler(cache=True)
    except RuntimeError:  # no folder can be written to, so each process compiles for itself
        return compiler()


@helper
def bounds(edges: np.ndarray, segment: int, rows: int, max_length: int) -> tuple[int, int, int]:
    """A segment's first row, the end of its rows within `max_length`, and its end: in 0..rows, whatever the offsets."""
    start = min(max(edges[segment], 0), rows)
    stop = min(max(edges[segment + 1], start), rows)
    return start, start + min(stop - start, max_length), stop


def allocate(dtype: torch.dtype, *shape: int) -> Tensor:
    """An output. A large one asks Linux for huge pages, as NumPy's do: faulting in small ones outlasts the kernel."""
    out = torch.empty(shape, dtype=dtype, device="cpu")
    if out.nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -out.data_ptr() % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(out.data_ptr() + skip), ctypes.c_size_t(out.nbytes - skip), mmap.MADV_HUGEPAGE)
    return out


def compute(
    function: Any, inputs: list[Tensor], shape: tuple[int, ...], offsets: Tensor, scratch: list[int], *sizes: int
) -> Tensor:
    """Run `function(first, last, edges, *inputs, out, *scratch, *sizes)`, with scratch arrays of float32 zeros."""
    dtype = inputs[0].dtype
    if dtype == torch.float16 and not _HAS_FLOAT16:
        return compute(function, [x.float() for x in inputs], shape, offsets, scratch, *sizes).half()
    out = allocate(dtype, *shape)
    arrays = [_flat(x.contiguous()) for x in (*inputs, out)]

    def run(*share: Any) -> None:
        function(*share, *arrays, *map(_scratch, scratch), *sizes)

    if out.numel():
        share_out(run, offsets, sum(array.size for array in arrays))
    return out


def _flat(tensor: Tensor) -> np.ndarray:
    return (tensor if tensor.itemsize == 4 else tensor.view(_STORED_AS[tensor.dtype])).numpy(force=True).ravel()


def _scratch(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    space = np.zeros(size + 16, np.float32)
    return space[-space.ctypes.data % 64 // 4 :]


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
