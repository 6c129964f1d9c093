"""In a kernel: a tensor's values as vectors of float32, whatever its dtype, and loops that never pass its end.

The model's kernels pad their own buffers. These read and write the caller's tensors, where a row may end anywhere.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.runtime.kernels import language as k
from workbench.runtime.kernels.functions import to_bfloat16
from workbench.runtime.kernels.language import FLOAT, HALF, INT16, INT32, Value, loop, vector

MOST_LANES = 16  # of any target. Scratch arrays are padded to a multiple, so that they are read in whole vectors.


@dataclass(frozen=True)
class Array:
    """It is flat, and places in it count values, not bytes. `array[place]` is the whole vector that starts there."""

    address: Value
    dtype: str = "float32"

    def at(self, place: Value | int) -> Value:
        return self.address + place * (4 if self.dtype == "float32" else 2)

    def load(self, place: Value | int, count: Value | None = None, fill: float = 0.0) -> Value:
        """With a `count`, only so many values are read, and the other lanes hold `fill`."""
        kind = vector(FLOAT if self.dtype == "float32" else INT16, k.target().lanes)
        if count is None:
            return self._widened(k.load(self.at(place), kind))
        mask = k.lane_numbers() < count.to(INT32)
        return k.where(mask, self._widened(k.masked_load(self.at(place), kind, mask)), fill)

    def store(self, place: Value | int, values: Value, count: Value | None = None) -> None:
        if count is None:
            k.store(self.at(place), self._rounded(values))
        else:
            k.masked_store(self.at(place), self._rounded(values), k.lane_numbers() < count.to(INT32))

    __getitem__, __setitem__ = load, store

    def clear(self, start: Value, stop: Value) -> None:
        for place, count in vectors(stop - start):
            self.store(start + place, k.constant(0.0), count)

    def _widened(self, stored: Value) -> Value:
        if self.dtype == "float16":
            return stored.view(vector(HALF, k.target().lanes)).to(FLOAT)
        if self.dtype == "bfloat16":
            return (Value(k.builder().zext(stored.ir, vector(INT32))) << 16).view(vector())
        return stored

    def _rounded(self, values: Value) -> Value:
        if self.dtype == "float16":
            return values.to(HALF).view(vector(INT16, k.target().lanes))
        return to_bfloat16(values) if self.dtype == "bfloat16" else values


def vectors(count: Value) -> Iterator[tuple[Value, Value | None]]:
    """A loop over `count` values. It gives each vector's place, and for a last one that is not whole, its count."""
    lanes = k.target().lanes
    step = min(2 * lanes, MOST_LANES)  # short vectors go two to a turn, or the loop itself would take much of the time
    paired, whole = count & -step, count & -lanes
    for place in loop(0, paired, step):
        for offset in range(0, step, lanes):
            yield place + offset, None
    if step > lanes:
        with k.when(paired < whole):
            yield paired, None
    with k.when(whole < count):
        yield whole, count - whole


def padded(count: Value) -> Value:
    return (count + (MOST_LANES - 1)) & -MOST_LANES
