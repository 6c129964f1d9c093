"""From a model's vector for each token to one for each text, as sentence-transformers' modules compute it."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from workbench.models.parts import Dense, Norm

NORMALIZE = "normalize"


class Truncate(NamedTuple):
    """Keeps the first columns, as a Matryoshka embedder's `truncate_dim` does."""

    width: int


class TopK(NamedTuple):
    """Keeps the largest values and zeroes the rest, as a sparse encoder's `max_active_dims` does."""

    k: int


Step: TypeAlias = Dense | Norm | Truncate | TopK | str  # a string is NORMALIZE, or names an activation


@dataclass(frozen=True)
class Pooling:
    """From hidden states, or for SPLADE from logits, to the final embedding, in float32."""

    modes: tuple[str, ...]
    steps: tuple[Step, ...]
    prompt_length: int = 0  # the leading tokens of each row that are not pooled
    splade_logs: int = 0  # how often SPLADE takes log(1 + x) of the positive logits; 0 for any other pooling

    @property
    def source(self) -> str:
        """The model's output that is pooled."""
        return "logits" if self.splade_logs else "last_hidden_state"

    def __call__(self, tokens: Tensor, mask: Tensor) -> Tensor:
        real = (mask != 0).to(tokens.device)[..., None]
        rank = real.cumsum(dim=1)
        pooled = real & (rank > self.prompt_length)
        tokens = tokens.float().masked_fill(~pooled, 0)
        for _ in range(self.splade_logs):
            tokens = tokens.relu().log1p()
        x = torch.cat([_pool(mode, tokens, pooled, rank) for mode in self.modes], dim=1)
        for step in self.steps:
            x = _apply(step, x)
        return x

    def __str__(self) -> str:
        first = f"{'SPLADE ' * bool(self.splade_logs)}{' and '.join(self.modes)} pooling"
        return ", then ".join([first + " past the prompt" * bool(self.prompt_length), *map(_in_words, self.steps)])


def activate(name: str, logits: Tensor) -> Tensor:
    """A cross-encoder's scores."""
    return logits.softmax(dim=-1) if name == "softmax" else ACT2FN[name](logits)


def _pool(mode: str, tokens: Tensor, pooled: Tensor, rank: Tensor) -> Tensor:
    """`tokens` are zero where not `pooled`. That and `rank`, which counts the real tokens, are (batch, length, 1)."""
    if mode == "max":
        return tokens.masked_fill(~pooled, -1e9).amax(dim=1)
    count = pooled.sum(dim=1).clamp(min=1)
    if mode in ("cls", "lasttoken"):
        return (tokens * (pooled.cumsum(dim=1) == (1 if mode == "cls" else count[:, None]))).sum(dim=1)
    if mode == "weightedmean":
        return (tokens * rank).sum(dim=1) / (pooled * rank).sum(dim=1).clamp(min=1)
    total = tokens.sum(dim=1)
    return total if mode == "sum" else total / (count if mode == "mean" else count.float().sqrt())


def _apply(step: Step, x: Tensor) -> Tensor:
    if isinstance(step, str):
        return F.normalize(x) if step == NORMALIZE else ACT2FN[step](x)
    if isinstance(step, Truncate):
        return x[:, : step.width]
    if isinstance(step, TopK):
        places = x.abs().topk(min(step.k, x.shape[1])).indices
        return torch.zeros_like(x).scatter(1, places, x.gather(1, places))
    weight, bias = step.weight.to(x), None if step.bias is None else step.bias.to(x)
    return F.linear(x, weight, bias) if isinstance(step, Dense) else F.layer_norm(x, x.shape[1:], weight, bias)


def _in_words(step: Step) -> str:
    if isinstance(step, Truncate):
        return f"the first {step.width} columns"
    if isinstance(step, TopK):
        return f"the {step.k} largest values"
    return step if isinstance(step, str) else "a dense layer" if isinstance(step, Dense) else "a layer norm"
