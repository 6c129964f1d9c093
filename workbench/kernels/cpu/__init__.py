"""The jagged operators on a CPU, in the runtime's kernel language. They are compiled on first use, and kept on disk."""

# ruff: noqa: F401 - `library` finds each operator here by its name

import numpy as np
import torch
from torch import Tensor

from workbench.kernels import machine
from workbench.kernels.cpu.bmm import jagged_dense_bmm, jagged_jagged_bmm
from workbench.kernels.cpu.padding import dense_to_jagged, jagged_to_padded_dense
from workbench.kernels.cpu.softmax import jagged_softmax, jagged_softmax_backward
from workbench.kernels.encoder.torch_ops import Segments
from workbench.runtime.ops import Attention

CALL_VALUES = 2**13  # moving this many values into order and back costs about as much as a call


def unsupported_reason(operator: str) -> str | None:
    """Attention is PyTorch's own kernel, and so runs on any CPU."""
    reason = None if operator == "jagged_attention" else machine.unsupported_reason()
    return reason and f"our CPU kernels do not run here: {reason}"


def jagged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool = False, scale: float | None = None
) -> Tensor:
    """Neighbours of one length share a call, so many small segments are first sorted by length."""
    if not q.numel():
        return q.new_empty(q.shape)
    lengths = np.diff(np.maximum.accumulate(offsets.numpy().clip(0, len(q))))
    lengths, spec = lengths[lengths > 0], Attention(causal=causal, scale=scale)
    calls_saved = 1 + np.count_nonzero(np.diff(lengths)) - len(np.unique(lengths))
    if calls_saved * CALL_VALUES < q.numel():
        return Segments(lengths.tolist()).attend(q, k, v, spec)
    order = torch.from_numpy(lengths.repeat(lengths).argsort(kind="stable"))
    q_sorted, k_sorted, v_sorted = (x.index_select(0, order) for x in (q, k, v))
    mixed = Segments(np.sort(lengths).tolist()).attend(q_sorted, k_sorted, v_sorted, spec)
    return q.new_empty(q.shape).index_copy_(0, order, mixed)
