"""PyTorch's own variable-length attention on CUDA. It has tensor cores from Volta on, and needs no compiler."""

import numpy as np
import torch
from torch import Tensor

from workbench.runtime.ops import Attention

HEAD_STEP = 8  # its heads are a multiple of this wide


def offsets_of(lengths: np.ndarray, rows: int) -> np.ndarray:
    """(rows + 1,): where each segment starts, and the last one ends. Those beyond `lengths` are empty."""
    offsets = np.full(rows + 1, lengths.sum())
    offsets[: len(lengths)] = lengths.cumsum() - lengths
    return offsets


class Offsets:
    """Self-attention within each segment, none longer than `longest`. Tokens in no segment are left unwritten."""

    def __init__(self, offsets: Tensor, longest: int) -> None:
        self._offsets, self._longest = offsets.int(), longest

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spec: Attention) -> Tensor:
        """(tokens, heads, head) in and out; `k` and `v` may have fewer heads."""
        assert not spec.by_distance
        if (group := q.shape[1] // k.shape[1]) > 1:
            k, v = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (k, v))
        return torch.ops.aten._efficient_attention_forward(
            *(q[None], k[None], v[None]),
            bias=None,
            cu_seqlens_q=self._offsets,
            cu_seqlens_k=self._offsets,
            max_seqlen_q=self._longest,
            max_seqlen_k=self._longest,
            dropout_p=0.0,
            custom_mask_type=int(spec.causal),
            scale=spec.scale,
        )[0][0]
