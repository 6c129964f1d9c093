"""Copies of a model that leave the original alone and cost no memory."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel


def twin(model: PreTrainedModel) -> PreTrainedModel:
    """An eval-mode copy with its own config, modules and `Parameter`s, over the same weight storage.

    Ties and state-dict keys are kept. `.to()` and `load_state_dict` on the twin do not reach the original.
    """
    with torch.inference_mode(False):
        shared = {id(p): nn.Parameter(p.detach(), p.requires_grad and not p.is_inference()) for p in model.parameters()}
        result = copy.deepcopy(model, shared)
    for module in result.modules():
        if module._parameters and not getattr(module, "_unshares_on_load", False):
            module._unshares_on_load = True
            module.register_load_state_dict_pre_hook(unshare)
    return result.eval()


def unshare(module: nn.Module, *_: Any) -> None:
    """Give a module's own parameters their own storage, before something writes to them in place."""
    for parameter in module.parameters(recurse=False):
        parameter.data = parameter.data.clone()


def moved(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """The model itself if it is already there, else a copy."""
    return model if (model.device, model.dtype) == (device, dtype) else twin(model).to(device, dtype)
