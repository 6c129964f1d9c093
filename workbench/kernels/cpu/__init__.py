"""The jagged operators on a CPU, compiled by Numba on first use and cached on disk."""

from workbench.kernels.cpu.attention import jagged_attention
from workbench.kernels.cpu.bmm import jagged_dense_bmm, jagged_jagged_bmm
from workbench.kernels.cpu.padding import dense_to_jagged, jagged_to_padded_dense
from workbench.kernels.cpu.softmax import jagged_softmax, jagged_softmax_backward

__all__ = [
    "dense_to_jagged",
    "jagged_attention",
    "jagged_dense_bmm",
    "jagged_jagged_bmm",
    "jagged_softmax",
    "jagged_softmax_backward",
    "jagged_to_padded_dense",
]
