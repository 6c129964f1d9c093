"""The jagged operators as Triton kernels. Their grids follow from shapes alone, so none makes the host wait."""

# ruff: noqa: F401 - `library` finds each operator here by its name

from torch import Tensor

from workbench.kernels.cuda.bmm import jagged_dense_bmm, jagged_jagged_bmm
from workbench.kernels.cuda.padding import dense_to_jagged, jagged_to_padded_dense
from workbench.kernels.cuda.segments import tile_table
from workbench.kernels.cuda.softmax import jagged_softmax, jagged_softmax_backward
from workbench.kernels.encoder import triton_ops
from workbench.runtime.ops import Attention


def jagged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool = False, scale: float | None = None
) -> Tensor:
    if not q.numel() or len(offsets) < 2:
        return q.new_empty(q.shape)
    tiles = triton_ops.Tiles(tile_table(offsets, len(q), triton_ops.TILE))
    return tiles.attend(q, k, v, Attention(causal=causal, scale=scale))
