"""How far one set of output tensors is from another, at real positions."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from workbench.tasks.tensors import Outputs, RowBuffer

FLOAT32_TOLERANCE = 2e-4
HALF_FACTOR = 3
NARROW = 16  # outputs of fewer values than this can lie near zero by chance


def relative_errors(expected: Tensor, actual: Tensor) -> Tensor:
    """The relative L2 error of each row of (vectors, width). It is infinite where either side is not finite."""
    return _ratio((actual - expected).norm(dim=1), expected.norm(dim=1))


def tolerance_for(dtype: torch.dtype, baseline_error: float) -> float:
    """Fixed in float32. In half precision, a multiple of the baseline's own error against float32."""
    if dtype.itemsize >= 4:
        return FLOAT32_TOLERANCE
    return HALF_FACTOR * max(baseline_error, torch.finfo(dtype).eps)


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class Differences:
    """The errors of each output over many batches, at two numbers for each vector."""

    def __init__(self) -> None:
        self.fault: str | None = None  # the first thing seen that no tolerance excuses
        self.max_abs = 0.0
        self._seen: dict[str, tuple[RowBuffer, ...]] = defaultdict(lambda: (RowBuffer(), RowBuffer(), RowBuffer()))
        self._widths: dict[str, int] = {}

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
        return True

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
        if self._widths[name] < NARROW:  # measure a logit near zero against the usual size of that logit
            norms = norms.maximum(norms.square().mean().sqrt())
        return _ratio(distances, norms), norms, rows


def _ratio(distances: Tensor, norms: Tensor) -> Tensor:
    return (distances / norms.clamp(min=1e-30)).nan_to_num(nan=math.inf, posinf=math.inf)
