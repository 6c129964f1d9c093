"""Compiling a kernel, and handing it tensors."""

import ctypes
import functools
import mmap
import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from workbench.kernels.cpu.threads import share_out

HUGE_PAGE = 2**21
_STORED_AS = {torch.float16: torch.int16, torch.bfloat16: torch.uint16}
# Every processor with AVX2 converts float16. On an older x86, LLVM would call a helper that Numba does not link.
_HAS_FLOAT16 = platform.machine() in ("arm64", "aarch64") or torch.backends.cpu.get_cpu_capability().startswith("AVX")


def kernel(function: Callable[..., Any]) -> Any:
    compiler = functools.partial(numba.njit, function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        return compiler(cache=True)
    except RuntimeError:  # no folder can be written to, so each process compiles for itself
        return compiler()


# For a function that only kernels call.
helper: Any = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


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
