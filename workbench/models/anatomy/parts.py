"""Finding a model's modules by the paths of its anatomy row, and reading each as an operator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workbench.errors import Unsupported
from workbench.models.anatomy import ANATOMY, Site, StackPaths
from workbench.runtime.ops import Linear, Norm

BLANK = torch.empty(1, 1, device="meta")  # stands for every weight where there is only a config


def stacks_in(model: PreTrainedModel) -> tuple[StackPaths, ...]:
    """The stacks of its row that it has. An image classifier on two towers has only the second."""
    anatomy = ANATOMY[model.config.model_type]
    return anatomy.stacks[1:] if anatomy.second_encoder and model.main_input_name == "pixel_values" else anatomy.stacks


def classifies_by_first_token(model: PreTrainedModel) -> bool:
    """Whether it is transformers' own image classifier of a row that reads no other token."""
    anatomy = ANATOMY.get(model.config.model_type)
    head = anatomy and anatomy.head("image-classification", model.config)
    is_plain = _is_stock(model) and type(model).__name__.endswith("ForImageClassification")
    return bool(head and head.pooling == "first" and is_plain)


def root_of(model: PreTrainedModel, paths: Site) -> tuple[nn.Module, PreTrainedConfig]:
    """The module that runs a stack's layers, and the config that sizes them."""
    root = model.base_model
    if paths.root and not hasattr(root, paths.layers.partition(".")[0]):
        root = getattr(root, paths.root, root)
    return root, getattr(root, "config", model.config)


def pooler_of(root: nn.Module, paths: StackPaths) -> list[Callable[[Tensor], Tensor]]:
    """The steps from its hidden states to its pooled output. It is empty where the model has none."""
    steps = [_first if step == "first" else getattr(root, step, None) for step in paths.pooler or ["pooler"]]
    return [step for step in steps if step is not None]


def _first(hidden: Tensor) -> Tensor:
    return hidden[:, 0]


def layer_modules(root: nn.Module, paths: Site, config: PreTrainedConfig) -> list[nn.Module]:
    """In the order that they run."""
    modules = _find(root, paths.layers, lambda module: list(module) if isinstance(module, nn.ModuleList) else None)
    if paths.shared_groups:
        steps = range(config.num_hidden_layers)
        groups = [modules[int(step / (len(steps) / config.num_hidden_groups))] for step in steps]
        modules = [layer for group in groups for layer in group.albert_layers]
    if not modules:
        raise Unsupported(f"{type(root).__name__} has no layers.")
    return modules


@dataclass(frozen=True)
class Reader:
    """Each method gives None for no path, and for an optional part that the model lacks.

    With no `root`, every part is taken to be there, and its weights are `BLANK`.
    """

    root: nn.Module | None
    names: Mapping[nn.Module, str]  # what the linear layers are called
    layer: nn.Module | None = None  # that paths start from, unless they start with a slash
    number: int = 0  # of that layer

    def find(self, path: str | None, read: Callable[[Any], Any], blank: Any = BLANK) -> Any:
        if path is None or self.root is None:
            return path and blank
        if self.layer is None or path.startswith("/"):
            return _find(self.root, path.lstrip("/").format(self.number), read)
        return _find(self.layer, path, read)

    def linear(self, path: str | None) -> Any:
        return self.find(path, lambda module: linear_of(module, self.names[module]), Linear(BLANK, None))

    def norm(self, path: str | None, adds_one: bool = False) -> Any:
        """ModernBERT's first layer has an identity in place of its norm."""
        read = _norm_plus_one if adds_one else _norm
        return self.find(path, lambda part: type(part) is not nn.Identity and read(part), Norm(BLANK, BLANK, 0)) or None

    def norm_or_linear(self, path: str) -> Norm | Linear:
        return self.find(path, lambda part: _norm(part) or linear_of(part, self.names[part]), Linear(BLANK, None))

    def table(self, path: str | None) -> Any:
        return self.find(path, _table)

    def parameter(self, path: str | None) -> Any:
        module, _, name = (path or "").rpartition(".")
        return self.find(path and module, lambda part: tensor_of(part, name))

    def in_layer(self, layer: nn.Module | None, number: int) -> "Reader":
        return replace(self, layer=layer, number=number)


def linears_in(root: nn.Module) -> list[Linear]:
    """All its plain linear layers, whether or not an anatomy row names them."""
    return [linear for name, module in root.named_modules() if (linear := linear_of(module, name))]


# These give None for any other module. A subclass, such as an adapter or a quantized layer, computes something else.
def linear_of(module: Any, name: str = "") -> Linear | None:
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight = tensor_of(module, "weight")
    return Linear(weight.T if type(module) is Conv1D else weight, tensor_of(module, "bias"), name=name)


def _norm(module: Any) -> Norm | None:
    if type(module) is nn.LayerNorm:
        weight, bias = tensor_of(module, "weight"), tensor_of(module, "bias")
        return Norm(weight, torch.zeros_like(weight) if bias is None else bias, module.eps)
    is_rms = _is_stock(module) and hasattr(module, "variance_epsilon")
    return Norm(tensor_of(module, "weight"), None, module.variance_epsilon) if is_rms else None


def _norm_plus_one(module: Any) -> Norm | None:
    """Its weight is in float32 at least, as the sum would lose most of its digits in half precision."""
    if not _is_stock(module):
        return None
    weight = tensor_of(module, "weight")
    return Norm(weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1, None, module.eps)


def _table(module: Any) -> Tensor | None:
    return tensor_of(module, "weight") if isinstance(module, nn.Embedding) and _is_stock(module) else None


def tensor_of(module: Any, name: str) -> Any:
    """A pruned module computes it at the start of each call, so what it holds may be stale."""
    whole = getattr(module, f"{name}_orig", None)
    return getattr(module, name) if whole is None else whole * getattr(module, f"{name}_mask")


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.nn.modules.", "transformers.models."))


def _find(root: nn.Module, paths: str, read: Callable[[Any], Any]) -> Any:
    """The path `.` is the root itself."""
    for path in paths.split("|"):
        if not path:
            return None
        try:
            module = root.get_submodule(path.strip("."))
        except AttributeError:
            continue
        if (part := read(module)) is None:
            raise Unsupported(
                f"{path} is a {type(module).__module__}.{type(module).__name__}, not the plain layer that belongs "
                "there. Merge adapters, and start from floating-point weights."
            )
        return part
    raise Unsupported(f"{type(root).__name__} has no {paths}, so it is not the architecture that it names.")
