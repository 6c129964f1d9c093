"""What to run an operator on: its sizes, and seeded lengths and values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from workbench.errors import BadArgument
from workbench.models.devices import dtype_name

LARGEST = 2**20  # of any size
# Each gives relative lengths, which are then scaled to the mean.
DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "log-normal": lambda random, count: random.lognormal(0, 0.8, count),
    "uniform": lambda random, count: random.uniform(0, 1, count),
    "equal": lambda random, count: np.ones(count),
    "a few long": lambda random, count: random.permutation(np.where(np.arange(count) % 20, 1.0, 12.0)),
}


@dataclass(frozen=True)
class OperatorCase:
    """`heads` is the width of x for the bmm, and the heads of pooling and attention. `longest` caps the lengths."""

    operator: str
    segments: int
    mean_length: int
    width: int
    heads: int = 4
    distribution: str = "log-normal"
    longest: int | None = None
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - it is immutable

    def __post_init__(self) -> None:
        for name in ("segments", "mean_length", "width", "heads"):
            if not (isinstance(value := getattr(self, name), int) and 1 <= value <= LARGEST):
                raise BadArgument(f"{name} must be a whole number from 1 to {LARGEST:,}, not {value!r}.")
        if self.distribution not in DISTRIBUTIONS:
            raise BadArgument(f"Unknown distribution {self.distribution!r}. Choose {', '.join(DISTRIBUTIONS)}.")
        if self.longest is not None and self.longest < self.mean_length:
            raise BadArgument(f"Lengths of at most {self.longest} cannot have a mean of {self.mean_length}.")

    def __str__(self) -> str:
        sizes = f"{self.mean_length:,} rows on average ({self.distribution}), with {self.width:,} numbers in a row"
        return f"{self.segments:,} segments of {sizes} · {dtype_name(self.dtype)}"

    @cached_property
    def lengths(self) -> np.ndarray:
        lengths = DISTRIBUTIONS[self.distribution](np.random.default_rng(0), self.segments)
        for _ in range(8):  # the cap lowers the mean, and scaling back up passes the cap by less each time
            lengths = (lengths * self.mean_length / lengths.mean()).clip(1, self.longest or 8 * self.mean_length)
        return lengths.round().astype(np.int64)

    @cached_property
    def rows(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def length(self) -> int:
        """What the segments would be padded to."""
        return int(self.lengths.max())

    @property
    def padding(self) -> float:
        return 1 - self.rows / (self.segments * self.length)


class Data:
    """A case's tensors, in each implementation's layout. Making them is never on the clock."""

    def __init__(self, case: OperatorCase) -> None:
        self.case, self._random = case, torch.Generator(case.device).manual_seed(0)
        self.offsets = torch.from_numpy(np.append(0, case.lengths.cumsum())).to(case.device)

    def values(self, *shape: int) -> Tensor:
        case = self.case
        return torch.randn(case.rows, *shape, generator=self._random, dtype=case.dtype, device=case.device)

    @cached_property
    def mask(self) -> Tensor:
        return torch.arange(self.case.length, device=self.offsets.device) < self.offsets.diff()[:, None]

    def padded(self, values: Tensor) -> Tensor:
        dense = values.new_zeros(*self.mask.shape, *values.shape[1:])
        dense[self.mask] = values
        return dense

    def nested(self, values: Tensor) -> Tensor:
        """With the longest length, without which torch.nested pads every segment to the total."""
        least, most = int(self.case.lengths.min()), self.case.length
        return torch.nested.nested_tensor_from_jagged(values, self.offsets, min_seqlen=least, max_seqlen=most)
