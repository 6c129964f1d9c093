"""Encoder layers as PyTorch's fused layer, on nested tensors; and for other models, transformers' own SDPA.

The fused layer is called as an operator. `nn.TransformerEncoderLayer` leaves its fast path, silently, under any forward
hook, and refuses nested input with an odd number of heads. The operator does neither.
"""

import warnings
from collections.abc import Iterator
from itertools import chain

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.hub.reading import quiet
from workbench.models.anatomy import ANATOMY, Site, StackPaths
from workbench.models.anatomy.lowering import stack_of
from workbench.models.anatomy.parts import stacks_in
from workbench.optimizations.base import Support
from workbench.optimizations.packed.conversion import SWITCH, Conversion, Switch, unsupported_row
from workbench.optimizations.packed.engine import CPU_GROUP_TOKENS, PACKED_ENGINE, Engine, Group, bias_of
from workbench.optimizations.packed.packing import Packing
from workbench.runtime.ops import (
    Add,
    Attention,
    Embedding,
    Linear,
    Norm,
    OperatorList,
    Operators,
    Positions,
    Rotary,
    of_kind,
)
from workbench.runtime.ops.backend import Backend
from workbench.saved import stable
from workbench.tasks import Task, class_name

# On a CPU the operator pads its attention to the longest row, so rows of like length go through together.
CPU_GROUP_SHARE = 0.6
# Where the fused layer does not fit, Optimum changed the attention alone. The second list has their near kin.
SDPA_TYPES = ["bark", "blenderbot", "blip-2", "bloom", "codegen", "gpt2", "gpt_neo", "gpt_neox", "gptj", "opt"]
SDPA_TYPES += ["pegasus", "t5", "mt5", "llama", "qwen2", "qwen3", "mistral", "phi3", "smollm3", "gemma3_text", "gemma3"]
# What the operator computes on nested tensors. With the second list, the rest runs around a fused attention.
FUSED_LAYER = Backend("the fused layer", {Norm, Linear, Attention, Add}, activations=("gelu", "relu"))
_ACCEPTED = Backend(
    FUSED_LAYER.name, {*FUSED_LAYER.kinds, Embedding, Positions, Rotary}, "types languages skipped_id table causal"
)


class FusedEngine(Engine):
    def __init__(self, stack: OperatorList, has_padding: bool) -> None:
        super().__init__(stack)
        self._has_padding, is_gelu = has_padding, "gelu" in self._activations
        self._tanh_gelu = is_gelu and self.device.type == "cuda"  # the operator's form there
        self._unfused_because = self._unsupported_reason()
        self._arguments = [] if self._unfused_because else list(map(_arguments_of, self.stack.layers))
        with warnings.catch_warnings(action="ignore"):  # torch calls nested tensors a prototype, once, on the first
            torch.nested.nested_tensor([torch.zeros(1)])

    def describe(self) -> str:
        layers = f"{len(self.stack.layers)} of {len(self.stack.layers)} layers"
        if self._unfused_because:
            return (
                f"{layers} with one matmul for query, key and value, and PyTorch's fused attention, around the "
                f"model's own functions, as {self._unfused_because}."
            )
        gelu = ", with tanh GELU" if self._tanh_gelu else ""
        if not self._has_padding:
            return f"{layers} as PyTorch's fused encoder layer{gelu}."
        grouped = ", rows grouped by length" if self.device.type == "cpu" else ""
        return f"{layers} as PyTorch's fused encoder layer on nested tensors{grouped}{gelu}."

    def spans(self, packing: Packing) -> Iterator[tuple[slice, list[int]]]:
        if self.device.type == "cpu" and not self._unfused_because:
            return packing.groups(CPU_GROUP_TOKENS, CPU_GROUP_SHARE)
        return super().spans(packing)

    def layer(self, x: Tensor, index: int, group: Group) -> Tensor:
        if self._unfused_because:
            return super().layer(x, index, group)
        lengths, arguments = group.lengths, self._arguments[index]
        if lengths[0] == lengths[-1]:
            return torch._transformer_encoder_layer_fwd(x.unflatten(0, (-1, lengths[0])), *arguments).flatten(0, 1)
        if "nesting" not in group.memo:
            sizes = torch.tensor([(length, x.shape[1]) for length in lengths], device="cpu")
            group.memo["nesting"] = sizes, *torch._nested_compute_contiguous_strides_offsets(sizes)
        nested = torch._nested_view_from_buffer(x.view(-1), *group.memo["nesting"])
        return torch._transformer_encoder_layer_fwd(nested, *arguments).values().view(x.shape)

    def _unsupported_reason(self) -> str | None:
        layers, attention = self.stack.layers, self.stack.attention
        if missing := FUSED_LAYER.lacks(chain(*layers)):
            return f"the fused layer lacks {missing}"
        if self._tanh_gelu and self.dtype.itemsize >= 4:
            return "on CUDA the fused layer's GELU is the tanh form, which is too far off for float32"
        if any(len(norms := of_kind(Norm, layer)) != 2 or norms[0].eps != norms[1].eps for layer in layers):
            return "the fused layer takes one epsilon for both norms"
        if attention.heads * attention.head_width != self.width:
            return "the fused layer needs heads that add up to the width"
        return None


def _arguments_of(layer: Operators) -> tuple:
    """Those of PyTorch's operator, after its input."""
    (qkv, output, up, down), (first, second) = of_kind(Linear, layer), of_kind(Norm, layer)
    sizes = len(first.weight), of_kind(Attention, layer)[0].heads
    settings = up.activation == "gelu", layer[0] is first, first.eps
    weights = [tensor for op in (qkv, output, first, second, up, down) for tensor in (op.weight, bias_of(op))]
    return *sizes, *weights[:4], *settings, *weights[4:]


@stable
class BetterTransformer(Conversion):
    name, verb = "bettertransformer", "convert"

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        kind = config.model_type
        if kind in SDPA_TYPES:
            if not getattr(transformers, class_name(config) or "PreTrainedModel")._supports_sdpa:
                return Support(
                    False, f"The fused layer does not fit {kind}, and transformers has no SDPA attention for it."
                )
            return Support(True, _already(kind))
        if kind not in ANATOMY:
            return Support(False, f"{kind} is unverified: it is not among the types in docs/models.md.")
        if reason := unsupported_row(config, _ACCEPTED):
            return Support(False, reason + ("" if unsupported_row(config, PACKED_ENGINE) else " jagged supports it."))
        whose = "encoder layer" if config.is_encoder_decoder else "layer"
        return Support(True, f"Runs each {whose} as one fused step of PyTorch's, or in as few as it can.")

    def engine(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> FusedEngine:
        assert isinstance(site, StackPaths)
        return FusedEngine(stack_of(root, site, config), site.padding != "none")

    def install(self, model: PreTrainedModel) -> None:
        kind, before = model.config.model_type, model.config._attn_implementation
        if kind not in SDPA_TYPES:
            for paths in stacks_in(model):
                self.pack(model, paths)
            return
        with quiet():
            model.set_attn_implementation("sdpa")
        changed = f"Selects SDPA attention in place of {before}. A model loaded by default already has it."
        setattr(model, SWITCH, Switch(before, _already(kind) if before == "sdpa" else changed))


def _already(kind: str) -> str:
    return f"For {kind} it selects SDPA attention, which the original already has, so expect no gain."


BETTERTRANSFORMER = BetterTransformer()
