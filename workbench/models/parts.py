"""A model's own weights, found through the anatomy table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workbench.errors import Unsupported
from workbench.models.anatomy import ANATOMY, AttentionPaths, StackPaths
from workbench.models.tasks import task_of

T = TypeVar("T")


class Dense(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None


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
    norm: Norm
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass(frozen=True)
class Layer:
    attention: Attention
    cross_attention: Attention | None
    gate: Dense | None
    up: Dense
    down: Dense
    norm: Norm


@dataclass(frozen=True)
class Stack:
    paths: StackPaths
    words: Tensor | None
    word_scale: float
    positions: Tensor | None
    rotary: Any
    relative_bias: Any
    token_types: Tensor | None
    embedding_norm: Norm | None
    convolutions: tuple[nn.Conv1d, ...]
    layers: tuple[Layer, ...]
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


def encoder_of(model: PreTrainedModel) -> Stack:
    return _stack(model.base_model, ANATOMY[model.config.model_type].encoder)


def decoder_of(model: PreTrainedModel) -> Stack:
    return _stack(model.base_model, ANATOMY[model.config.model_type].decoder)


def head_of(model: PreTrainedModel) -> Head | None:
    """The task head, or a base model's pooler. None where there is neither, or the table does not list it."""
    anatomy, task = ANATOMY[model.config.model_type], task_of(model)
    paths = anatomy.heads.get(task.name)
    if paths is None or (task.name == "feature-extraction" and getattr(model, "pooler", None) is None):
        return None

    def step(path: str) -> Dense | Norm | str:
        if path.endswith("()"):
            return anatomy.activation(model.config) if path == "own()" else path[:-2]
        return _need(model, path, lambda module: _norm(module) or _dense(module))

    scaled = bool(paths.scaled_by and getattr(model.config, paths.scaled_by, False))
    bias = model.get_buffer(paths.bias) if paths.bias else None
    return Head(tuple(map(step, paths.steps)), paths.first_token, scaled, bias)


def _stack(base: PreTrainedModel, paths: StackPaths | None) -> Stack:
    assert paths
    layers = tuple(
        Layer(
            _attention(layer, paths.attention),
            _attention(layer, paths.cross_attention) if paths.cross_attention else None,
            _find(layer, paths.gate, _dense),
            _need(layer, paths.up, _dense),
            _need(layer, paths.down, _dense),
            _need(layer, paths.norm, _norm),
        )
        for layer in base.get_submodule(paths.layers)
    )
    if not layers:
        raise Unsupported(f"{type(base).__name__} has no layers.")
    scales_words = paths.words_scaled and base.config.scale_embedding
    return Stack(
        paths,
        words=_find(base, paths.words, _table),
        word_scale=len(layers[0].norm.weight) ** 0.5 if scales_words else 1.0,
        positions=_find(base, paths.positions, _table),
        rotary=paths.rotary and base.get_submodule(paths.rotary),
        relative_bias=paths.relative_bias and base.get_submodule(paths.relative_bias),
        token_types=_find(base, paths.token_types, _table),
        embedding_norm=_find(base, paths.embedding_norm, _norm),
        convolutions=tuple(map(base.get_submodule, paths.convolutions)),
        layers=layers,
        final_norm=_find(base, paths.final_norm, _norm),
        activation=getattr(base.config, paths.activation),
        heads=getattr(base.config, paths.heads),
        skipped_id=base.config.pad_token_id if paths.positions_skip_padding else None,
    )


def _attention(layer: nn.Module, paths: AttentionPaths) -> Attention:
    query, key, value, output = (_need(layer, p, _dense) for p in (paths.query, paths.key, paths.value, paths.output))
    if paths.query == paths.key:
        assert query.bias is not None
        query, key, value = map(Dense, query.weight.chunk(3), query.bias.chunk(3))
    head_norms = (_find(layer, path, _norm) for path in (paths.query_norm, paths.key_norm))
    return Attention(query, key, value, output, _need(layer, paths.norm, _norm), *head_norms)


# These give None for any other module. A subclass, such as an adapter or a quantized layer, computes something else.
def _dense(module: Any) -> Dense | None:
    if type(module) is Conv1D:
        return Dense(module.weight.T, module.bias)
    return Dense(module.weight, module.bias) if type(module) is nn.Linear else None


def _norm(module: Any) -> Norm | None:
    if type(module) is nn.LayerNorm:
        return Norm(module.weight, module.bias, module.eps)
    is_rms = _is_stock(module) and hasattr(module, "variance_epsilon")
    return Norm(module.weight, None, module.variance_epsilon) if is_rms else None


def _table(module: Any) -> Tensor | None:
    return module.weight if isinstance(module, nn.Embedding) and _is_stock(module) else None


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
