"""Jagged substitution: layers on packed tokens, with no work spent on padding."""

from workbench.optimizations.jagged import JAGGED
from workbench.optimizations.packed.conversion import Model, describe, revert

__all__ = ["describe", "revert", "substitute"]


def substitute(model: Model) -> Model:
    """An eval-mode copy that is called the same way and shares the weights. Call it under `torch.no_grad()`.

    `model` is a transformers model, or a module that holds one, such as a `SentenceTransformer`.
    """
    return JAGGED.apply(model)
