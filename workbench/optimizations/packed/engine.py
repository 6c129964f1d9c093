"""A stack's layers on packed tokens, through PyTorch's own operators. Subclasses put faster ones in their place."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.activations import ACT2FN

from workbench.errors import Unsupported
from workbench.kernels.encoder import AttentionSpec, matmul, torch_ops
from workbench.models.parts import Dense, Layer, Norm, Stack
from workbench.models.positions import Rotary, RotaryTable
from workbench.optimizations.packed.packing import (
    COLUMN,
    PLACE,
    POSITION,
    TOKEN,
    TYPE,
    Packing,
    gather,
    to_device,
    unpack,
)

CPU_GROUP_TOKENS = 2048  # so that activations stay in cache, and in memory that the allocator reuses
TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")  # three spellings of one function
Attend = Callable[[Tensor, Tensor, Tensor, AttentionSpec], Tensor]


@dataclass
class Group:
    """Rows that go through the layers together."""

    table: Tensor  # their part of a packing's
    lengths: list[int]
    attend: Attend | None = None  # unless the engine has its own
    memo: dict[Any, Any] = field(default_factory=dict)  # what one layer works out for the next


class Engine:
    """It is a cache, built again whenever the weights change or move.

    It must make every copy of a weight while it is built, since that is how `WeightSnapshot` learns which to watch.
    """

    # Of an anatomy row, those inside the layers.
    features = frozenset(
        {"norm_first", "norm_adds_one", "query_norm", "key_norm", "output_norm", "down_norm", "wide_residual", "gate"}
        | {"score_scale", "causal", "fills_cache", "window", "shared_groups", "side_convolution"}
        | {"rotary", "rotary_if", "partial_rotary", "rotary_table", "relative_bias", "relative_embeddings"}
    )
    add_norm = staticmethod(torch_ops.add_norm)

    def __init__(self, stack: Stack, note: str = "") -> None:
        self.stack, self._note = stack, note
        self.device, self.dtype = stack.layers[0].up.weight.device, stack.layers[0].up.weight.dtype
        self.activate = activation(stack.activation)
        self._specs = {
            id(layer): AttentionSpec(
                stack.score_scale, stack.paths.causal, layer.window, stack.distance_bias, layer.relative
            )
            for layer in stack.layers
        }
        self._heads = [stack.heads, stack.key_heads, stack.key_heads]
        self.by_distance = any(spec.by_distance for spec in self._specs.values())
        self._activate_side = stack.side_convolution and activation(stack.side_convolution.activation)
        self._layers_text = f"{len(stack.layers)} of {len(stack.layers)} layers on packed tokens, by the tuned path"
        self.qkv = self._joined()

    def _joined(self) -> list[Dense]:
        """Each layer's three projections as one."""
        layers = {id(layer): layer for layer in self.stack.layers}
        joined = {key: layer.attention.joined() for key, layer in layers.items()}
        return [joined[id(layer)] for layer in self.stack.layers]

    def describe(self) -> str:
        """Which operators run."""
        layers, weight = self._layers_text, self.qkv[0].weight
        return f"{layers}, with {matmul.describe(weight)}, and attention on each row at its own length.{self._note}"

    def encode(self, packing: Packing, given: Tensor | None, embed: bool, every_layer: bool = False) -> list[Tensor]:
        """The last hidden state, padded; with `every_layer`, the first layer's input and each layer's output.

        With `embed` it runs the whole stack, from its embeddings to its final norm, and without, only the layers.
        `given` is padded: the hidden states; or with `embed`, what stands in for the word embeddings, if anything.
        """
        groups, parts = list(self.groups(packing)), []
        for group in groups:
            tokens = None if given is None else gather(given, group.table[PLACE])
            parts.append(
                list(self.states(group, tokens, embed)) if every_layer else [self.output(group, tokens, embed)]
            )
        return _padded(parts, groups, packing)

    def stepper(self, packing: Packing) -> Callable[[int, Tensor, dict[str, Any]], Tensor]:
        """For a caller that needs each layer apart. It takes a layer's number, its padded input and its arguments."""
        groups, paths = list(self.groups(packing)), self.stack.paths

        def step(index: int, hidden: Tensor, call: dict[str, Any]) -> Tensor:
            cache, parts = cache_in(call) if paths.causal or paths.fills_cache else None, []
            for group in groups:
                kept: list[Tensor] | None = None if cache is None else []
                output = self.layer(gather(hidden, group.table[PLACE]), index, group, kept)
                parts.append([output, *(kept or ())])
            hidden, *keys_and_values = _padded(parts, groups, packing)
            if cache is not None:
                cache.update(*(x.transpose(1, 2) for x in keys_and_values), index)
            return hidden

        return step

    def spans(self, packing: Packing) -> Iterator[tuple[slice, list[int]]]:
        return packing.groups(CPU_GROUP_TOKENS if self.device.type == "cpu" else sys.maxsize)

    def groups(self, packing: Packing) -> Iterator[Group]:
        table = to_device(packing.table, self.device)
        holes = self.by_distance and packing.has_holes
        for span, lengths in self.spans(packing):
            rows = torch_ops.segments_on(self.device, lengths, table[COLUMN, span] if holes else None)
            yield Group(table[:, span], lengths, rows.attend)

    def states(self, group: Group, x: Tensor | None, embed: bool) -> Iterator[Tensor]:
        """The first layer's input, then each layer's output, as (tokens, width)."""
        x = self._embed(group.table, x) if embed or x is None else x
        yield x
        last = len(self.stack.layers) - 1
        for index in range(last + 1):
            output = self.layer(x, index, group)
            x = output if index else self._convolved(output, x, group.table)
            yield self._finished(x, embed and index == last)

    def output(self, group: Group, x: Tensor | None, embed: bool) -> Tensor:
        """The last of `states`."""
        return deque(self.states(group, x, embed), maxlen=1)[0]

    def layer(self, x: Tensor, index: int, group: Group, kept: list[Tensor] | None = None) -> Tensor:
        """`kept` gets the layer's keys and values."""
        layer = self.stack.layers[index]
        if self.stack.paths.norm_first:
            change = self._attention(_norm(x, layer.attention.norm), index, group, kept)
            x = x + _norm(change, layer.attention.output_norm)
            return x + _norm(self._feed_forward(_norm(x, layer.norm), layer), layer.down_norm)
        first, second = layer.attention.norm, layer.norm
        assert first and first.bias is not None and second.bias is not None
        x = self.add_norm(self._attention(x, index, group, kept), x, first.weight, first.bias, first.eps)
        return self.add_norm(self._feed_forward(x, layer), x, second.weight, second.bias, second.eps)

    def up_projection(self, x: Tensor, dense: Dense) -> Tensor:
        return self.activate(_linear(x, dense))

    def _embed(self, table: Tensor, tokens: Tensor | None) -> Tensor:
        stack, norm = self.stack, self.stack.embedding_norm
        assert stack.token_embeddings is not None
        tokens = F.embedding(table[TOKEN], stack.token_embeddings) if tokens is None else tokens
        if stack.token_types is not None:
            tokens = tokens + F.embedding(table[TYPE], stack.token_types)
        if stack.positions is not None:
            positions = F.embedding(table[POSITION], stack.positions)
            if norm and norm.bias is not None and not stack.embedding_projection:
                return self.add_norm(positions, tokens, norm.weight, norm.bias, norm.eps)
            tokens = positions.add_(tokens)
        return _norm(_linear(tokens, stack.embedding_projection) if stack.embedding_projection else tokens, norm)

    def _convolved(self, output: Tensor, embeddings: Tensor, table: Tensor) -> Tensor:
        """The first layer's output, with the stack's side convolution if it has one."""
        if not (side := self.stack.side_convolution):
            return output
        assert self._activate_side
        touch = ((table[PLACE].diff() == 1) & (table[COLUMN].diff() == 1))[:, None]  # each token and the next
        before = F.pad(torch.where(touch, embeddings[:-1], 0), (0, 0, 1, 0))
        after = F.pad(torch.where(touch, embeddings[1:], 0), (0, 0, 0, 1))
        mixed = _linear(torch.cat([before, embeddings, after], dim=1), side.dense)
        return _norm(output + self._activate_side(mixed), side.norm)

    def _finished(self, x: Tensor, is_last: bool) -> Tensor:
        return _norm(x, self.stack.final_norm) if is_last else x

    def _attention(self, x: Tensor, index: int, group: Group, kept: list[Tensor] | None) -> Tensor:
        stack, layer = self.stack, self.stack.layers[index]
        q, k, v = _linear(x, self.qkv[index]).view(len(x), sum(self._heads), -1).split(self._heads, dim=1)
        q, k = _norm(q, layer.attention.query_norm), _norm(k, layer.attention.key_norm)
        if rotary := layer.rotary:
            if rotary not in group.memo:
                group.memo[rotary] = _rotation(rotary, group.table[POSITION], q.dtype)
            rotate = group.memo[rotary]
            q, k, v = rotate(q), rotate(k), rotate(v) if stack.rotates_values else v
        if kept is not None:
            kept += [k, v]
        assert group.attend
        return _linear(group.attend(q, k, v, self._specs[id(layer)]).flatten(1), layer.attention.output)

    def _feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        inner = self.up_projection(x, layer.gate or layer.up)
        if layer.gate:
            inner *= _linear(x, layer.up)
        return _linear(inner.to(layer.down.weight.dtype), layer.down)  # half-precision T5 has this in float32


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """The model's own activation. It may write over its input."""
    if name == "gelu" or name in TANH_GELUS:
        return partial(torch.ops.aten.gelu_, approximate="none" if name == "gelu" else "tanh")
    function = ACT2FN[name]
    if list(function.parameters()):
        raise Unsupported(f"The activation {name} has weights of its own, which the packed path lacks.")
    return function


def cache_in(call: dict[str, Any]) -> Any:
    """Found by its type, since the argument's name differs between versions of transformers."""
    return next((value for value in call.values() if isinstance(value, Cache)), None)


def _linear(x: Tensor, dense: Dense) -> Tensor:
    return matmul.linear(x, dense.weight, dense.bias)


def _norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.bias is not None:
        return F.layer_norm(x, norm.weight.shape, *norm)
    if x.dtype == norm.weight.dtype:
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    if x.dtype.itemsize < norm.weight.dtype.itemsize:  # Gemma in half precision
        return F.rms_norm(x.to(norm.weight.dtype), norm.weight.shape, norm.weight, norm.eps).to(x.dtype)
    return F.rms_norm(x, norm.weight.shape, None, norm.eps).to(norm.weight.dtype) * norm.weight


def _rotation(rotary: Rotary | RotaryTable, positions: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    cos, sin = (part.to(dtype)[:, None] for part in rotary.angles(positions))
    if isinstance(rotary, RotaryTable):
        return partial(_rotate, cos=cos[..., None], sin=torch.stack([-sin, sin], dim=-1), pairs=(-1, 2))
    rotate = partial(_rotate, cos=cos[:, :, None], sin=torch.stack([-sin, sin], dim=-2), pairs=(2, -1))
    turned = 2 * rotary.pairs
    return lambda x: rotate(x) if turned == x.shape[2] else torch.cat([rotate(x[..., :turned]), x[..., turned:]], dim=2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, pairs: tuple[int, int]) -> Tensor:
    """Turn pairs of (tokens, heads, head): neighbours if `pairs` is (-1, 2), and the two halves if it is (2, -1)."""
    x = x.unflatten(-1, pairs)
    return x.flip(pairs.index(2) - 2).mul_(sin).addcmul_(x, cos).flatten(-2)


def _padded(parts: list[list[Tensor]], groups: list[Group], packing: Packing) -> list[Tensor]:
    """From some packed tensors for each group, those tensors whole and padded."""
    if len(groups) == 1:
        return [unpack(part, groups[0].table[PLACE], packing.shape) for part in parts[0]]
    places = torch.cat([group.table[PLACE] for group in groups])
    return [unpack(torch.cat(pieces), places, packing.shape) for pieces in zip(*parts, strict=True)]
