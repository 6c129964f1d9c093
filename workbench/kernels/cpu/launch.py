"""Handing tensors to a kernel, and sharing its segments among torch's own threads."""

import ctypes
import functools
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.errors import BadArgument
from workbench.kernels.threads import TorchThreads
from workbench.runtime.kernels import language as k
from workbench.runtime.kernels.compiling import Kernel
from workbench.runtime.kernels.host import host
from workbench.runtime.kernels.language import CACHE_LINE, INT, Value, Variable
from workbench.runtime.kernels.steps import WORD

GRAIN = 2**17  # values; fewer take less time than waking a thread
SHARES = 4  # for each thread, so that one that starts late holds nobody up
HUGE_PAGE = 2**21
_NEXT_SHARE, _THREADS_COME, _CUTS = range(3)  # places in `Job.shared`
_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


class Segment(NamedTuple):
    """Its rows are within the tensors, whatever the offsets say."""

    number: Value
    start: Value
    end: Value  # of its rows within `max_length`
    stop: Value


class Job(NamedTuple):
    """What a kernel is given the address of."""

    first: Any  # the addresses of its tensors
    second: Any
    out: Any
    offsets: Any
    shared: Any  # two counters; each share's first segment, and the number of segments; and then zeros for scratch
    shares: Any
    scratch_words: Any  # for each thread
    rows: Any
    max_length: Any
    m: Any  # two sizes, whose meaning is the kernel's own
    n: Any

    def own_scratch(self) -> Value:
        """A thread asks for it once. It starts on a cache line."""
        thread, start = k.atomic_add(self.shared + WORD * _THREADS_COME, 1), _CUTS + self.shares + 1
        return (self.shared + WORD * (start + thread * self.scratch_words) + (CACHE_LINE - 1)) & -CACHE_LINE

    def segments(self) -> Iterator[Segment]:
        """A loop over those that this thread gets, as it takes one share after another."""
        share = Variable(k.atomic_add(self.shared + WORD * _NEXT_SHARE, 1))
        with k.while_(lambda: share < self.shares):
            for number in k.loop(*_neighbours(self.shared, _CUTS + share)):
                start, stop = _neighbours(self.offsets, number)
                start = k.minimum(k.maximum(start, 0), self.rows)
                stop = k.minimum(k.maximum(stop, start), self.rows)
                yield Segment(number, start, start + k.minimum(stop - start, self.max_length), stop)
            share.set(k.atomic_add(self.shared + WORD * _NEXT_SHARE, 1))


_JobWords = ctypes.c_int64 * len(Job._fields)


def _neighbours(array: Value, index: Value) -> tuple[Value, Value]:
    return k.load(array + WORD * index, INT), k.load(array + WORD * index + WORD, INT)


def launch(
    kernel: Kernel,
    inputs: Sequence[Tensor],
    out: Tensor,
    offsets: Tensor,
    rows: int,
    max_length: int | None,
    sizes: tuple[int, int],
    scratch: int = 0,
    by_rows: bool = True,
) -> Tensor:
    """Fill `out`. Each thread has `scratch` float32 values. Shares have like numbers of rows, or else of segments."""
    if not out.numel():
        return out
    offsets, tensors = offsets.long().contiguous(), [x.contiguous() for x in inputs]
    segments, threads = max(0, offsets.numel() - 1), torch.get_num_threads()
    shares = min(segments, threads * SHARES, (out.numel() + sum(map(Tensor.numel, tensors))) // GRAIN)
    if threads < 2 or shares < 2:
        threads, stops = 1, [segments]
    else:
        marks = np.arange(1, shares) * (rows if by_rows else segments) // shares
        stops = sorted({*(offsets.numpy()[:-1].searchsorted(marks) if by_rows else marks).tolist(), segments})
    scratch_words, scratch_start = (4 * scratch + 2 * CACHE_LINE) // WORD, _CUTS + 1 + len(stops)
    shared = np.zeros(scratch_start + threads * scratch_words, np.int64)
    shared[_CUTS + 1 : scratch_start] = stops
    numbers = len(stops), scratch_words, rows, rows if max_length is None else max(0, max_length), *sizes
    execute(kernel, (tensors[0], tensors[-1], out, offsets), shared, numbers, threads)
    return out


def execute(kernel: Kernel, tensors: Sequence[Tensor], shared: np.ndarray, numbers: Sequence[int], count: int) -> None:
    """Run it on `count` threads, for the `Job` that has these fields."""
    job, target = _JobWords(*map(Tensor.data_ptr, tensors), shared.ctypes.data, *numbers), host()
    assert target
    TorchThreads(target).run(kernel.address(target), ctypes.addressof(job), count)


def dtype_of(first: Tensor, second: Tensor, shape: Sequence[int]) -> str:
    """The name of their one dtype. A call through `torch.ops` has had no other check that `second` has this shape."""
    if first.dtype not in _DTYPES or second.dtype != first.dtype or second.shape != tuple(shape):
        given = " and ".join(f"{x.dtype} of shape {tuple(x.shape)}" for x in (first, second))
        raise BadArgument(f"These tensors do not fit this operator, its offsets or each other: {given}.")
    return _DTYPES[first.dtype]


def allocate(dtype: torch.dtype, *shape: int) -> Tensor:
    """An output. A large one asks Linux for huge pages, as NumPy's do: faulting in small ones outlasts the kernel."""
    out = torch.empty(shape, dtype=dtype, device="cpu")
    if out.nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -out.data_ptr() % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(out.data_ptr() + skip), ctypes.c_size_t(out.nbytes - skip), mmap.MADV_HUGEPAGE)
    return out


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
