"""An encoder that scripts: its own embeddings, PyTorch's fused layers on the real tokens, and the model's head.

Its weights are frozen copies, held as buffers, so that nothing done to it or to the model reaches the other.
"""

from collections.abc import Callable
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.optimizations.bettertransformer import CPU_GROUP_SHARE, FUSED_LAYER
from workbench.optimizations.packed.engine import CPU_GROUP_TOKENS, bias_of
from workbench.optimizations.packed.packing import runs_of
from workbench.runtime import ops
from workbench.runtime.ops import of_kind, positions_after
from workbench.runtime.ops.backend import Backend
from workbench.runtime.ops.passes import join_projections
from workbench.tensorizer.torchscript import exported

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": lambda: nn.GELU("tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}
_KINDS = {*FUSED_LAYER.kinds, ops.Embedding, ops.Positions, ops.Pool, ops.Output}
JOINED_MODULE = Backend("the joined module", _KINDS, "types languages skipped_id", _ACTIVATIONS)


class TextModel(nn.Module):
    """From rows of sentences to hidden states or logits, which are zero at padded positions."""

    GROUP_TOKENS: Final[int] = CPU_GROUP_TOKENS
    GROUP_SHARE: Final[float] = CPU_GROUP_SHARE

    def __init__(self, tensorizer: Any, stack: ops.OperatorList, head: ops.Operators) -> None:
        super().__init__()
        self.tensorizer, self.embeddings = tensorizer, Embeddings(stack.embeddings)
        self.layers: Any = nn.ModuleList(map(FusedLayer, stack.layers))
        self.head = nn.Sequential(*(module for op in head for module in _modules(op)))
        self.first_token, self.output = bool(of_kind(ops.Pool, head)), "logits" if head else "hidden states"
        if head and of_kind(ops.Linear, head)[-1].weight is of_kind(ops.Embedding, stack)[0].tokens:
            self.head[-1].weight = self.embeddings.words  # tied, and a quarter of the file or more

    def forward(
        self,
        texts: list[list[str]] | None = None,
        tokens: list[list[list[str]]] | None = None,
        languages: list[list[str]] | None = None,
    ) -> Tensor:
        ids, mask, language_ids, positions = self.tensorizer(texts, tokens, languages)
        device, (rows, width) = self.embeddings.words.device, (ids.size(0), ids.size(1))
        lengths, order = mask.sum(dim=1).sort(descending=True)
        # Each real token's flat place in the batch, with the longest row first.
        places = (order.unsqueeze(1) * width + torch.arange(width)).masked_select(mask[order] != 0)
        hidden = self.embeddings(ids, language_ids, positions, places)

        # On a CPU the fused layer pads its attention to the longest row, so rows of like length go together.
        most, share = (self.GROUP_TOKENS, self.GROUP_SHARE) if device.type == "cpu" else (len(hidden), 0.0)
        start = 0
        for group in runs_of(torch.jit.annotate(list[int], lengths.tolist()), most, share):
            sizes = torch.tensor([[length, hidden.size(1)] for length in group])
            span = hidden[start : start + sum(group)]
            nested = _nest(span.clone(), sizes)  # a nested tensor starts where its storage does
            for layer in self.layers:
                nested = layer(nested, sizes)
            span.copy_(nested.values().view_as(span))
            start += sum(group)

        if self.first_token:
            return self.head(hidden[(lengths.cumsum(0) - lengths)[order.argsort()].to(device)])
        output = self.head(hidden)
        padded = output.new_zeros([rows * width, output.size(1)]).index_copy_(0, places.to(device), output)
        return padded.view(rows, width, output.size(1))

    @exported
    def input_type(self) -> str:
        return self.tensorizer.input_type()

    @exported
    def describe(self) -> str:
        """What it takes and gives, and which operators run on the device that it is on now."""
        count, reason = len(self.layers), self.layers[0].unfused_because()
        how = "as PyTorch's fused encoder layer" if reason == "" else f"with only their attention fused, as {reason}"
        return f"From {self.input_type()} to {self.output}; {count} of {count} layers {how}."


class Embeddings(nn.Module):
    def __init__(self, operators: Any) -> None:
        super().__init__()
        words, positions, _, norm = operators
        self.words, self.positions, self.norm = _frozen(words.tokens), _frozen(positions.weight), LayerNorm(norm)
        # XLM adds a row for the language. The others add the row of their first token type to every token.
        self.reads_languages = words.languages is not None
        types = torch.zeros_like(words.tokens[:1]) if words.types is None else words.types[:1]
        self.kinds = _frozen(types if words.languages is None else words.languages)
        self.skipped_id = -1 if positions.skipped_id is None else positions.skipped_id

    def forward(self, ids: Tensor, languages: Tensor, positions: Tensor, places: Tensor) -> Tensor:
        """Three (batch, length) tensors become (tokens, width), for the tokens at `places`."""
        if self.skipped_id >= 0:
            positions = positions_after(self.skipped_id, ids != self.skipped_id)
        packed = torch.stack([ids, languages, positions]).flatten(1).index_select(1, places).to(self.words.device)
        kinds = F.embedding(packed[1], self.kinds) if self.reads_languages else self.kinds
        return self.norm(F.embedding(packed[0], self.words).add_(kinds).add_(F.embedding(packed[2], self.positions)))


class FusedLayer(nn.Module):
    """A post-norm layer on a nested tensor, by the operator that the bettertransformer conversion calls."""

    def __init__(self, layer: ops.Operators) -> None:
        super().__init__()
        linears = of_kind(ops.Linear, join_projections(layer, torch))
        self.qkv, self.output, self.up, self.down = map(Linear, linears)
        self.attention_norm, self.norm = map(LayerNorm, of_kind(ops.Norm, layer))
        self.activation = linears[2].activation or ""
        self.activate, self.lacks = _ACTIVATIONS[self.activation](), FUSED_LAYER.lacks(layer)
        self.width, self.heads = len(self.norm.weight), of_kind(ops.Attention, layer)[0].heads

    @exported
    def unfused_because(self) -> str:
        if self.lacks != "":
            return f"the fused layer lacks {self.lacks}"
        if self.attention_norm.eps != self.norm.eps:
            return "the fused layer takes one epsilon for both norms"
        if self.activation == "gelu" and self.up.weight.is_cuda:
            return "on CUDA the fused layer's GELU is the tanh form"
        return ""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        qkv, output, first, second = self.qkv, self.output, self.attention_norm, self.norm
        if self.unfused_because() == "":
            use_gelu, norm_first = self.activation == "gelu", False
            return torch._transformer_encoder_layer_fwd(
                x, self.width, self.heads, qkv.weight, qkv.bias, output.weight, output.bias,
                use_gelu, norm_first, second.eps, first.weight, first.bias, second.weight, second.bias,
                self.up.weight, self.up.bias, self.down.weight, self.down.bias,
            )  # fmt: skip
        mixed, _ = torch._native_multi_head_attention(
            x, x, x, self.width, self.heads, qkv.weight, qkv.bias, output.weight, output.bias, need_weights=False
        )
        tokens = self.attention_norm((mixed.values() + x.values()).view(-1, self.width))
        return _nest(self.norm(self.down(self.activate(self.up(tokens))) + tokens), sizes)


class Linear(nn.Module):
    def __init__(self, op: ops.Linear) -> None:
        super().__init__()
        self.weight, self.bias = _frozen(op.weight), _frozen(bias_of(op))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class LayerNorm(nn.Module):
    def __init__(self, norm: ops.Norm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = _frozen(norm.weight), _frozen(bias_of(norm)), norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def _nest(tokens: Tensor, sizes: Tensor) -> Tensor:
    """View (tokens, width) as a strided nested tensor, with no copy."""
    strides, offsets = torch._nested_compute_contiguous_strides_offsets(sizes)
    return torch._nested_view_from_buffer(tokens.view(-1), sizes, strides, offsets)


def _modules(op: ops.Operator) -> list[nn.Module]:
    """Those of one operator in a head. `TextModel` does the pooling itself."""
    if isinstance(op, ops.Linear):
        return [Linear(op), *([_ACTIVATIONS[op.activation]()] if op.activation else [])]
    return [LayerNorm(op)] if isinstance(op, ops.Norm) else []


def _frozen(weight: Tensor) -> Tensor:
    return nn.Buffer(weight.detach().clone(memory_format=torch.contiguous_format))
