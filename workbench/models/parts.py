"""A model's own weights, found through the anatomy table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workbench.errors import Unsupported
from workbench.models.anatomy import ANATOMY, AttentionPaths, Site, StackPaths
from workbench.tasks import task_of

T = TypeVar("T")
_MPNET_REACH = 128  # fixed in its code


class Dense(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None
    module: nn.Module | None = None  # that it was read from


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # None for a root-mean-square norm
    eps: float


@dataclass(frozen=True)
class Attention:
    query: Dense
    key: Dense
    value: Dense
    output: Dense
    norm: Norm | None  # ModernBERT's first layer has none
    query_norm: Norm | None
    key_norm: Norm | None

    def joined(self) -> Dense:
        """A new layer that gives the query, key and value in one product."""
        parts = self.query, self.key, self.value
        biased = any(part.bias is not None for part in parts)
        return Dense(torch.cat([p.weight for p in parts]), torch.cat(list(map(bias_of, parts))) if biased else None)


@dataclass(frozen=True)
class Layer:
    attention: Attention
    cross_attention: Attention | None
    gate: Dense | None
    up: Dense
    down: Dense
    norm: Norm
    kind: str | None  # its entry in the config's layer_types
    window: int | None

    @property
    def products(self) -> dict[str, Dense]:
        """The first dense layer that takes each input, by a name for people."""
        found = {"query, key and value": self.attention.query, "attention output": self.attention.output}
        if across := self.cross_attention:
            found |= {"cross-attention query": across.query, "cross-attention output": across.output}
            found |= {"cross-attention key and value": across.key}
        return found | {"up projection": self.gate or self.up, "down projection": self.down}


@dataclass(frozen=True)
class Stack:
    paths: StackPaths
    token_embeddings: Tensor | None
    embed_scale: float
    positions: Tensor | None
    rotary: Any
    rotary_table: Tensor | None
    rotates_values: bool
    distance_bias: Tensor | None  # (heads, 2 × reach + 1), by the key's position minus the query's
    token_types: Tensor | None
    languages: Tensor | None
    embedding_norm: Norm | None
    convolutions: tuple[nn.Conv1d, ...]
    layers: tuple[Layer, ...]  # in the order that they run; a shared one appears as often as it does
    final_norm: Norm | None
    activation: str
    heads: int
    skipped_id: int | None  # the token that positions start after and do not count

    @property
    def width(self) -> int:
        return len(self.layers[0].norm.weight)

    @property
    def head_width(self) -> int:
        return len(self.layers[0].attention.query.weight) // self.heads

    @property
    def key_heads(self) -> int:
        return len(self.layers[0].attention.key.weight) // self.head_width

    @property
    def longest(self) -> int | None:
        """The most tokens that a row may hold, where a table of positions limits them."""
        first = self.paths.first_position if self.skipped_id is None else self.skipped_id + 1
        return None if self.positions is None else len(self.positions) - first


@dataclass(frozen=True)
class Head:
    steps: tuple[Dense | Norm | str, ...]  # a string names an activation
    first_token: bool
    scaled: bool
    bias: Tensor | None

    @property
    def width(self) -> int:
        return [len(step.weight) for step in self.steps if isinstance(step, Dense)][-1]


def bias_of(part: Dense | Norm) -> Tensor:
    return part.weight.new_zeros(len(part.weight)) if part.bias is None else part.bias


def encoder_of(model: PreTrainedModel) -> Stack:
    return _stack_in(model, ANATOMY[model.config.model_type].encoder)


def decoder_of(model: PreTrainedModel) -> Stack:
    return _stack_in(model, ANATOMY[model.config.model_type].decoder)


def head_of(model: PreTrainedModel) -> Head | None:
    """The task head, or a base model's pooler. None where there is neither, or the table does not list it."""
    anatomy, task = ANATOMY[model.config.model_type], task_of(model)
    paths = anatomy.heads.get(task.name)
    if paths is None or (not task.has_head and getattr(model, "pooler", None) is None):
        return None

    def step(path: str) -> Dense | Norm | str:
        if path.endswith("()"):
            return anatomy.activation(model.config) if path == "own()" else path[:-2]
        return _need(model, path, lambda module: _norm(module) or dense_of(module))

    scaled = bool(paths.scaled_by and getattr(model.config, paths.scaled_by, False))
    bias = model.get_buffer(paths.bias) if paths.bias else None
    return Head(tuple(map(step, paths.steps)), paths.first_token, scaled, bias)


def root_of(model: PreTrainedModel, paths: Site) -> tuple[nn.Module, PreTrainedConfig]:
    """The module that runs a stack's layers, and the config that sizes them."""
    root = model.base_model
    if paths.root and not hasattr(root, paths.layers.partition(".")[0]):
        root = getattr(root, paths.root, root)
    return root, getattr(root, "config", model.config)


def layer_modules(root: nn.Module, paths: Site, config: PreTrainedConfig) -> list[nn.Module]:
    """In the order that they run."""
    modules = _need(root, paths.layers, lambda module: list(module) if isinstance(module, nn.ModuleList) else None)
    if paths.shared_groups:
        steps = range(config.num_hidden_layers)
        groups: list[Any] = [modules[int(step / (len(steps) / config.num_hidden_groups))] for step in steps]
        modules = [layer for group in groups for layer in group.albert_layers]
    if not modules:
        raise Unsupported(f"{type(root).__name__} has no layers.")
    return modules


def stack_of(root: nn.Module, paths: StackPaths, config: PreTrainedConfig) -> Stack:
    if paths.norm_first_by:
        paths = replace(paths, norm_first=getattr(config, paths.norm_first_by))
    modules = layer_modules(root, paths, config)
    read = {module: _layer(_Place(root, module, index), paths, config) for index, module in enumerate(modules)}
    layers = tuple(read[module] for module in modules)
    is_scaled = paths.scale_embedding and config.scale_embedding
    return Stack(
        paths,
        token_embeddings=_find(root, paths.token_embeddings, _table),
        embed_scale=len(layers[0].norm.weight) ** 0.5 if is_scaled else 1.0,
        positions=_find(root, paths.positions, _table),
        rotary=paths.rotary and root.get_submodule(paths.rotary),
        rotary_table=_find(root, paths.rotary_table, _table),
        rotates_values=getattr(config, "rotary_value", False),
        distance_bias=_find(root, paths.relative_bias, _distance_bias),
        token_types=_find(root, paths.token_types, _table),
        languages=_find(root, paths.languages, _table),
        embedding_norm=_find(root, paths.embedding_norm, _norm),
        convolutions=tuple(_need(root, path, lambda module: module) for path in paths.convolutions),
        layers=layers,
        final_norm=_find(root, paths.final_norm, _norm),
        activation=paths.activation_in(config),
        heads=getattr(config, paths.heads),
        skipped_id=config.pad_token_id if paths.positions_skip_padding else None,
    )


def _stack_in(model: PreTrainedModel, paths: StackPaths | None) -> Stack:
    assert paths
    root, config = root_of(model, paths)
    return stack_of(root, paths, config)


class _Place(NamedTuple):
    """One layer, from which paths start."""

    root: nn.Module
    layer: nn.Module
    number: int

    def start(self, path: str) -> tuple[nn.Module, str]:
        return (self.root, path[1:].format(self.number)) if path.startswith("/") else (self.layer, path)


def _layer(place: _Place, paths: StackPaths, config: PreTrainedConfig) -> Layer:
    gate = _find(place.layer, paths.gate, dense_of)
    up, down = (_need(*place.start(path), dense_of) for path in (paths.up, paths.down))
    if paths.gate == paths.up:
        gate, up = _split(up, 2)
    kind = config.layer_types[place.number] if paths.window else None
    return Layer(
        _attention(place, paths.attention),
        _attention(place, paths.cross_attention) if paths.cross_attention else None,
        gate,
        up,
        down,
        _need(*place.start(paths.norm), _norm),
        kind,
        getattr(config, paths.window) if paths.window and kind == "sliding_attention" else None,
    )


def _attention(place: _Place, paths: AttentionPaths) -> Attention:
    layer = place.layer
    query, key, value, output = (_need(layer, p, dense_of) for p in (paths.query, paths.key, paths.value, paths.output))
    if paths.query == paths.key:
        query, key, value = _split(query, 3)
    has_norm = type(getattr(layer, paths.norm, None)) is not nn.Identity
    norm = _need(*place.start(paths.norm), _norm) if has_norm else None
    head_norms = (_find(layer, path, _norm) for path in (paths.query_norm, paths.key_norm))
    return Attention(query, key, value, output, norm, *head_norms)


def _split(dense: Dense, count: int) -> list[Dense]:
    biases = [None] * count if dense.bias is None else dense.bias.chunk(count)
    return [Dense(*part, dense.module) for part in zip(dense.weight.chunk(count), biases, strict=True)]


def _distance_bias(module: Any) -> Tensor:
    """From the module's own square of biases. Past `reach`, all distances share a value."""
    if hasattr(module, "compute_bias"):
        reach = module.relative_attention_max_distance
        square = module.compute_bias(reach + 1, reach + 1)[0]
    else:
        square = module.compute_position_bias(module.relative_attention_bias.weight.new_empty(1, _MPNET_REACH + 1))[0]
    return torch.cat([square[:, -1, :-1], square[:, 0]], dim=1).detach()


# These give None for any other module. A subclass, such as an adapter or a quantized layer, computes something else.
def dense_of(module: Any) -> Dense | None:
    if type(module) is Conv1D:
        return Dense(_tensor(module, "weight").T, _tensor(module, "bias"), module)
    return Dense(_tensor(module, "weight"), _tensor(module, "bias"), module) if type(module) is nn.Linear else None


def _norm(module: Any) -> Norm | None:
    if type(module) is nn.LayerNorm:
        weight, bias = _tensor(module, "weight"), _tensor(module, "bias")
        return Norm(weight, torch.zeros_like(weight) if bias is None else bias, module.eps)
    is_rms = _is_stock(module) and hasattr(module, "variance_epsilon")
    return Norm(_tensor(module, "weight"), None, module.variance_epsilon) if is_rms else None


def _table(module: Any) -> Tensor | None:
    return _tensor(module, "weight") if isinstance(module, nn.Embedding) and _is_stock(module) else None


def _tensor(module: Any, name: str) -> Any:
    """A pruned module computes it at the start of each call, so what it holds may be stale."""
    whole = getattr(module, f"{name}_orig", None)
    return getattr(module, name) if whole is None else whole * getattr(module, f"{name}_mask")


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.nn.modules.", "transformers.models."))


def _need(root: nn.Module, path: str, read: Callable[[Any], T | None]) -> T:
    part = _find(root, path, read)
    assert part is not None
    return part


def _find(root: nn.Module, paths: str | None, read: Callable[[Any], T | None]) -> T | None:
    for path in (paths or "").split("|"):
        if not path:
            return None
        try:
            module = root.get_submodule(path)
        except AttributeError:
            continue
        if (part := read(module)) is None:
            raise Unsupported(
                f"{path} is a {type(module).__module__}.{type(module).__name__}, not the plain layer that belongs "
                "there. Merge adapters, and start from floating-point weights."
            )
        return part
    raise Unsupported(f"{type(root).__name__} has no {paths}, so it is not the architecture that it names.")
