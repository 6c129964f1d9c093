"""Attention pooling of variable-length histories, as ranking models do it: with padding, and without."""

import math

from torch import Tensor, nn

from workbench.kernels.operators import jagged_jagged_bmm, jagged_softmax
from workbench.saved import stable


class _Pooling(nn.Module):
    """The two modules have the same parameters, so either loads the other's state dict."""

    def __init__(self, width: int, heads: int = 1, max_length: int | None = None) -> None:
        super().__init__()
        self.score = nn.Linear(width, heads, bias=False)  # a softmax would cancel a bias
        self.max_length = max_length


@stable
class AttentionPooling(_Pooling):
    """Scores each row, and averages a segment's first `max_length` rows by the softmax of their scores."""

    def forward(self, values: Tensor, offsets: Tensor, *, check: bool = True) -> Tensor:
        """(rows, width) becomes (segments, heads, width). An empty segment gives zeros."""
        scores = self.score(values).to(values.dtype)  # autocast may have narrowed them
        weights = jagged_softmax(scores, offsets, self.max_length, check=check)
        return jagged_jagged_bmm(weights, values, offsets, self.max_length, check=False)


@stable
class PaddedAttentionPooling(_Pooling):
    """The same by padding, masking and a dense softmax: the version to replace, and to compare against."""

    def forward(self, padded: Tensor, mask: Tensor) -> Tensor:
        """(segments, length, width), with a mask that is true at real rows, becomes (segments, heads, width)."""
        padded, filler = padded[:, : self.max_length], mask[:, : self.max_length, None] == 0
        weights = self.score(padded).masked_fill(filler, -math.inf).softmax(1)
        return weights.masked_fill(filler, 0).mT @ padded  # an empty segment's softmax is NaN
