"""From an image to the rows that a vision transformer's layers take."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from ..errors import BadArgument
from ..ops import Linear, Patches


class PatchEmbedding:
    """`matmul` makes the function that computes a linear layer."""

    def __init__(self, op: Patches, matmul: Callable[[Linear], Callable[[np.ndarray], np.ndarray]]) -> None:
        self._op, self._project = op, matmul(Linear(op.weight.reshape(len(op.weight), -1), op.bias))
        self._positions = lru_cache(4)(partial(_positions, op))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        op, (width, channels, tall, wide) = self._op, self._op.weight.shape
        is_image = image.ndim == 3 and len(image) == channels and image.shape[1] >= tall and image.shape[2] >= wide
        if not (is_image and (op.resizing or image.shape[1:] == op.image_size)):
            sizes = ", ".join(map(str, ("height", "width") if op.resizing else op.image_size))
            raise BadArgument(f"This model takes an image as ({channels}, {sizes}), and got the shape {image.shape}.")
        rows, columns = image.shape[1] // tall, image.shape[2] // wide
        patches = image[:, : rows * tall, : columns * wide].reshape(channels, rows, tall, columns, wide)
        projected = self._project(patches.transpose(1, 3, 0, 2, 4).reshape(rows * columns, -1))
        tokens = np.empty((len(op.leading) + len(projected), width), np.float32)
        tokens[: len(op.leading)] = op.leading
        np.add(projected, self._positions(rows, columns), out=tokens[len(op.leading) :])
        return tokens


def _positions(op: Patches, rows: int, columns: int) -> np.ndarray:
    table = op.positions
    for axis, size in enumerate((rows, columns)):
        if size != table.shape[axis]:  # einsum starts no threads, as NumPy's matmul would
            weights = _bicubic(table.shape[axis], size, op.resizing == "antialiased bicubic")
            table = np.einsum(weights, [3, axis], table, [0, 1, 2], [0, 3, 2] if axis else [3, 1, 2])
    return table.reshape(rows * columns, -1)


def _bicubic(old: int, new: int, antialiased: bool) -> np.ndarray:
    """The (new, old) weights of torch's `interpolate`. With antialiasing, the curve widens as the table shrinks."""
    centres, places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5, np.arange(-2, old + 2)
    x, a = np.abs(places - centres) / (max(old / new, 1) if antialiased else 1), -0.5 if antialiased else -0.75
    curve = np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, a * (x - 1) * (x - 2) ** 2, 0))
    weights = curve[:, 2:-2].copy()
    if not antialiased:  # past the ends, it repeats the first and the last
        weights[:, 0] += curve[:, :2].sum(axis=1)
        weights[:, -1] += curve[:, -2:].sum(axis=1)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
