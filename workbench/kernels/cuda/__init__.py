"""The jagged operators as Triton kernels. Their grids follow from shapes alone, so none makes the host wait."""

from workbench.kernels.cuda.attention import jagged_attention
from workbench.kernels.cuda.bmm import jagged_dense_bmm, jagged_jagged_bmm
from workbench.kernels.cuda.padding import dense_to_jagged, jagged_to_padded_dense
from workbench.kernels.cuda.softmax import jagged_softmax, jagged_softmax_backward

__all__ = [
    "dense_to_jagged",
    "jagged_attention",
    "jagged_dense_bmm",
    "jagged_jagged_bmm",
    "jagged_softmax",
    "jagged_softmax_backward",
    "jagged_to_padded_dense",
]
