"""A model's own modules, found through the anatomy table."""

from dataclasses import dataclass
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from workbench.errors import Unsupported
from workbench.models.anatomy import ANATOMY, AttentionPaths, StackPaths
from workbench.models.tasks import task_of

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Attention:
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear
    norm: nn.LayerNorm


@dataclass(frozen=True)
class Layer:
    attention: Attention
    cross_attention: Attention | None
    up: nn.Linear
    down: nn.Linear
    norm: nn.LayerNorm


@dataclass(frozen=True)
class Stack:
    words: nn.Embedding | None
    positions: nn.Embedding
    token_types: nn.Embedding | None
    embedding_norm: nn.LayerNorm | None
    convolutions: tuple[nn.Conv1d, ...]
    layers: tuple[Layer, ...]
    final_norm: nn.LayerNorm | None
    norm_first: bool
    activation: str
    heads: int
    skipped_id: int | None  # the token that positions start after and do not count

    @property
    def width(self) -> int:
        return self.positions.embedding_dim

    @property
    def longest(self) -> int:
        """The most tokens that a row may hold."""
        return self.positions.num_embeddings - (0 if self.skipped_id is None else self.skipped_id + 1)


@dataclass(frozen=True)
class Head:
    steps: tuple[nn.Module | str, ...]  # a string names an activation
    first_token: bool


def encoder_of(model: PreTrainedModel) -> Stack:
    return _stack(model.base_model, ANATOMY[model.config.model_type].encoder)


def decoder_of(model: PreTrainedModel) -> Stack:
    paths = ANATOMY[model.config.model_type].decoder
    assert paths is not None
    return _stack(model.base_model, paths)


def head_of(model: PreTrainedModel) -> Head | None:
    """The task head, or a base model's pooler. None where there is neither, or the table does not list it."""
    anatomy = ANATOMY[model.config.model_type]
    paths = anatomy.heads.get(task_of(model).name)
    if paths is None or (model is model.base_model and getattr(model, "pooler", None) is None):
        return None
    own = getattr(model.config, anatomy.encoder.activation)
    steps = [
        own if step == "own()" else step[:-2] if step.endswith("()") else model.get_submodule(step)
        for step in paths.steps
    ]
    return Head(tuple(steps), paths.first_token)


def _stack(base: PreTrainedModel, paths: StackPaths) -> Stack:
    def optional(path: str | None, kind: type[M]) -> M | None:
        return _find(base, path, kind) if path else None

    layers = tuple(
        Layer(
            _attention(layer, paths.attention),
            _attention(layer, paths.cross_attention) if paths.cross_attention else None,
            _find(layer, paths.up, nn.Linear),
            _find(layer, paths.down, nn.Linear),
            _find(layer, paths.norm, nn.LayerNorm),
        )
        for layer in base.get_submodule(paths.layers)
    )
    return Stack(
        words=optional(paths.words, nn.Embedding),
        positions=base.get_submodule(paths.positions),
        token_types=optional(paths.token_types, nn.Embedding),
        embedding_norm=optional(paths.embedding_norm, nn.LayerNorm),
        convolutions=tuple(_find(base, path, nn.Conv1d) for path in paths.convolutions),
        layers=layers,
        final_norm=optional(paths.final_norm, nn.LayerNorm),
        norm_first=paths.norm_first,
        activation=getattr(base.config, paths.activation),
        heads=getattr(base.config, paths.heads),
        skipped_id=base.config.pad_token_id if paths.positions_skip_padding else None,
    )


def _attention(layer: nn.Module, paths: AttentionPaths) -> Attention:
    query, key, value, output = (
        _find(layer, path, nn.Linear) for path in (paths.query, paths.key, paths.value, paths.output)
    )
    return Attention(query, key, value, output, _find(layer, paths.norm, nn.LayerNorm))


def _find(root: nn.Module, path: str, kind: type[M]) -> M:
    try:
        module = root.get_submodule(path)
    except AttributeError:
        raise Unsupported(f"{type(root).__name__} has no {path}, so it is not the architecture it names.") from None
    if type(module) is not kind:  # a subclass, such as an adapter or a quantized layer, computes something else
        raise Unsupported(
            f"{path} is a {type(module).__module__}.{type(module).__name__}, not a plain {kind.__name__}. "
            "Merge adapters, and start from floating-point weights."
        )
    return module
