"""The operators of a packed encoder: attention, norms and matrix multiplication."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """A distance is the key's column in the padded row minus the query's, so holes in a mask count."""

    scale: float | None = None  # of the scores; None is head width ** -0.5
    causal: bool = False
    window: int | None = None  # the farthest distance seen, on either side
    bias: Tensor | None = None  # (heads, 2 × reach + 1), added by distance; past `reach` the ends hold

    @property
    def by_distance(self) -> bool:
        return self.window is not None or self.bias is not None


FULL_ATTENTION = AttentionSpec()
