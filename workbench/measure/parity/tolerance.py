"""The strict rule for an encoder: each vector within its own tolerance, unless the original is unstable there.

A vector is one token's output, or one input's pooled output. Its error is relative, since activations reach the
thousands and no absolute bound would work.

Some models amplify rounding thousands of times at a few tokens. In ModernBERT-base, padding a text to another width can
move one token by 1e-3. So where only some vectors exceed their tolerance, the original runs on those inputs again, with
noise on every matmul. The variant's error is then held against how far the noise moves each such vector. One such error
at a vector that the noise does not move is a mismatch.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench.measure import thresholds
from workbench.measure.parity.differences import Differences
from workbench.measure.parity.reference import Reference
from workbench.measure.thresholds import HALF_CAP, HALF_FACTOR
from workbench.models.copies import shared_copy
from workbench.tasks.tensors import Batch


@dataclass(frozen=True)
class Worst:
    """A vector's error."""

    output: str
    row: int
    error: float
    tolerance: float


def worst_vectors(differences: Differences, tolerances: dict[str, Tensor]) -> tuple[Worst, Worst]:
    """The one that is farthest over its tolerance, or nearest to it; and in that output, the largest error."""
    found = []
    for name in differences.names:
        errors, _, rows = differences.errors(name)
        limits = tolerances[name][: len(errors)]
        places = (errors / limits).argmax(), errors.argmax()
        found.append([Worst(name, int(rows[i]), float(errors[i]), float(limits[i])) for i in places])
    deciding, largest = max(found, key=lambda pair: pair[0].error / pair[0].tolerance)
    return deciding, largest


def excess_over_rounding(reference: Reference, differences: Differences, tolerances: dict[str, Tensor]) -> float:
    """The largest error over its tolerance, as a multiple of what noise does there. Infinite at a stable vector."""
    found, half = {name: differences.errors(name) for name in differences.names}, reference.is_half
    most_rows = thresholds.MOST_UNSTABLE_ROWS[half]
    peaks: dict[int, float] = {}
    for name, (errors, _, rows) in found.items():
        limits = tolerances[name][: len(errors)]
        over = errors > limits
        if len(errors) > 1 and (errors / limits).median() > 1:
            return math.inf
        for row, ratio in zip(rows[over].tolist(), (errors / limits)[over].tolist(), strict=True):
            peaks[row] = max(ratio, peaks.get(row, 0))
        if any(errors[rows == row].median() > HALF_CAP for row in rows[errors > HALF_CAP].unique()):
            return math.inf
    # In half precision, a long run of an unstable model has many such rows, and the worst stand for them all.
    if len(peaks) > max(most_rows, reference.first_rows[-1] // 2 if half else 0):
        return math.inf
    excess = 0.0
    for row in sorted(peaks, key=peaks.__getitem__, reverse=True)[:most_rows]:
        moves = rounding_error(reference, reference.row(row), reference.subject.dtype)
        for name, (errors, norms, rows) in found.items():
            limits, here = tolerances[name][: len(errors)], rows == row
            if int(here.sum()) != len(moves[name]):
                return math.inf
            over = (errors > limits)[here]
            own = (moves[name] / norms[here])[over]
            if (own < thresholds.UNSTABLE[half] * limits.min()).any():
                return math.inf
            excess = max([excess, *(errors[here][over] / own).tolist()])
        if excess > thresholds.MOST_EXCESS[half]:
            return math.inf
    is_far = any((errors > HALF_CAP).any() for errors, _, _ in found.values())
    return max(excess, HALF_FACTOR + 1e-6) if is_far else excess


def rounding_error(reference: Reference, batch: Batch, dtype: torch.dtype) -> dict[str, Tensor]:
    """For each output, the farthest that each of its vectors moves when every matmul is rounded to `dtype` anew."""
    model, batch = reference.exact, reference.in_float32(batch) if reference.is_half else batch
    masks, draws = reference.masks_of(batch, model), torch.Generator(model.device).manual_seed(0)
    half = dtype.itemsize < 4
    loudness = torch.finfo(dtype).eps / 2 if half else thresholds.MATMUL_NOISE

    def shake(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        """Add noise, at the `multiple` of the draw that is running."""
        noise = torch.randn(output.shape, generator=draws, device=output.device, dtype=output.dtype)
        return output.addcmul(output, noise, value=loudness * multiple)

    still, shaken, runs = reference.outputs_on(lambda given: model(**given), batch, masks), shared_copy(model), []
    for module in shaken.modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | Conv1D):
            module.register_forward_hook(shake)
    for multiple in thresholds.NOISE_DRAWS[half]:
        moved = reference.outputs_on(lambda given: shaken(**given), batch, masks)
        runs.append({name: (moved[name].values - still[name].values).norm(dim=1) / multiple for name in still})
    return {name: torch.stack([run[name] for run in runs]).amax(dim=0) for name in still}
