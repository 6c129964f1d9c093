"""Operators on jagged tensors: values of shape (rows, width), cut into segments by offsets of shape (segments + 1,).

Each has a plain PyTorch version in `reference`, a kernel of our own in `cpu` and a Triton kernel in `cuda`; the last
two load on first use. `encoder` is a library of its own, for converted models.
"""

from workbench.kernels import reference, threads  # noqa: F401 - the second makes a fork safe from here on
from workbench.kernels.operators import (
    dense_to_jagged,
    jagged_attention,
    jagged_jagged_bmm,
    jagged_softmax,
    jagged_to_padded_dense,
)
from workbench.kernels.pooling import AttentionPooling, PaddedAttentionPooling

__all__ = [
    "AttentionPooling",
    "PaddedAttentionPooling",
    "dense_to_jagged",
    "jagged_attention",
    "jagged_jagged_bmm",
    "jagged_softmax",
    "jagged_to_padded_dense",
    "reference",
]
