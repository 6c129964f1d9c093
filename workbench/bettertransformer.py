"""BetterTransformer: encoder layers as PyTorch's fused layer, on nested tensors."""

import warnings
from typing import Any

from transformers import PreTrainedModel

from workbench.measure.reference_pipeline import verify_conversion
from workbench.models.copies import model_in
from workbench.models.loading.adapters import is_adapted, merged
from workbench.optimizations.bettertransformer import BETTERTRANSFORMER
from workbench.optimizations.bettertransformer.torchtext import from_torchtext, from_torchtext_encoder
from workbench.optimizations.packed import conversion
from workbench.optimizations.packed.conversion import Model, describe, revert

__all__ = ["BetterTransformer", "convert", "describe", "from_torchtext", "from_torchtext_encoder", "revert"]


def convert(model: Model) -> Model:
    """An eval-mode copy with its own weights, called the same way. Call it under `torch.no_grad()`.

    `model` is a transformers model, or a module that holds one, such as a `SentenceTransformer`.
    An adapter is merged into the copy.
    """
    model = merged(model)
    verify_conversion(model, converted := BETTERTRANSFORMER.apply(model))
    if not conversion.fast_paths(converted):
        warnings.warn(f"bettertransformer: {describe(converted)}", stacklevel=2)
    return converted


class BetterTransformer:
    """Optimum's interface."""

    @staticmethod
    def transform(
        model: PreTrainedModel,
        keep_original_model: bool = False,
        max_memory: Any = None,
        offload_dir: Any = None,
        **_: Any,
    ) -> PreTrainedModel:
        """As in Optimum, `model` itself is converted unless it is to be kept. Nothing is reloaded or offloaded.

        A model with an adapter is always kept, since merging would destroy the adapter.
        """
        converted = convert(model)
        if not (keep_original_model or is_adapted(model)):
            BETTERTRANSFORMER.install(conversion.strip(model_in(model)))
            for proven, own in zip(conversion.fast_paths(converted), conversion.fast_paths(model), strict=True):
                own.reads = proven.reads
            converted = model
        converted.use_bettertransformer = True
        return converted.train(model.training)

    @staticmethod
    def reverse(bt_model: PreTrainedModel) -> PreTrainedModel:
        return revert(bt_model).train(bt_model.training)
