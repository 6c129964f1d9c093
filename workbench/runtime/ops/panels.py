"""A linear layer's weights in the order that our kernels read them.

The order is the same for every CPU. So a saved file is used where it is mapped, and workers share its memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

COLUMN_STEP = 64  # values; every buffer and weight is padded with zeros to a multiple, so that no loop has a remainder
PANEL_OUTPUTS = 16
_STORED_AS = {"fp32": np.float32, "bf16": np.uint16, "int8": np.int8}


@dataclass(frozen=True, eq=False)
class Panels:
    """Each part is (panels, words, 16) in int32, for a stretch of the inputs.

    A panel has 16 outputs. A word is four bytes of one output's weights: one float32, two bfloat16 or four int8.
    """

    parts: tuple[np.ndarray, ...]
    precision: str
    shape: tuple[int, int]  # (outputs, inputs), without the padding

    def __len__(self) -> int:
        return self.shape[0]

    @classmethod
    def of(cls, weight: np.ndarray, precision: str, deepest: int | None, keep: Callable[..., np.ndarray]) -> "Panels":
        """`deepest` is the most inputs in a part, and `keep` makes a contiguous copy of an array."""
        values = padded(weight, COLUMN_STEP, COLUMN_STEP)
        values = _to_bfloat16(values) if precision == "bf16" else values
        depth, parts = deepest or values.shape[1], []
        for start in range(0, values.shape[1], depth):
            words = np.ascontiguousarray(values[:, start : start + depth]).view(np.int32)
            parts.append(keep(words.reshape(-1, PANEL_OUTPUTS, words.shape[1]).swapaxes(1, 2)))
        return cls(tuple(parts), precision, (len(weight), weight.shape[1]))

    def matrix(self) -> np.ndarray:
        """(outputs, inputs), in float32."""
        words = np.concatenate([part.swapaxes(1, 2).reshape(-1, part.shape[1]) for part in self.parts], axis=1)
        values = np.ascontiguousarray(words).view(_STORED_AS[self.precision])[: self.shape[0], : self.shape[1]]
        if self.precision == "bf16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)


def round_up(size: int, step: int = COLUMN_STEP) -> int:
    return -(-size // step) * step


def padded(array: np.ndarray, *steps: int) -> np.ndarray:
    """With zeros, so that the last axes are multiples of `steps`."""
    steps = (1,) * (array.ndim - len(steps)) + steps
    ends = [(0, -size % step) for size, step in zip(array.shape, steps, strict=True)]
    return np.pad(array, ends) if any(end for _, end in ends) else array


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Ties go to even. A NaN is set apart, since rounding its bits could make it an infinity or a zero."""
    bits = np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
