"""Copies of a model that leave the original alone."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from workbench.errors import BadArgument
from workbench.saved import stable

Module = TypeVar("Module", bound=nn.Module)


def model_in(wrapper: object) -> PreTrainedModel:
    """A transformers model itself, or the one inside a module such as a `SentenceTransformer`."""
    if isinstance(wrapper, PreTrainedModel):
        return wrapper
    inner = [m for m in wrapper.modules() if isinstance(m, PreTrainedModel)] if isinstance(wrapper, nn.Module) else []
    if not inner:
        raise BadArgument(
            f"Expected a transformers model, and got {type(wrapper).__name__}. "
            + ("Pass its .model." if hasattr(wrapper, "model") else "For a Hub id, pass wb.load(id).model.")
        )
    if set(inner) - set(inner[0].modules()):
        raise BadArgument(f"This {type(wrapper).__name__} holds several transformers models. Pass one of them.")
    return inner[0]


def with_model(wrapper: Module, change: Callable[[PreTrainedModel], PreTrainedModel]) -> Module:
    """`change` makes a new model from a transformers model. A module that holds one is copied around the result."""
    inner = model_in(wrapper)
    return change(inner) if inner is wrapper else shared_copy(wrapper, {id(inner): change(inner)})


def shared_copy(model: Module, replacements: dict[int, Any] | None = None) -> Module:
    """An eval-mode copy with its own config, modules and `Parameter`s, over the same weight storage.

    Ties and state-dict keys are kept. `.to()` and `load_state_dict` on the copy do not reach the original.
    `replacements` replaces parts, by their `id`.
    """
    with torch.inference_mode(False):
        shared = {id(p): nn.Parameter(p.detach(), _trains(p)) for p in model.parameters()}
        result: Any = copy.deepcopy(model, shared | computed_tensors(model) | (replacements or {}))
    for module in result.modules():
        if module._parameters and not getattr(module, "_unshares_on_load", False):
            module._unshares_on_load = True
            module.register_load_state_dict_pre_hook(unshare)
    return result.eval()


def own_copy(model: Module) -> Module:
    """As `shared_copy`, with weights of its own, so that a write to either model does not reach the other."""
    with torch.inference_mode(False):
        weights = {id(p): nn.Parameter(p.detach().clone(), _trains(p)) for p in model.parameters()}
    return shared_copy(model, weights)


def _trains(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad and not parameter.is_inference()


def computed_tensors(model: nn.Module) -> dict[int, Any]:
    """For `deepcopy`, which refuses them: tensors that modules computed with gradients on, as pruning does a weight."""
    values = tree_leaves([list(vars(module).values()) for module in model.modules()])  # in dicts and lists too
    tensors = (value for value in values if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter))
    return {id(tensor): tensor.detach() for tensor in tensors if tensor.requires_grad}


@stable
def unshare(module: nn.Module, *_: Any) -> None:
    """Give a module's own parameters their own storage, before something writes to them in place."""
    for parameter in module.parameters(recurse=False):
        parameter.data = parameter.data.clone()


def moved(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """The model itself if it is already there, else a copy."""
    return model if (model.device, model.dtype) == (device, dtype) else shared_copy(model).to(device, dtype)
