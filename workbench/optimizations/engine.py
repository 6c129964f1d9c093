"""What the two ways of running an encoder without its padding have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from workbench.errors import Unsupported
from workbench.kernels import native
from workbench.models.parts import Layer, Stack
from workbench.optimizations.packing import Packing, unpack

Pair = tuple[Tensor, Tensor]  # a weight and its bias


@dataclass(frozen=True)
class LayerWeights:
    """One post-norm layer. All but `qkv` are the model's own tensors."""

    qkv: Pair
    output: Pair
    attention_norm: tuple[Tensor, Tensor, float]
    up: Pair
    down: Pair
    norm: tuple[Tensor, Tensor, float]

    @classmethod
    def of(cls, layer: Layer) -> "LayerWeights":
        attention = layer.attention
        projections = (attention.query, attention.key, attention.value)
        return cls(
            (torch.cat([p.weight for p in projections]), torch.cat([p.bias for p in projections])),
            (attention.output.weight, attention.output.bias),
            (attention.norm.weight, attention.norm.bias, attention.norm.eps),
            (layer.up.weight, layer.up.bias),
            (layer.down.weight, layer.down.bias),
            (layer.norm.weight, layer.norm.bias, layer.norm.eps),
        )


class Engine(ABC):
    """Runs an encoder on packed tokens. It is a cache, built again whenever the weights change or move."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.device, self.dtype = stack.positions.weight.device, stack.positions.weight.dtype
        self.weights = [LayerWeights.of(layer) for layer in stack.layers]
        self.activate = activation(stack.activation)

    @abstractmethod
    def describe(self) -> str:
        """Which operators run."""

    @abstractmethod
    def groups(self, packing: Packing) -> Iterator[tuple[slice, list[int]]]:
        """The runs of rows that go through the layers together."""

    @abstractmethod
    def layers(self, tokens: Tensor, lengths: list[int]) -> Iterator[Tensor]:
        """Each layer's output in turn, as (tokens, width)."""

    def encode(self, packing: Packing, embeds: Tensor | None, every_layer: bool) -> list[Tensor]:
        """The last hidden state, padded; with `every_layer`, those of the embeddings and of each layer."""
        table = torch.from_numpy(packing.table).to(self.device)
        parts = []
        for span, lengths in self.groups(packing):
            states = [self.embed(table[:, span], embeds)]
            for state in self.layers(states[0], lengths):
                states = [*states, state] if every_layer else [state]
            parts.append(states)
        return [unpack(torch.cat(state), table[0], packing.shape) for state in zip(*parts, strict=True)]

    def embed(self, table: Tensor, embeds: Tensor | None = None) -> Tensor:
        stack, (places, words, positions, types) = self.stack, table
        assert stack.words and stack.embedding_norm
        tokens = F.embedding(words, stack.words.weight) if embeds is None else embeds.flatten(0, 1)[places]
        if stack.token_types:
            tokens += F.embedding(types, stack.token_types.weight)
        norm = stack.embedding_norm
        return self.add_norm(tokens, F.embedding(positions, stack.positions.weight), norm.weight, norm.bias, norm.eps)

    add_norm = staticmethod(native.add_norm)


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """The model's own activation. It may write over its input."""
    if name == "gelu":
        return torch.ops.aten.gelu_
    function = ACT2FN[name]
    if list(function.parameters()):
        raise Unsupported(f"The activation {name} has weights of its own, which the packed path lacks.")
    return function
