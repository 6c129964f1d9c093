"""Drawing the next token at random, as transformers' warpers shape the draw, with a generator for each input."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from ..errors import BadArgument


@dataclass(frozen=True)
class Sampling:
    """With a `seed`, an input gets the same text in every call, alone or in any batch."""

    temperature: float = 1.0
    top_k: int = 50  # 0 keeps all tokens
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        rules = {
            "temperature": (Real, "a number from 0 up", math.inf),
            "top_k": (Integral, "a whole number from 0 up", math.inf),
            "top_p": (Real, "a number from 0 to 1", 1),
            "min_p": (Real, "a number from 0 to 1", 1),
            "seed": (Integral, "a whole number from 0 up", math.inf),
        }
        for name, (kind, wanted, most) in rules.items():
            value = getattr(self, name)
            fits = isinstance(value, kind) and not isinstance(value, bool) and 0 <= value <= most and value != math.inf  # type: ignore[operator]
            if not (fits or (name == "seed" and value is None)):
                raise BadArgument(f"{name} must be {wanted}, not {value!r:.60}.")

    def distribution(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn from one row of scores, likeliest first, and their probabilities."""
        if 0 < self.top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -self.top_k)[-self.top_k])
            tokens = tokens[np.argsort(-scores[tokens], kind="stable")]
        else:
            tokens = np.argsort(-scores)
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((scores[tokens] - scores[tokens[0]]).astype(np.float64) / self.temperature)
        likelier = np.cumsum(weights) - weights
        is_kept = (likelier < self.top_p * weights.sum()) & (weights >= self.min_p) & (weights > 0)
        count = max(1, int(is_kept.sum()))
        return tokens[:count], weights[:count] / weights[:count].sum()

    def draw(self, scores: np.ndarray, random: np.random.Generator) -> int:
        tokens, probabilities = self.distribution(scores)
        return int(tokens[np.searchsorted(probabilities[:-1].cumsum(), random.random(), "right")])
