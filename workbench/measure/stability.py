"""How far rounding alone moves a model's own outputs. At a few tokens, some models amplify it thousands of times."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench.measure.differences import FLOAT32_TOLERANCE, Differences, Outputs
from workbench.measure.reference import Reference
from workbench.models.copies import twin
from workbench.models.workload import Batch

ROUNDING = 3e-7  # about the relative error of one float32 matrix product
DRAWS = 4
# Where rounding alone moves a vector of the original by UNSTABLE, a variant may be off by MOST_EXCESS times that and
# still be close. A true fault shows at stable vectors too.
UNSTABLE, MOST_EXCESS = FLOAT32_TOLERANCE / 4, 30
MOST_UNSTABLE = 64  # inputs


def excess_over_wobble(reference: Reference, differences: Differences) -> float:
    """The errors over the tolerance, as a multiple of the original's wobble. Infinite if one is at a stable vector."""
    found = {name: differences.errors(name) for name in differences.worst()}
    over = {row for errors, _, rows in found.values() for row in rows[errors > FLOAT32_TOLERANCE].tolist()}
    if len(over) > MOST_UNSTABLE or any(len(e) > 1 and e.median() > FLOAT32_TOLERANCE for e, _, _ in found.values()):
        return math.inf
    excess = 0.0
    for row in sorted(over):
        index, place = reference.find(row)
        moves = _wobble(reference, {name: value[[place]] for name, value in reference.batches[index].items()})
        for name, (errors, norms, rows) in found.items():
            errors, norms = errors[rows == row], norms[rows == row]
            if len(errors) != len(moves[name]):
                return math.inf
            own = (moves[name] / norms)[errors > FLOAT32_TOLERANCE]
            if (own < UNSTABLE).any():
                return math.inf
            excess = max([excess, *(errors[errors > FLOAT32_TOLERANCE] / own).tolist()])
    return excess


def _wobble(reference: Reference, batch: Batch) -> dict[str, Tensor]:
    """For each output, the farthest that each of its vectors moves when every product is rounded another way."""
    model, masks = reference.subject.model, reference.masks_of(batch)
    draws, shaken = torch.Generator(model.device).manual_seed(0), twin(model)

    def shake(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        noise = torch.randn(output.shape, generator=draws, device=output.device, dtype=output.dtype)
        return output.addcmul(output, noise, value=ROUNDING)

    def outputs_of(which: Any) -> Outputs:
        return reference.real(reference.call(lambda batch: which(**batch), batch), masks)

    for module in shaken.modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | Conv1D):
            module.register_forward_hook(shake)
    still, runs = outputs_of(model), [outputs_of(shaken) for _ in range(DRAWS)]
    return {
        name: torch.stack([(run[name].values - vectors.values).norm(dim=1) for run in runs]).amax(dim=0)
        for name, vectors in still.items()
    }
