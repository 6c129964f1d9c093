"""From a model's vector for each token to one for each text, as sentence-transformers' modules compute it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from workbench.runtime.ops import Linear, Norm, Normalize, Operator, Operators, Pool, TopK, Truncate


@dataclass(frozen=True)
class Pooling:
    """From hidden states, or for SPLADE from logits, to the final embedding, in float32."""

    modes: tuple[str, ...]
    steps: Operators
    prompt_length: int = 0  # the leading tokens of each row that are not pooled
    splade_logs: int = 0  # how often SPLADE takes log(1 + x) of the positive logits; 0 for any other pooling

    @property
    def source(self) -> str:
        """The model's output that is pooled."""
        return "logits" if self.splade_logs else "last_hidden_state"

    @property
    def operators(self) -> Operators:
        return Pool(self.modes, prompt_length=self.prompt_length, splade_logs=self.splade_logs), *self.steps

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


def _apply(op: Operator, x: Tensor) -> Tensor:
    match op := op.with_arrays(lambda weight: weight.to(x)):
        case Linear():
            return ACT2FN[op.activation or "linear"](F.linear(x, op.weight, op.bias))
        case Norm():
            return F.layer_norm(x, x.shape[1:], op.weight, op.bias, op.eps)
        case Truncate():
            return x[:, : op.width]
        case TopK():
            places = x.abs().topk(min(op.k, x.shape[1])).indices
            return torch.zeros_like(x).scatter(1, places, x.gather(1, places))
    assert isinstance(op, Normalize)
    return F.normalize(x)


def _in_words(op: Operator) -> str:
    if isinstance(op, Linear):
        return "a dense layer" + (f", then {op.activation}" if op.activation else "")
    if isinstance(op, Truncate):
        return f"the first {op.width} columns"
    if isinstance(op, TopK):
        return f"the {op.k} largest values"
    return "a layer norm" if isinstance(op, Norm) else "normalize"
