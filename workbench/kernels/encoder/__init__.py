"""The operators of a packed encoder: attention, norms and matrix multiplication."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class RelativeEmbeddings:
    """DeBERTa's disentangled attention: `query · keys[bucket] + key · queries[bucket]` joins a score, before its scale.

    Distance 0 has the middle bucket, and neighbouring distances have the same bucket or neighbouring ones.
    """

    keys: Tensor  # (heads, buckets, head)
    queries: Tensor
    buckets: Tensor  # (2 × reach + 1,), by distance; past `reach` the ends hold


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """A distance is the key's column in the padded row minus the query's, so holes in a mask count."""

    scale: float | None = None  # of the scores; None is head width ** -0.5
    causal: bool = False
    window: int | None = None  # the farthest distance seen, on either side
    bias: Tensor | None = None  # (heads, 2 × reach + 1), added by distance; past `reach` the ends hold
    relative: RelativeEmbeddings | None = None

    @property
    def by_distance(self) -> bool:
        return self.window is not None or self.bias is not None or self.relative is not None


FULL_ATTENTION = AttentionSpec()
