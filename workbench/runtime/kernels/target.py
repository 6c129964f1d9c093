"""All that the kernels need to know of a kind of CPU. `x86.py` and `arm.py` have the kinds, and `host.py` picks one."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class Target(ABC):
    """Methods that take or give values write instructions into the kernel that is being compiled."""

    lanes: int  # of float32 in a register
    token_offset: ClassVar[int] = 0  # taken from a token's int8 levels, where the dot product wants them signed
    has_int16: ClassVar[bool] = False  # whether `dot` takes pairs of int16, and is faster so than in float32

    @property
    def register(self) -> int:
        """In bytes."""
        return 4 * self.lanes

    @property
    @abstractmethod
    def registers(self) -> int:
        """How many vector registers there are."""

    @property
    @abstractmethod
    def cpu(self) -> tuple[str, str]:
        """LLVM's name for the least CPU of this kind, and the features to add to it."""

    @property
    def needs_narrow(self) -> bool:
        """Whether int8 is only fast here within the limits of `Quantize.narrow`."""
        return False

    @abstractmethod
    def is_native(self, precision: str) -> bool:
        """Whether `dot` takes these values as they are. If not, it widens them first: that is exact, but slower."""

    def tile(self, precision: str) -> tuple[int, int]:
        """How many tokens and how many vectors of outputs a matmul sums in registers."""
        return 6 if self.is_native(precision) else 4, self.registers // 8

    @abstractmethod
    def dot(self, precision: str, total: Any, inputs: Any, weights: Any) -> Any:
        """Add the products of each lane's four bytes to the total: one float32, two of 16 bits or four int8."""

    def sum_pairs(self, totals: Any) -> Any:
        """Where it `needs_narrow`: from the 16-bit totals of `dot` in the precision "narrow" to 32-bit ones."""
        raise NotImplementedError

    @abstractmethod
    def pause(self) -> None:
        """One turn of a loop that waits for another thread."""

    @abstractmethod
    def clock(self) -> Any:
        """A count of ticks, of any fixed length."""

    def flushing_denormals(self) -> AbstractContextManager[None]:
        """Within it, numbers under 1e-38 count as zero, on a CPU that would stall on them. A softmax makes such."""
        return nullcontext()
