"""x86-64 with AVX2 or AVX-512."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from . import language as k
from .functions import float_dot
from .language import INT, INT8, INT16, INT32, VOID, Value, vector
from .target import Target

_FLUSH_DENORMALS = 0x8040  # bits of the MXCSR register


@dataclass(frozen=True)
class X86(Target):
    """AVX2 has 8 lanes, and AVX-512 has 16."""

    vnni: bool = False
    bf16: bool = False
    has_int16 = True

    def __str__(self) -> str:
        extras = " and ".join(["VNNI"] * self.vnni + ["BF16"] * self.bf16)
        return ("AVX-512" if self.lanes == 16 else "AVX2") + (extras and f" with {extras}")

    @property
    def registers(self) -> int:
        return 32 if self.lanes == 16 else 16

    @property
    def cpu(self) -> tuple[str, str]:
        level, vnni = ("x86-64-v4", "+avx512vnni") if self.lanes == 16 else ("x86-64-v3", "+avxvnni")
        return level, ",".join([vnni] * self.vnni + ["+avx512bf16"] * self.bf16)

    @property
    def needs_narrow(self) -> bool:
        return not self.vnni

    def is_native(self, precision: str) -> bool:
        return {"bf16": self.bf16, "int8": self.vnni}.get(precision, True)

    def dot(self, precision: str, total: Value, inputs: Value, weights: Value) -> Value:
        bits = 8 * self.register
        if precision == "bf16" and self.bf16:
            return k.intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", vector(), total, inputs, weights)
        if precision == "int8" and self.vnni:
            return k.intrinsic(f"llvm.x86.avx512.vpdpbusd.{bits}", vector(INT32), total, inputs, weights)
        if precision == "int16" and self.vnni:
            return k.intrinsic(f"llvm.x86.avx512.vpdpwssd.{bits}", vector(INT32), total, inputs, weights)
        if precision == "int16":
            return total + self._multiply_pairs(inputs.view(vector(INT16)), weights.view(vector(INT16)))
        if precision == "narrow":
            as_bytes = (part.view(vector(INT8)) for part in (inputs, weights))
            return total + self._instruction("pmadd.ub.sw", "pmaddubs.w", INT16, *as_bytes)
        if precision == "int8":  # the even bytes and the odd ones, each in 16 bits, where nothing saturates
            inputs, weights = inputs.view(vector(INT16)), weights.view(vector(INT16))
            even = self._multiply_pairs(inputs & 255, k.signed_shift(weights << 8, 8))
            return total + even + self._multiply_pairs(inputs >> 8, k.signed_shift(weights, 8))
        return float_dot(precision, total, inputs, weights)

    def sum_pairs(self, totals: Value) -> Value:
        return self._multiply_pairs(totals, k.constant(1, vector(INT16)))

    def pause(self) -> None:
        k.intrinsic("llvm.x86.sse2.pause", VOID)

    def clock(self) -> Value:
        return k.intrinsic("llvm.readcyclecounter", INT)

    @contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        mode = k.scratch(8)
        k.intrinsic("llvm.x86.sse.stmxcsr", VOID, k.pointer(mode))
        k.store(mode + 4, k.load(mode, INT32) | _FLUSH_DENORMALS)
        k.intrinsic("llvm.x86.sse.ldmxcsr", VOID, k.pointer(mode + 4))
        yield
        k.intrinsic("llvm.x86.sse.ldmxcsr", VOID, k.pointer(mode))

    def _multiply_pairs(self, first: Value, second: Value) -> Value:
        return self._instruction("pmadd.wd", "pmaddw.d", INT32, first, second)

    def _instruction(self, in_avx2: str, in_avx512: str, element: Any, *arguments: Value) -> Value:
        name = f"avx512.{in_avx512}.512" if self.lanes == 16 else f"avx2.{in_avx2}"
        return k.intrinsic(f"llvm.x86.{name}", vector(element), *arguments)
