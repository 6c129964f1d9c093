"""Checking offsets, without making the host wait for a GPU each time."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from workbench.errors import BadArgument

_CHECKED = WeakTensorKeyDictionary()  # offsets: (their version, the rows they end at, their longest segment)


def verify(offsets: Tensor, rows: int) -> None:
    """Raise unless the offsets rise from 0 to `rows`."""
    if offsets.is_cpu:
        _read(offsets, rows)
    elif not torch.cuda.is_current_stream_capturing():  # a capture cannot read them
        verify_once(offsets, rows)


def verify_once(offsets: Tensor, rows: int) -> None:
    """Read them only if this tensor has not passed since it was last written to."""
    if known_longest(offsets, rows) is None:
        longest = _read(offsets, rows)
        if not offsets.is_inference():  # those keep no count of writes
            _CHECKED[offsets] = offsets._version, rows, longest


def known_longest(offsets: Tensor, rows: int) -> int | None:
    """The longest segment, if a check has seen it. A hint: no result may depend on it."""
    seen = _CHECKED.get(offsets)
    return seen[2] if seen and seen[:2] == (offsets._version, rows) else None


def _read(offsets: Tensor, rows: int) -> int:
    edges = offsets.numpy(force=True)
    if edges[0] != 0:
        raise BadArgument(f"offsets must start at 0, not {edges[0]}. From lengths, they are 0 and the running sums.")
    if (falls := edges[1:] < edges[:-1]).any():
        at = falls.argmax()
        raise BadArgument(f"offsets must never fall, but offsets[{at}] is {edges[at]} and the next is {edges[at + 1]}.")
    if edges[-1] != rows:
        raise BadArgument(f"offsets must end at the number of rows, {rows}, not at {edges[-1]}.")
    return int(np.diff(edges).max(initial=0))
