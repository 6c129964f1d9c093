"""A linear layer's weights in the order that our kernels read them.

The order is the same for every CPU. So a saved file is used where it is mapped, and workers share its memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

COLUMN_STEP = 64  # values; every buffer and weight is padded with zeros to a multiple, so that no loop has a remainder
PANEL_OUTPUTS = 16
_STORED_AS = {"fp32": np.float32, "fp16": np.float16, "bf16": np.uint16, "int8": np.int8}


@dataclass(frozen=True, eq=False)
class Panels:
    """Each part is (panels, words, 16), for a stretch of the inputs.

    A panel has 16 outputs. A word is an int32 of one output's weights: one float32, two bfloat16 or four int8.
    In float16, which is widened a vector at a time, a word is one weight.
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
        values = _to_bfloat16(values) if precision == "bf16" else values.astype(_STORED_AS[precision], copy=False)
        depth, word, parts = deepest or values.shape[1], np.float16 if precision == "fp16" else np.int32, []
        for start in range(0, values.shape[1], depth):
            words = np.ascontiguousarray(values[:, start : start + depth]).view(word)
            parts.append(keep(words.reshape(-1, PANEL_OUTPUTS, words.shape[1]).swapaxes(1, 2)))
        return cls(tuple(parts), precision, (len(weight), weight.shape[1]))

    def matrix(self) -> np.ndarray:
        """(outputs, inputs), in float32."""
        return self.rows(np.arange(len(self)))

    def rows(self, outputs: np.ndarray) -> np.ndarray:
        """Some rows of `matrix`."""
        panels, lanes = np.divmod(outputs, PANEL_OUTPUTS)
        words = np.concatenate([part[panels, :, lanes] for part in self.parts], axis=1)
        values = words.view(_STORED_AS[self.precision])[:, : self.shape[1]]
        if self.precision == "bf16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)


def exact_precision(weight: np.ndarray) -> str:
    """The narrowest that holds every value of a float32 matrix. Many checkpoints were trained or saved in 16 bits."""
    blocks = [weight[start : start + COLUMN_STEP] for start in range(0, len(weight), COLUMN_STEP)]
    if not any((block.view(np.uint32) & 0xFFFF).any() for block in blocks):
        return "bf16"
    with np.errstate(over="ignore", under="ignore"):
        return "fp16" if all((block.astype(np.float16) == block).all() for block in blocks) else "fp32"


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
