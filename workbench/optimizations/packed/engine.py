"""An operator list on packed tokens, through PyTorch's own operators. Subclasses put faster ones in their place."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.activations import ACT2FN

from workbench.errors import Unsupported
from workbench.kernels.encoder import matmul, torch_ops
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
from workbench.runtime import ops
from workbench.runtime.ops import (
    HIDDEN,
    KEY,
    NORMED,
    QKV,
    QUERY,
    VALUE,
    Linear,
    Operator,
    OperatorList,
    Operators,
    of_kind,
)
from workbench.runtime.ops.backend import Backend
from workbench.runtime.ops.passes import fuse_add_norm, join_projections

CPU_GROUP_TOKENS = 2048  # so that activations stay in cache, and in memory that the allocator reuses
Attend = Callable[[Tensor, Tensor, Tensor, ops.Attention], Tensor]
PACKED_ENGINE = Backend(
    "the packed engine",
    {ops.Embedding, ops.Positions, ops.Neighbours, ops.Norm, ops.HeadNorm, Linear, ops.Rotary, ops.Attention}
    | {ops.Add, ops.Multiply, ops.LayerScale},
    "types languages skipped_id frequencies table limit scale causal window bias relative fills_cache",
)


@dataclass
class Group:
    """Rows that go through the layers together."""

    table: Tensor  # their part of a packing's
    lengths: list[int]
    attend: Attend | None = None  # unless the engine has its own
    memo: dict[Any, Any] = field(default_factory=dict)  # what one layer works out for the next
    kept: list[Tensor] | None = None  # it gets each layer's keys and values, for a cache


class Engine:
    """It is a cache, built again whenever the weights change or move.

    It must make every copy of a weight while it is built, since that is how `WeightSnapshot` learns which to watch.
    """

    add_norm = staticmethod(torch_ops.add_norm)
    runs_front = False  # whether it has `encode_arrays`, which starts from an image or audio

    def __init__(self, stack: OperatorList, note: str = "") -> None:
        attention, self._note = stack.attention, note
        self.device, self.dtype, self.width = stack.weight.device, stack.weight.dtype, stack.width
        self.by_distance = any(op.by_distance for op in of_kind(ops.Attention, stack))
        self._heads = [attention.heads, attention.key_heads, attention.key_heads]
        self._has_cache = attention.causal or attention.fills_cache
        self._activations = {op.activation: _activation(op.activation) for op in of_kind(Linear, stack)}
        self._embeddings_lack = PACKED_ENGINE.lacks(stack.embeddings)  # no matter, where the model's own code embeds
        self._layers_text = f"{len(stack.layers)} of {len(stack.layers)} layers on packed tokens"
        self.stack = replace(stack.map_layers(self.translate), embeddings=fuse_add_norm(stack.embeddings))

    def translate(self, layer: Operators) -> Iterable[Any]:
        """What the method `layer` runs for these operators."""
        return fuse_add_norm(join_projections(layer, torch))

    def describe(self) -> str:
        """Which operators run."""
        matmuls = matmul.describe(self.stack.weight)
        return f"{self._layers_text}, with {matmuls}, and attention on each row at its own length.{self._note}"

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
        groups = list(self.groups(packing))

        def step(index: int, hidden: Tensor, call: dict[str, Any]) -> Tensor:
            cache, parts = cache_in(call) if self._has_cache else None, []
            for group in groups:
                group.kept = None if cache is None else []
                parts.append([self.layer(gather(hidden, group.table[PLACE]), index, group), *(group.kept or ())])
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

    def states(self, group: Group, given: Tensor | None, embed: bool) -> Iterator[Tensor]:
        """The first layer's input, then each layer's output, as (tokens, width)."""
        stack, x = self.stack, self.embedded(group, given, embed)
        yield x
        for index in range(len(stack.layers)):
            output = self.layer(x, index, group)
            x = output if index else self.run(stack.after_first_layer, group, hidden=output, embedded=x)
            yield self.run(stack.final, group, hidden=x) if embed and index == len(stack.layers) - 1 else x

    def output(self, group: Group, given: Tensor | None, embed: bool) -> Tensor:
        """The last of `states`."""
        return deque(self.states(group, given, embed), maxlen=1)[0]

    def embedded(self, group: Group, given: Tensor | None, embed: bool) -> Tensor:
        if given is not None and not embed:
            return given
        if self._embeddings_lack:
            raise Unsupported(f"The embeddings have {self._embeddings_lack}, which the packed engine lacks.")
        tokens, types, positions = (group.table[row] for row in (TOKEN, TYPE, POSITION))
        tokens = tokens if given is None else given
        return self.run(self.stack.embeddings, group, tokens=tokens, types=types, positions=positions)

    def layer(self, x: Tensor, index: int, group: Group) -> Tensor:
        return self.run(self.stack.layers[index], group, hidden=x)

    def run(self, operators: Operators, group: Group, **buffers: Tensor) -> Tensor:
        """Only two buffers are read more than once. The others are freed as they are read, or written over."""
        for op in operators:
            inputs = [buffers[name] if name in (HIDDEN, NORMED) else buffers.pop(name) for name in op.inputs]
            buffers[op.output] = self._compute(op, group, *inputs)
            if op.output == QKV:  # these three are (tokens, heads, head)
                heads = buffers.pop(QKV).unflatten(1, (sum(self._heads), -1))
                buffers[QUERY], buffers[KEY], buffers[VALUE] = heads.split(self._heads, dim=1)
        return buffers[HIDDEN]

    def _compute(self, op: Operator, group: Group, x: Tensor, *others: Tensor) -> Tensor:
        match op:
            case Linear():
                return self.linear(op, x.to(op.weight.dtype) if op.wide else x)
            case ops.Norm() if others and op.bias is not None:
                return self.add_norm(others[0], x, op.weight, op.bias, op.eps)
            case ops.Norm():
                return _norm(op, sum(others, x))
            case ops.Add():
                return x + others[0]
            case ops.Multiply():
                return x.mul_(others[0])
            case ops.LayerScale():
                return x.mul_(op.weight)
            case ops.Attention():
                if group.kept is not None:
                    group.kept += others
                assert group.attend
                return group.attend(x, others[0], others[1], op).flatten(1)
            case ops.Rotary():
                if op.angles_id not in group.memo:
                    group.memo[op.angles_id] = _rotation(op, group.table[POSITION], x.dtype)
                return group.memo[op.angles_id](x)
            case ops.Embedding():  # `WholeForward` adds XLM's languages, and then gives embeddings in place of ids
                x = x if x.is_floating_point() else F.embedding(x, op.tokens)
                return x if op.types is None else x + F.embedding(others[0], op.types)
            case ops.Positions():
                return F.embedding(x, op.weight)
            case ops.Neighbours():
                return _neighbours(x, group.table)
        raise Unsupported(f"The packed engine lacks the operator {type(op).__name__}.")

    def linear(self, op: Linear, x: Tensor) -> Tensor:
        return self._activations[op.activation](matmul.linear(x, op.weight, op.bias))


def bias_of(op: Linear | ops.Norm) -> Tensor:
    return op.weight.new_zeros(len(op.weight)) if op.bias is None else op.bias


def _angles(op: ops.Rotary, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each (tokens, pairs)."""
    if op.frequencies is None:
        sin, cos = F.embedding(positions, op.table).chunk(2, dim=-1)
        return cos, sin
    turns = positions[:, None].float() * op.frequencies.float()
    return turns.cos() * op.scale, turns.sin() * op.scale


def cache_in(call: dict[str, Any]) -> Any:
    """Found by its type, since the argument's name differs between versions of transformers."""
    return next((value for value in call.values() if isinstance(value, Cache)), None)


def _activation(name: str | None) -> Callable[[Tensor], Tensor]:
    """The model's own activation. It may write over its input."""
    if name is None:
        return lambda x: x
    if name in ("gelu", "gelu_new"):
        return partial(torch.ops.aten.gelu_, approximate="none" if name == "gelu" else "tanh")
    if list((function := ACT2FN[name]).parameters()):
        raise Unsupported(f"The activation {name} has weights of its own, which the packed engine lacks.")
    return function


def _norm(op: ops.Norm, x: Tensor) -> Tensor:
    weight = op.weight
    if op.bias is not None:
        return F.layer_norm(x, weight.shape, weight, op.bias, op.eps)
    if x.dtype == weight.dtype:
        return F.rms_norm(x, weight.shape, weight, op.eps)
    if x.dtype.itemsize < weight.dtype.itemsize:  # Gemma in half precision
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, op.eps).to(x.dtype)
    return F.rms_norm(x, weight.shape, None, op.eps).to(weight.dtype) * weight


def _rotation(op: ops.Rotary, positions: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    cos, sin = (part.to(dtype)[:, None] for part in _angles(op, positions))
    if op.table is not None:
        return partial(_rotate, cos=cos[..., None], sin=torch.stack([-sin, sin], dim=-1), pairs=(-1, 2))
    rotate = partial(_rotate, cos=cos[:, :, None], sin=torch.stack([-sin, sin], dim=-2), pairs=(2, -1))
    turned = 2 * op.pairs
    return lambda x: rotate(x) if turned == x.shape[2] else torch.cat([rotate(x[..., :turned]), x[..., turned:]], dim=2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, pairs: tuple[int, int]) -> Tensor:
    """Turn pairs of (tokens, heads, head): neighbours if `pairs` is (-1, 2), and the two halves if it is (2, -1)."""
    x = x.unflatten(-1, pairs)
    return x.flip(pairs.index(2) - 2).mul_(sin).addcmul_(x, cos).flatten(-2)


def _neighbours(x: Tensor, table: Tensor) -> Tensor:
    touch = ((table[PLACE].diff() == 1) & (table[COLUMN].diff() == 1))[:, None]  # each token and the next
    before = F.pad(torch.where(touch, x[:-1], 0), (0, 0, 1, 0))
    after = F.pad(torch.where(touch, x[1:], 0), (0, 0, 0, 1))
    return torch.cat([before, x, after], dim=1)


def _padded(parts: list[list[Tensor]], groups: list[Group], packing: Packing) -> list[Tensor]:
    """From some packed tensors for each group, those tensors whole and padded."""
    if len(groups) == 1:
        return [unpack(part, groups[0].table[PLACE], packing.shape) for part in parts[0]]
    places = torch.cat([group.table[PLACE] for group in groups])
    return [unpack(torch.cat(pieces), places, packing.shape) for pieces in zip(*parts, strict=True)]
