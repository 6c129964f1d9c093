"""The keys and values of the tokens that a decoder has seen."""

from collections.abc import Sequence

import numpy as np

from ..kernels.language import CACHE_LINE

_LEAST_SLOTS = 256


class Cache:
    """Each token's keys lie in a slot, and stay there. A row is a list of slots, so beams share their past.

    `keys` and `memory` are (layers × keys and values × key heads, slots, padded head). `memory` is the encoder's.
    """

    def __init__(self, rows: int, heads: int, head_width: int, dtype: np.dtype) -> None:
        self.keys: np.ndarray = np.empty((heads, 0, head_width), dtype)
        self.memory = self.keys
        self.slots, self.lengths, self.used = np.zeros((rows, 0), np.int32), [0] * rows, 0
        self.spans = [(0, 0)] * rows  # each row's first slot in `memory`, and its number of them

    def __len__(self) -> int:
        return len(self.lengths)

    def emptied(self) -> "Cache":
        """Another with no tokens, on the same `memory`."""
        other = Cache(len(self), len(self.keys), self.keys.shape[2], self.keys.dtype)
        other.memory, other.spans = self.memory, self.spans
        return other

    def select(self, rows: Sequence[int]) -> None:
        """Go on with these rows, in this order. A row may be named more than once, as the parent of several beams."""
        self.slots = self.slots.take(rows, axis=0)
        self.lengths, self.spans = [self.lengths[row] for row in rows], [self.spans[row] for row in rows]

    def drop_last(self, tokens: int) -> None:
        """Forget the last tokens of each row."""
        self.lengths = [max(0, length - tokens) for length in self.lengths]

    def make_room(self, tokens: int, longest: int) -> None:
        """For so many more tokens in all, and rows of that length."""
        if self.used + tokens > self.keys.shape[1]:
            keys, self.keys = self.keys, self.allocate(max(_LEAST_SLOTS, 2 * self.used + tokens + tokens // 2))
            self.keys[:, : self.used] = keys[:, : self.used]
        if longest > self.slots.shape[1]:
            self.slots = np.pad(self.slots, [(0, 0), (0, max(longest, _LEAST_SLOTS))])

    def allocate(self, slots: int) -> np.ndarray:
        """From NumPy, whose allocator reuses what an earlier call freed. New pages would cost as much as some steps."""
        heads, _, width = self.keys.shape
        memory = np.empty((size := heads * slots * width * self.keys.itemsize) + CACHE_LINE, np.uint8)
        return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(self.keys.dtype).reshape(heads, slots, width)
