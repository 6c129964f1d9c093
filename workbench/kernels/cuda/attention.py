"""The packed encoder's attention, from offsets."""

from torch import Tensor

from workbench.kernels import gpu
from workbench.kernels.cuda.segments import tile_table
from workbench.kernels.sight import Sight


def jagged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool = False, scale: float | None = None
) -> Tensor:
    if not q.numel() or len(offsets) < 2:
        return q.new_empty(q.shape)
    return gpu.Tiles(tile_table(offsets, len(q), gpu.TILE)).attend(q, k, v, Sight(causal=causal, scale=scale))
