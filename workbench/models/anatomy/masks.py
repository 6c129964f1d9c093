"""Which positions of a model's outputs are real, and which are padding."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workbench.models.anatomy import ANATOMY, Site
from workbench.models.anatomy.parts import root_of
from workbench.tasks.tensors import token_mask


class _Reached(BaseException):
    """Ends a forward pass early."""


def root_mask(root: Any, site: Site, mask: Any) -> Any:
    """From the mask that a stack's root was given, the (batch, length) one of its layers."""
    if mask is None or site.ignores_mask:
        return None
    if site.padding == "frames" and isinstance(mask, Tensor) and mask.ndim == 2:
        return root._get_feature_vector_attention_mask(int(root._get_feat_extract_output_lengths(mask.shape[1])), mask)
    if site.padding == "joined":
        return mask[:, 0, 0] == 0 if mask.is_floating_point() else mask[:, 0, 0]
    return mask


def masks_of(model: PreTrainedModel, batch: Mapping[str, Tensor]) -> list[Tensor]:
    """A mask for each shape that a per-position output may have: that of the layers first, then that of the tokens."""
    masks, anatomy = [token_mask(batch)], ANATOMY.get(model.config.model_type)
    site = anatomy.stacks[0] if anatomy else None
    if site and site.padding == "frames":
        masks.insert(0, root_mask(model.base_model, site, batch.get("attention_mask")))
    elif site and site.padding == "joined" and batch.keys() & {"attention_mask", "pixel_mask"}:

        def stop(root: Any, args: Any, kwargs: dict[str, Any]) -> None:
            masks.insert(0, root_mask(root, site, kwargs.get("attention_mask")))
            raise _Reached

        with root_of(model, site)[0].register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
            model(**batch)
    return [mask != 0 for mask in masks if mask is not None]


@contextmanager
def same_draws(model: PreTrainedModel) -> Iterator[None]:
    """Some models shuffle or drop image patches at random. Inside this, every run makes the same choice."""
    anatomy, device = ANATOMY.get(model.config.model_type), model.device
    draws, on_gpu = bool(anatomy and anatomy.random), device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else [], enabled=draws):
        if draws:
            torch.default_generator.manual_seed(0)
        if draws and on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(0)
        yield
