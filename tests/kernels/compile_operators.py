"""Compile what the jagged operators would launch on sm_75 and sm_90, with no GPU present.

Prints each kernel's GPU, name, shared bytes and count of wide loads. The launchers themselves run, so the
tiles and the argument types are those of a real call.
"""

from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from workbench.kernels import cuda

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
    )
)


def build(kernel, grid, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    loads = [line for line in compiled.asm["ptx"].splitlines() if "ld.global.v4" in line or "cp.async.c" in line]
    print(capability, kernel.__name__, compiled.metadata.shared, len(loads))


triton.JITFunction.__getitem__ = lambda kernel, grid: partial(build, kernel, grid)

for capability in (75, 90):
    # The widest tiles: float32 where shared memory is scarce, else bfloat16, which the interpreter cannot multiply.
    dtype = torch.float32 if capability < 80 else torch.bfloat16
    x, offsets = torch.empty(4096, 64, dtype=dtype), torch.zeros(33, dtype=torch.int32)
    if capability < 80:
        cuda.jagged_softmax(x, offsets)
    else:
        cuda.jagged_softmax_backward(x, x, torch.zeros(257, dtype=torch.int64))
    dense = cuda.jagged_to_padded_dense(x, offsets, 64)
    cuda.jagged_jagged_bmm(x, x, offsets)
    cuda.jagged_dense_bmm(x, dense, offsets)
    cuda.segments.tile_table(offsets, len(x), 64)
