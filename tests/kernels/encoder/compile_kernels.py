"""Compile every Triton kernel for one GPU, with none present. Prints each one's name, binary size and shared memory.

A script of its own, since a process that interprets kernels cannot also compile them.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from workbench.kernels.encoder import AttentionSpec, triton_ops

capability = int(sys.argv[1])


def build(kernel, types, constants, **options):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if kind.startswith("*")}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options
    )
    print(kernel.__name__, len(compiled.asm["cubin"]), compiled.metadata.shared)


for name, dtype in {"*fp32": torch.float32, "*fp16": torch.float16, "*bf16": torch.bfloat16}.items():
    if dtype == torch.bfloat16 and capability < 80:
        continue
    everything = AttentionSpec(causal=True, window=64, bias=torch.empty(8, 257))
    for head, spec in [(64, AttentionSpec()), (64, everything), (128, everything)]:
        settings = triton_ops.attention_settings(
            *torch.empty(2, 3, 8, head, dtype=dtype).unbind(1), spec, capability < 80
        )
        launch = {option: settings.pop(option) for option in ("num_warps", "num_stages")}
        build(triton_ops._attention, [*[name] * 5, "*i64", "*i64", "fp32"], settings, **launch)
    build(triton_ops._add_norm, [name] * 4 + ["fp32"], {"WIDTH": 768, "COLUMNS": 1024})
