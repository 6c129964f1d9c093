"""64-bit ARM, with NEON's vectors."""

from dataclasses import dataclass

from . import language as k
from .functions import float_dot
from .language import INT, INT8, INT16, INT32, VOID, Value, vector
from .target import Target

_NEON = "llvm.aarch64.neon"
_FULL_BARRIER = 15


@dataclass(frozen=True)
class Neon(Target):
    lanes: int = 4
    dotprod: bool = False
    token_offset = 128

    def __str__(self) -> str:
        return "NEON with dot products" if self.dotprod else "NEON"

    @property
    def registers(self) -> int:
        return 32

    @property
    def cpu(self) -> tuple[str, str]:
        return "generic", "+neon,+dotprod" if self.dotprod else "+neon"

    def is_native(self, precision: str) -> bool:
        return {"bf16": False, "int8": self.dotprod}.get(precision, True)

    def dot(self, precision: str, total: Value, inputs: Value, weights: Value) -> Value:
        if precision != "int8":
            return float_dot(precision, total, inputs, weights)
        factors = inputs.view(vector(INT8)), weights.view(vector(INT8))
        if self.dotprod:
            return k.intrinsic(f"{_NEON}.sdot.v4i32.v16i8", vector(INT32), total, *factors)
        products = [
            k.intrinsic(f"{_NEON}.smull.v8i16", vector(INT16), *(k.shuffle(factor, half) for factor in factors))
            for half in (range(8), range(8, 16))
        ]
        pairs = k.intrinsic(f"{_NEON}.addp.v8i16", vector(INT16), *products)  # 2 × 128 × 127 is under 2**15
        return total + k.intrinsic(f"{_NEON}.saddlp.v4i32.v8i16", vector(INT32), pairs)

    def pause(self) -> None:
        """The instruction that is meant for this, `yield`, takes no time on most cores, and a barrier does."""
        k.intrinsic("llvm.aarch64.isb", VOID, k.constant(_FULL_BARRIER, INT32))

    def clock(self) -> Value:
        """The system's timer, since a program may not read the count of cycles."""
        name = Value(k.builder().module.add_metadata(["cntvct_el0"]))
        return k.intrinsic("llvm.read_volatile_register.i64", INT, name)
