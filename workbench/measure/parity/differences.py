"""How far one set of output tensors is from another, at real positions."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from workbench.measure import thresholds
from workbench.tasks.tensors import Outputs, RowBuffer


def relative_errors(expected: Tensor, actual: Tensor) -> Tensor:
    """The relative L2 error of each row of (vectors, width). It is infinite where either side is not finite."""
    return _ratio((actual - expected).norm(dim=1), expected.norm(dim=1))


def tolerance_for(dtype: torch.dtype, baseline_errors: Tensor) -> Tensor:
    """Each vector's tolerance. It is fixed in float32, and in half precision a multiple of the original's own error.

    That error can be tiny at one vector by luck. So we use at least twice its median over all vectors, or its largest
    if that is less, and never less than the dtype's epsilon.
    """
    if dtype.itemsize >= 4:
        return torch.full_like(baseline_errors, thresholds.FLOAT32_TOLERANCE)
    usual = float(min(baseline_errors.max(), thresholds.USUAL_ERROR * baseline_errors.median()))
    usual = max(usual, torch.finfo(dtype).eps)
    return (thresholds.HALF_FACTOR * baseline_errors.clamp(min=usual)).clamp(max=thresholds.HALF_CAP)


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class Differences:
    """The errors of each output over many batches, at two numbers for each vector."""

    def __init__(self) -> None:
        self.fault: str | None = None  # the first thing seen that no tolerance excuses
        self.max_abs = 0.0
        self._seen: dict[str, tuple[RowBuffer, ...]] = defaultdict(lambda: (RowBuffer(), RowBuffer(), RowBuffer()))
        self._widths: dict[str, int] = {}
        self._moments: dict[str, tuple[_Moments, ...]] = defaultdict(lambda: (_Moments(), _Moments()))

    def add(self, expected: Outputs, actual: Outputs, first_row: int) -> bool:
        """Returns whether the batch had every output in the right shape."""
        for name, want in expected.items():
            if name not in actual or actual[name].shape != want.shape:
                found = f"has the shape {actual[name].shape}, not {want.shape}" if name in actual else "is missing"
                self.fault = self.fault or f"{name} {found}"
                self.max_abs = math.inf
                return False
        for name, want in expected.items():
            if not want.values.numel():
                continue
            gap = (actual[name].values - want.values).abs_()
            largest = float(gap.max())
            if not math.isfinite(largest):
                self.fault = self.fault or f"{name} holds NaN or infinity"
                largest = math.inf
            self.max_abs = max(self.max_abs, largest)
            self._widths[name] = gap.shape[1]
            parts = gap.norm(dim=1), want.values.norm(dim=1), want.rows + first_row
            for buffer, part in zip(self._seen[name], parts, strict=True):
                buffer.add(part)
            for moments, side in zip(self._moments[name], (want, actual[name]), strict=True):
                moments.add(side.values)
        return True

    @property
    def names(self) -> list[str]:
        return list(self._seen)

    def sizes(self, name: str) -> tuple[float, float, float]:
        """As root mean squares: an output's vectors; their distance from their mean; and that of the variant's."""
        expected, actual = self._moments[name]
        return max(math.sqrt(expected.squares / expected.count), 1e-30), expected.spread(), actual.spread()

    def distances(self, name: str) -> tuple[Tensor, Tensor]:
        """For each vector of one output: how far off it is, and its row."""
        return self._seen[name][0].read(), self._seen[name][2].read()

    def worst(self) -> dict[str, tuple[float, int]]:
        """For each output, its largest relative error, and the row that has it."""
        found = {name: self.errors(name) for name in self._seen}
        return {name: (float(errors.max()), int(rows[errors.argmax()])) for name, (errors, _, rows) in found.items()}

    def worst_rows(self, name: str, count: int) -> list[tuple[int, float]]:
        """The rows with the largest errors in one output, worst first."""
        errors, _, rows = self.errors(name)
        present, places = rows.unique(return_inverse=True)
        peaks = errors.new_zeros(len(present)).scatter_reduce_(0, places, errors, "amax")
        order = peaks.argsort(descending=True, stable=True)[:count]
        return list(zip(present[order].tolist(), peaks[order].tolist(), strict=True))

    def errors(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """For each vector of one output: its relative error, the norm that this is relative to, and its row."""
        distances, norms, rows = (buffer.read() for buffer in self._seen[name])
        if self._widths[name] < thresholds.NARROW:  # measure a logit near zero against the usual size of that logit
            norms = norms.maximum(norms.square().mean().sqrt())
        return _ratio(distances, norms), norms, rows


class _Moments:
    """Sums over vectors. Those of each width have their own mean: a table of scores is as wide as its batch."""

    def __init__(self) -> None:
        self.count, self.squares = 0, 0.0
        self._sums: dict[int, tuple[Tensor | float, int]] = {}

    def add(self, values: Tensor) -> None:
        total, count = self._sums.get(values.shape[1], (0.0, 0))
        self._sums[values.shape[1]] = total + values.sum(dim=0).double(), count + len(values)
        self.count += len(values)
        self.squares += float(values.norm(dim=1).double().square().sum())

    def spread(self) -> float:
        common = sum(float(torch.as_tensor(total).square().sum()) / count for total, count in self._sums.values())
        return math.sqrt(max(0.0, self.squares - common) / self.count)


def _ratio(distances: Tensor, norms: Tensor) -> Tensor:
    return (distances / norms.clamp(min=1e-30)).nan_to_num(nan=math.inf, posinf=math.inf)
