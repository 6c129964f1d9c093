"""Jagged substitution: encoders on packed tokens, with no work spent on padding."""

from transformers import PreTrainedModel

from workbench.optimizations.conversion import revert
from workbench.optimizations.jagged import JAGGED

__all__ = ["revert", "substitute"]


def substitute(model: PreTrainedModel) -> PreTrainedModel:
    """An eval-mode copy that is called the same way and shares the weights. Call it under `torch.no_grad()`."""
    return JAGGED.apply(model)
