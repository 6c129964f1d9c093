"""BetterTransformer: encoder layers as PyTorch's fused layer, on nested tensors."""

from transformers import PreTrainedModel

from workbench.optimizations.bettertransformer import BETTERTRANSFORMER
from workbench.optimizations.conversion import revert

__all__ = ["convert", "revert"]


def convert(model: PreTrainedModel) -> PreTrainedModel:
    """An eval-mode copy that is called the same way and shares the weights. Call it under `torch.no_grad()`."""
    return BETTERTRANSFORMER.apply(model)
