"""A whole stack of layers as one native call on x86-64, in float32, bfloat16 or int8.

The kernels are written in `language.py`'s explicit vectors, and LLVM compiles them for this CPU on first use. A
`Program` lists them as steps, and torch's own threads run through the list with no Python in between.
"""

import functools
import platform
from dataclasses import dataclass

import torch

from workbench.kernels.runtime import OPENMP


@dataclass(frozen=True)
class InstructionSet:
    lanes: int  # of float32 in a register: 8 with AVX2, and 16 with AVX-512
    vnni: bool = False
    bf16: bool = False

    @property
    def register(self) -> int:
        """In bytes."""
        return 4 * self.lanes

    def __str__(self) -> str:
        extras = " and ".join(["VNNI"] * self.vnni + ["BF16"] * self.bf16)
        return ("AVX-512" if self.lanes == 16 else "AVX2") + (extras and f" with {extras}")


@functools.cache
def host() -> InstructionSet | None:
    """None where these kernels cannot run. Like torch's own, they keep to the cap in `ATEN_CPU_CAPABILITY`."""
    level, has = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities().get
    if platform.machine() != "x86_64" or level not in ("AVX2", "AVX512") or not OPENMP:
        return None
    if level == "AVX512":
        return InstructionSet(16, bool(has("avx512_vnni")), bool(has("avx512_bf16")))
    return InstructionSet(8, bool(has("avx_vnni")) and not has("avx512_f"))


def unsupported_reason(precision: str) -> str | None:
    """Why this machine cannot gain from the kernels of a precision, if it cannot."""
    if not (isa := host()):
        level = torch.backends.cpu.get_cpu_capability()
        return f"they need Linux on x86-64 with AVX2, and this is {platform.system()} on {platform.machine()} ({level})"
    if precision == "bf16" and not isa.bf16:
        return f"this CPU has {isa} and no bfloat16 instructions, so they would be slower than float32"
    return None
