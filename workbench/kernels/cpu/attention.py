"""The packed encoder's attention, from offsets."""

import numpy as np
from torch import Tensor

from workbench.kernels.native import Segments
from workbench.kernels.sight import Sight


def jagged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool = False, scale: float | None = None
) -> Tensor:
    if not q.numel():
        return q.new_empty(q.shape)
    lengths = np.diff(np.maximum.accumulate(offsets.numpy().clip(0, len(q))))
    return Segments(lengths[lengths > 0].tolist()).attend(q, k, v, Sight(causal=causal, scale=scale))
