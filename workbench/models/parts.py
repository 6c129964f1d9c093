"""A model's own weights, found through the anatomy table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workbench.errors import Unsupported
from workbench.kernels.encoder import RelativeEmbeddings
from workbench.models import positions
from workbench.models.anatomy import ANATOMY, AttentionPaths, Pooling, Site, StackPaths
from workbench.models.positions import Rotary, RotaryTable
from workbench.tasks import task_of

T = TypeVar("T")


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
    output_norm: Norm | None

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
    down_norm: Norm | None
    window: int | None
    rotary: Rotary | RotaryTable | None  # layers that turn by the same angles share one
    relative: RelativeEmbeddings | None
    distance_projection: Dense | None  # to (buckets × heads) biases

    @property
    def products(self) -> dict[str, Dense]:
        """The first dense layer that takes each input, by a name for people."""
        found = {"query, key and value": self.attention.query, "attention output": self.attention.output}
        if across := self.cross_attention:
            found |= {"cross-attention query": across.query, "cross-attention output": across.output}
            found |= {"cross-attention key and value": across.key}
        return found | {"up projection": self.gate or self.up, "down projection": self.down}


class SideConvolution(NamedTuple):
    """The first layer's output becomes `norm(output + activation(dense(neighbours)))`."""

    dense: Dense  # of three embeddings side by side: before the token, its own and after it, with zeros for padding
    activation: str
    norm: Norm


@dataclass(frozen=True)
class Stack:
    paths: StackPaths
    token_embeddings: Tensor | None
    embed_scale: float
    positions: Tensor | None
    rotates_values: bool
    distance_bias: Tensor | None  # (heads, 2 × reach + 1), by the key's position minus the query's
    distance_buckets: Tensor | None  # of each layer's `distance_projection`, by how far the key is behind
    token_types: Tensor | None
    languages: Tensor | None
    embedding_projection: Dense | None
    embedding_norm: Norm | None
    convolutions: tuple[nn.Conv1d, ...]
    side_convolution: SideConvolution | None
    stream_embeddings: Tensor | None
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
    def score_scale(self) -> float:
        return self.paths.score_scale or self.head_width**-0.5

    @property
    def longest(self) -> int | None:
        """The most tokens that a row may hold, where its positions limit them."""
        if self.positions is None or self.paths.clamps_positions:
            return self.paths.rotary_limit
        return len(self.positions) - (self.paths.first_position if self.skipped_id is None else self.skipped_id + 1)


@dataclass(frozen=True)
class Head:
    steps: tuple[Dense | Norm | str, ...]  # a string names an activation
    pooling: Pooling | None = None
    scaled: bool = False
    bias: Tensor | None = None
    softcap: float | None = None

    @property
    def first_token(self) -> bool:
        return self.pooling == "first"

    @property
    def width(self) -> int:
        return [len(step.weight) for step in self.steps if isinstance(step, Dense)][-1]


def bias_of(part: Dense | Norm) -> Tensor:
    return part.weight.new_zeros(len(part.weight)) if part.bias is None else part.bias


def encoder_of(model: PreTrainedModel) -> Stack:
    """Or a decoder that is used as one."""
    return _stack_in(model, ANATOMY[model.config.model_type].stacks[0])


def decoder_of(model: PreTrainedModel) -> Stack:
    return _stack_in(model, ANATOMY[model.config.model_type].decoder)


def head_of(model: PreTrainedModel) -> Head | None:
    """The task head, or a base model's pooler. None where there is neither, or the table does not list it."""
    anatomy, task = ANATOMY[model.config.model_type], task_of(model)
    paths = anatomy.head(task.name, model.config)
    if paths is None or (not task.has_head and getattr(model, "pooler", None) is None):
        return None

    def step(path: str) -> Dense | Norm | str:
        if path.endswith("()"):
            return anatomy.activation(model.config) if path == "own()" else path[:-2]
        return _need(model, path, lambda module: _norm(module) or dense_of(module))

    bias = model.get_buffer(paths.bias) if paths.bias else None
    return Head(tuple(map(step, paths.steps)), paths.pooling, paths.scaled, bias, paths.softcap)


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
    paths = paths.given(config)
    modules, reader = layer_modules(root, paths, config), _LayerReader(root, paths, config)
    read = {module: reader.layer(module, number) for number, module in enumerate(modules)}
    layers = tuple(read[module] for module in modules)
    width = len(layers[0].norm.weight)
    scale = _find(root, paths.token_embeddings, lambda table: getattr(table, "embed_scale", width**0.5))
    return Stack(
        paths,
        token_embeddings=_find(root, paths.token_embeddings, _table),
        embed_scale=float(scale) if paths.scale_embedding and scale else 1.0,
        positions=_find(root, paths.positions, attrgetter("weights") if paths.sinusoidal else _table),
        rotates_values=getattr(config, "rotary_value", False),
        distance_bias=_find(root, paths.relative_bias, positions.distance_bias),
        distance_buckets=positions.projection_buckets(root) if paths.distance_projection else None,
        token_types=_find(root, paths.token_types, _table),
        languages=_find(root, paths.languages, _table),
        embedding_projection=_find(root, paths.embedding_projection, dense_of),
        embedding_norm=_find(root, paths.embedding_norm, reader.norm),
        convolutions=tuple(_need(root, path, lambda module: module) for path in paths.convolutions),
        side_convolution=_find(root, paths.side_convolution, _side_convolution),
        stream_embeddings=_find(root, paths.stream_embeddings, _table),
        layers=layers,
        final_norm=_find(root, paths.final_norm, reader.norm),
        activation=paths.activation_in(config),
        heads=getattr(config, paths.heads),
        skipped_id=config.pad_token_id if paths.positions_skip_padding else None,
    )


def relative_embeddings_of(model: PreTrainedModel) -> Tensor | None:
    """The table that DeBERTa's layers pass through their dense layers, beside the tokens."""
    anatomy = ANATOMY.get(model.config.model_type)
    return _relative_table(model.base_model, anatomy.stacks[0].given(model.config)) if anatomy else None


def _stack_in(model: PreTrainedModel, paths: StackPaths | None) -> Stack:
    assert paths
    root, config = root_of(model, paths)
    return stack_of(root, paths, config)


class _LayerReader:
    """Reads the layers of one stack, and holds what they share."""

    def __init__(self, root: nn.Module, paths: StackPaths, config: PreTrainedConfig) -> None:
        self._root, self._paths, self._config = root, paths, config
        self.norm = _norm_plus_one if paths.norm_adds_one else _norm
        table = _find(root, paths.rotary_table, _table)
        self._rotary_table = None if table is None else RotaryTable(table)
        self._rotaries: dict[str, Rotary | None] = {}
        self._buckets = _find(root, paths.relative_embeddings, positions.embedding_buckets)
        self._relative_table = _relative_table(root, paths)

    def layer(self, module: nn.Module, number: int) -> Layer:
        paths, types = self._paths, getattr(self._config, "layer_types", None)

        def find(path: str | None, read: Callable[[Any], Any]) -> Any:
            from_root = path is not None and path.startswith("/")
            return _find(self._root, path[1:].format(number), read) if path and from_root else _find(module, path, read)

        gate, up, down = (find(path, dense_of) for path in (paths.gate, paths.up, paths.down))
        if paths.gate == paths.up:
            gate, up = _split(up, [len(up.weight) // 2] * 2)
        attention = self._attention(module, find, paths.attention)
        layer_type = types[number] if types else "sliding_attention"
        rotates = not paths.rotary_if or attrgetter(paths.rotary_if)(module)
        return Layer(
            attention,
            self._attention(module, find, paths.cross_attention) if paths.cross_attention else None,
            gate,
            up,
            down,
            norm=find(paths.norm, self.norm),
            down_norm=find(paths.down_norm, self.norm),
            window=paths.window if layer_type == "sliding_attention" else None,
            rotary=(self._rotary_table or self._rotary(layer_type)) if rotates else None,
            relative=self._relative(module, attention),
            distance_projection=find(paths.distance_projection, dense_of),
        )

    def _attention(self, layer: nn.Module, find: Callable[..., Any], paths: AttentionPaths) -> Attention:
        query, key, value, output = (find(p, dense_of) for p in (paths.query, paths.key, paths.value, paths.output))
        if paths.query == paths.key:
            width = output.weight.shape[1]
            query, key, value = _split(query, [width, *[(len(query.weight) - width) // 2] * 2])
        has_norm = type(getattr(layer, paths.norm, None)) is not nn.Identity
        norms = paths.norm if has_norm else None, paths.query_norm, paths.key_norm, paths.output_norm
        return Attention(query, key, value, output, *(find(path, self.norm) for path in norms))

    def _rotary(self, layer_type: str) -> Rotary | None:
        if layer_type not in self._rotaries:
            read = partial(positions.rotary_of, layer_type=layer_type)
            self._rotaries[layer_type] = _find(self._root, self._paths.rotary, read)
        return self._rotaries[layer_type]

    def _relative(self, layer: nn.Module, attention: Attention) -> RelativeEmbeddings | None:
        """Each distance's key and query come from the tokens' own projections, or from a pair beside those."""
        paths, config, table = self._paths, self._config, self._relative_table
        if self._buckets is None or table is None:
            return None
        block = layer.get_submodule(paths.attention.query.rpartition(".")[0])

        def project(term: str, shared: Dense, own: str) -> Tensor:
            dense = _find(block, f"{own}|", dense_of) or shared
            rows = F.linear(table, dense.weight, dense.bias).detach() * (term in config.pos_att_type)
            return rows.unflatten(1, (getattr(config, paths.heads), -1)).transpose(0, 1).contiguous()

        keys, queries = project("c2p", attention.key, "pos_key_proj"), project("p2c", attention.query, "pos_query_proj")
        return RelativeEmbeddings(keys, queries, self._buckets)


def _relative_table(root: nn.Module, paths: StackPaths) -> Tensor | None:
    return _find(root, paths.relative_embeddings, lambda encoder: encoder.get_rel_embedding())


def _split(dense: Dense, sizes: list[int]) -> list[Dense]:
    biases = [None] * len(sizes) if dense.bias is None else dense.bias.split(sizes)
    return [Dense(*part, dense.module) for part in zip(dense.weight.split(sizes), biases, strict=True)]


def _side_convolution(module: Any) -> SideConvolution:
    weight = _tensor(module.conv, "weight").transpose(1, 2).flatten(1)
    return SideConvolution(Dense(weight, module.conv.bias), module.conv_act, _need(module, "LayerNorm", _norm))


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


def _norm_plus_one(module: Any) -> Norm | None:
    """Its weight is in float32 at least, as the sum would lose most of its digits in half precision."""
    if not _is_stock(module):
        return None
    weight = _tensor(module, "weight")
    return Norm(weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1, None, module.eps)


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
