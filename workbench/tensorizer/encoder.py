"""An encoder that scripts: its own embeddings, PyTorch's fused layers on the real tokens, and the model's head.

Its weights are frozen copies, held as buffers, so that nothing done to it or to the model reaches the other.
"""

from collections.abc import Callable
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.errors import Unsupported
from workbench.models.parts import Dense, Head, Layer, Norm, Stack, bias_of
from workbench.optimizations.bettertransformer import CPU_GROUP_SHARE
from workbench.optimizations.packed.engine import CPU_GROUP_TOKENS
from workbench.tensorizer.torchscript import exported

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": lambda: nn.GELU("tanh"),
    "gelu_pytorch_tanh": lambda: nn.GELU("tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "tanh": nn.Tanh,
}


class TextModel(nn.Module):
    """From rows of sentences to hidden states or logits, which are zero at padded positions."""

    GROUP_TOKENS: Final[int] = CPU_GROUP_TOKENS
    GROUP_SHARE: Final[float] = CPU_GROUP_SHARE

    def __init__(self, tensorizer: Any, stack: Stack, head: Head | None) -> None:
        super().__init__()
        self.tensorizer = tensorizer
        self.embeddings = Embeddings(stack)
        self.layers: Any = nn.ModuleList(FusedLayer(layer, stack) for layer in stack.layers)
        self.head = nn.Sequential(*map(_step, head.steps if head else ()))
        self.first_token, self.output = bool(head and head.first_token), "logits" if head else "hidden states"
        if head and isinstance(head.steps[-1], Dense) and head.steps[-1].weight is stack.token_embeddings:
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

        start = 0
        for group in self._groups(torch.jit.annotate(list[int], lengths.tolist()), device.type == "cpu"):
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

    def _groups(self, lengths: list[int], on_cpu: bool) -> list[list[int]]:
        """On a CPU the fused layer pads its attention to the longest row, so rows of like length go together."""
        groups: list[list[int]] = []
        for length in lengths:
            if len(groups) == 0 or (
                on_cpu and (sum(groups[-1]) + length > self.GROUP_TOKENS or length < self.GROUP_SHARE * groups[-1][0])
            ):
                groups.append([length])
            else:
                groups[-1].append(length)
        return groups


class Embeddings(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        assert stack.token_embeddings is not None and stack.positions is not None and stack.embedding_norm
        self.words, self.positions = _frozen(stack.token_embeddings), _frozen(stack.positions)
        # XLM adds a row for the language. The others add the row of their first token type to every token.
        self.reads_languages = stack.languages is not None
        types = torch.zeros(1, stack.width) if stack.token_types is None else stack.token_types[:1]
        self.kinds = _frozen(types if stack.languages is None else stack.languages)
        self.norm = LayerNorm(stack.embedding_norm)
        self.skipped_id = -1 if stack.skipped_id is None else stack.skipped_id

    def forward(self, ids: Tensor, languages: Tensor, positions: Tensor, places: Tensor) -> Tensor:
        """Three (batch, length) tensors become (tokens, width), for the tokens at `places`."""
        if self.skipped_id >= 0:
            counted = ids != self.skipped_id
            positions = counted.cumsum(dim=1) * counted + self.skipped_id
        packed = torch.stack([ids, languages, positions]).flatten(1).index_select(1, places).to(self.words.device)
        kinds = F.embedding(packed[1], self.kinds) if self.reads_languages else self.kinds
        return self.norm(F.embedding(packed[0], self.words).add_(kinds).add_(F.embedding(packed[2], self.positions)))


class FusedLayer(nn.Module):
    """A post-norm layer on a nested tensor, by the operator that the bettertransformer conversion calls."""

    def __init__(self, layer: Layer, stack: Stack) -> None:
        super().__init__()
        block = layer.attention
        assert block.norm
        self.qkv = Linear(block.joined())
        self.output, self.attention_norm = Linear(block.output), LayerNorm(block.norm)
        self.up, self.down, self.norm = Linear(layer.up), Linear(layer.down), LayerNorm(layer.norm)
        self.activation, self.activate = stack.activation, _step(stack.activation)
        self.width, self.heads = stack.width, stack.heads

    @exported
    def unfused_because(self) -> str:
        if self.activation != "gelu" and self.activation != "relu":
            return f"the fused layer lacks {self.activation}"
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
    def __init__(self, dense: Dense) -> None:
        super().__init__()
        self.weight, self.bias = _frozen(dense.weight), _frozen(bias_of(dense))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class LayerNorm(nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = _frozen(norm.weight), _frozen(bias_of(norm)), norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def _nest(tokens: Tensor, sizes: Tensor) -> Tensor:
    """View (tokens, width) as a strided nested tensor, with no copy."""
    strides, offsets = torch._nested_compute_contiguous_strides_offsets(sizes)
    return torch._nested_view_from_buffer(tokens.view(-1), sizes, strides, offsets)


def _step(step: Dense | Norm | str) -> nn.Module:
    if not isinstance(step, str):
        return LayerNorm(step) if isinstance(step, Norm) else Linear(step)
    if step not in _ACTIVATIONS:
        raise Unsupported(f"The activation {step} is not among those that are scripted: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[step]()


def _frozen(weight: Tensor) -> Tensor:
    return nn.Buffer(weight.detach().clone(memory_format=torch.contiguous_format))
