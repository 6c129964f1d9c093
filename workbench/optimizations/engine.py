"""What the two ways of running an encoder without its padding have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from workbench.errors import Unsupported
from workbench.kernels import native
from workbench.models.parts import Layer, Stack
from workbench.optimizations.packing import Packing, unpack


@dataclass(frozen=True)
class LayerWeights:
    """One post-norm layer. All but `qkv` are the model's own tensors."""

    qkv: tuple[Tensor, Tensor]
    output: tuple[Tensor, Tensor]
    attention_norm: tuple[Tensor, Tensor, float]
    up: tuple[Tensor, Tensor]
    down: tuple[Tensor, Tensor]
    norm: tuple[Tensor, Tensor, float]

    @classmethod
    def of(cls, layer: Layer) -> "LayerWeights":
        block = layer.attention
        own: list[Any] = [
            block.query,
            block.key,
            block.value,
            block.output,
            block.norm,
            layer.up,
            layer.down,
            layer.norm,
        ]
        if any(part.bias is None for part in own):
            raise Unsupported("A layer has lost a bias, which the packed path needs.")
        weights, biases = zip(*own[:3], strict=True)
        return cls((torch.cat(weights), torch.cat(biases)), *own[3:])


class Engine(ABC):
    """Runs an encoder on packed tokens. It is a cache, built again whenever the weights change or move."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.weights = [LayerWeights.of(layer) for layer in stack.layers]
        self.device, self.dtype = self.weights[0].up[0].device, self.weights[0].up[0].dtype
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
        assert stack.words is not None and stack.positions is not None and stack.embedding_norm
        tokens = F.embedding(words, stack.words) if embeds is None else embeds.flatten(0, 1)[places]
        if stack.token_types is not None:
            tokens += F.embedding(types, stack.token_types)
        weight, bias, eps = stack.embedding_norm
        assert bias is not None
        return self.add_norm(tokens, F.embedding(positions, stack.positions), weight, bias, eps)

    add_norm = staticmethod(native.add_norm)


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """The model's own activation. It may write over its input."""
    if name == "gelu":
        return torch.ops.aten.gelu_
    function = ACT2FN[name]
    if list(function.parameters()):
        raise Unsupported(f"The activation {name} has weights of its own, which the packed path lacks.")
    return function
