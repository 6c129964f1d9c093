"""Compile what our launchers would launch on one GPU, with none present, and print a line of JSON for each kernel.

A script of its own, since a process that interprets kernels cannot also compile them.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from workbench.kernels import cuda
from workbench.kernels.encoder import triton_ops
from workbench.runtime.ops import Attention, RelativeEmbeddings

capability = int(sys.argv[1])
target = GPUTarget("cuda", capability, 32)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
triton_ops.major_capability = lambda _: capability // 10


def build(kernel, grid, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {
        "name": kernel.__name__,
        "options": f"{arguments[0].dtype} {options}",
        "shared_bytes": compiled.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma", compiled.asm["ptx"])),
        "wide_loads": bool(re.search(r"ld\.global\.v4|cp\.async\.c", compiled.asm["ptx"])),
    }
    print(json.dumps(found))


triton.JITFunction.__getitem__ = lambda kernel, grid: partial(build, kernel, grid)


def attend(dtype, head, spec):
    table = torch.zeros(4, 3, dtype=torch.int64)
    triton_ops.Tiles(table, table[0]).attend(*torch.empty(64, 3, 8, head, dtype=dtype).unbind(1), spec)


# Each GPU has another dtype. The interpreter cannot multiply bfloat16, so only this sees that compile.
dtype = {75: torch.float32, 80: torch.float16, 90: torch.bfloat16}[capability]
x, offsets = torch.empty(4096, 64, dtype=dtype), torch.zeros(33, dtype=torch.int32)
if capability == 90:
    cuda.jagged_softmax_backward(x, x, torch.zeros(257, dtype=torch.int64))
else:
    cuda.jagged_softmax(x, offsets)
dense = cuda.jagged_to_padded_dense(x, offsets, 64)
cuda.jagged_jagged_bmm(x, x, offsets)
cuda.jagged_dense_bmm(x, dense, offsets)
cuda.segments.tile_table(offsets, len(x), 64)

if capability < 80:  # where only the public operator takes this kernel
    attend(torch.float16, 64, Attention(causal=True))
else:
    hidden = torch.empty(8, 768, dtype=dtype)
    triton_ops.add_norm(hidden, hidden, hidden[0], hidden[0], 1e-5)
    relative = RelativeEmbeddings(*torch.empty(2, 8, 512, 64, dtype=dtype), torch.zeros(1023, dtype=torch.int64))
    attend(dtype, 64, Attention(relative=relative))
    for each in (dtype, torch.float32):
        everything = Attention(causal=True, window=64, bias=torch.empty(8, 257, dtype=each))
        for head in (64, 128):
            attend(each, head, everything)
            if each == dtype:
                attend(each, head, Attention())
