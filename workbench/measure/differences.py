"""How far one set of output tensors is from another, at real positions."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

FLOAT32_TOLERANCE = 2e-4
HALF_FACTOR = 3
NARROW = 16  # outputs of fewer values than this can lie near zero by chance


@dataclass(frozen=True)
class Vectors:
    """An output without its padding: a vector for each real token, or for each row if it is pooled."""

    shape: tuple[int, ...]  # of the output as the model gave it
    values: Tensor  # (vectors, width), float32, on the CPU
    rows: Tensor  # (vectors,), the batch row of each


Outputs: TypeAlias = dict[str, Vectors]


def named(output: Any, names: Sequence[str] = ()) -> dict[str, Tensor]:
    """The tensors or arrays that a model returned. A bare tensor or a tuple takes `names` in order."""
    if not isinstance(output, Mapping):
        values = output if isinstance(output, tuple | list) else [output]
        output = dict(zip(names or [f"output {i}" for i in range(len(values))], values, strict=False))
    arrays = {name: value for name, value in output.items() if isinstance(value, Tensor | np.ndarray) and value.ndim}
    return {name: torch.as_tensor(value) for name, value in arrays.items()}


def real_outputs(output: Mapping[str, Tensor], masks: Sequence[Tensor]) -> Outputs:
    """A matrix is one vector a row, but for the logits that have one value for each token."""

    def per_token(name: str, value: Tensor) -> bool:
        return value.ndim > 2 or name in ("start_logits", "end_logits")

    return {name: real_vectors(value, masks if per_token(name, value) else ()) for name, value in output.items()}


def real_vectors(value: Tensor, masks: Sequence[Tensor]) -> Vectors:
    """The first of `masks` that fits tells the real positions."""
    mask = next((mask for mask in masks if mask.shape == value.shape[:2]), None)
    if mask is not None:
        values, rows = value[mask.to(value.device)], mask.nonzero()[:, 0].cpu()
    elif value.ndim == 3:
        values, rows = value.flatten(0, 1).clone(), torch.arange(len(value)).repeat_interleave(value.shape[1])
    else:
        values, rows = value.clone(), torch.arange(len(value))
    return Vectors(tuple(value.shape), values.reshape(len(rows), math.prod(values.shape[1:])).float().cpu(), rows)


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


class Tape:
    """Rows that pile up over a run, in one buffer: many small tensors would pin the freed memory between them."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def add(self, rows: Tensor) -> None:
        array = rows.detach().numpy()
        self._kind, self._shape = array.dtype, array.shape[1:]
        self._bytes += array.tobytes()

    def read(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self._bytes, self._kind).reshape(-1, *self._shape).copy())


class Differences:
    """The errors of each output over many batches, at two numbers for each vector."""

    def __init__(self) -> None:
        self.fault: str | None = None  # the first thing seen that no tolerance excuses
        self.max_abs = 0.0
        self._seen: dict[str, tuple[Tape, ...]] = defaultdict(lambda: (Tape(), Tape(), Tape()))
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
            for tape, part in zip(self._seen[name], parts, strict=True):
                tape.add(part)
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
        distances, norms, rows = (tape.read() for tape in self._seen[name])
        if self._widths[name] < NARROW:  # measure a logit near zero against the usual size of that logit
            norms = norms.maximum(norms.square().mean().sqrt())
        return _ratio(distances, norms), norms, rows


def _ratio(distances: Tensor, norms: Tensor) -> Tensor:
    return (distances / norms.clamp(min=1e-30)).nan_to_num(nan=math.inf, posinf=math.inf)
