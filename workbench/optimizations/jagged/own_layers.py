"""For a type outside the anatomy table: the model's own layers, called on one row of packed tokens.

Only attention mixes tokens, and it is replaced through transformers' `AttentionInterface`. The layers that run are
copies with their own config, so the model's original forward stays as it was.
"""

import copy
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from workbench.errors import Unsupported, explain
from workbench.kernels.compiling import TritonAttempt
from workbench.kernels.encoder import torch_ops
from workbench.models.anatomy import Site, unsupported_reason
from workbench.models.anatomy.parts import layer_modules
from workbench.models.copies import computed_tensors
from workbench.optimizations.base import Support
from workbench.optimizations.packed.engine import Attend
from workbench.optimizations.packed.packing import COLUMN, PLACE, Packing, gather, to_device, unpack
from workbench.runtime.ops import Attention
from workbench.tasks import Task, class_name

ATTENTION = "workbench_jagged"
# A small probe cannot see what depends on the length, so a config that sets any of these is refused unseen.
_UNSEEN = re.compile(
    r"window|softcap|soft_cap|alibi|(?<!ff_)chunk(?!_size_feed)|temperature_tuning|block_size|index_topk"
)
_LACKS = "which jagged lacks where it runs a model's own layers"
_HARMLESS = {"dropout", "position_ids", "cache_position", "use_cache", "output_hidden_states", "return_dict"}


@dataclass
class _LayerCall:
    """One layer's turn."""

    attend: Attend
    attended: bool = False


_LAYER_CALL: ContextVar[_LayerCall] = ContextVar("layer_call")


def support(config: PreTrainedConfig, task: Task) -> Support:
    kind = config.model_type
    source = sys.modules[getattr(transformers, class_name(config) or "PreTrainedModel").__module__]
    if not task.takes_text or config.sub_configs.keys() - {"attn_config", "ffn_config"}:
        return Support(False, f"{kind} is unverified, and of such types jagged tries only text models.")
    if getattr(config, "relative_attention", False):
        return Support(False, f"{kind} adds a relative-position term to attention, {_LACKS}.")
    if not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
        return Support(False, f"{kind} is unverified, and computes attention its own way, which cannot be replaced.")
    for name, value in config.to_dict().items():
        if value and _UNSEEN.search(name) and not name.startswith(("use_", "max_window_layers")):
            return Support(False, f"This {kind} sets {name} to {value}, {_LACKS}.")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return Support(False, f"This {kind} has {min(others)} layers, {_LACKS}.")
    reason = unsupported_reason(config)
    return Support(not reason, reason or f"{kind} is unverified: its own layers are packed, and then probed.")


def site_of(model: PreTrainedModel) -> Site:
    """The layers are the list of modules that holds the most weights."""
    root = "encoder" if model.config.is_encoder_decoder else "decoder"
    root = root if isinstance(getattr(model.base_model, root, None), PreTrainedModel) else ""
    if model.config.is_encoder_decoder and not root and model.can_generate():
        raise Unsupported(f"{type(model).__name__} has no one encoder to pack, and jagged packs no other part.")
    lists = {
        name: m for name, m in model.base_model.get_submodule(root).named_modules() if isinstance(m, nn.ModuleList)
    }
    if not lists:
        raise Unsupported(f"{type(model).__name__} keeps no list of layers.")
    largest = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
    return Site(root=root, layers=largest, stepwise=True)


class OwnLayersEngine:
    def __init__(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> None:
        AttentionInterface.register(ATTENTION, _attention)
        layers = layer_modules(root, site, config)
        shared = {id(tensor): tensor for layer in layers for tensor in (*layer.parameters(), *layer.buffers())}
        self._layers = [layer.eval() for layer in copy.deepcopy(layers, shared | computed_tensors(root))]
        for module in (module for layer in self._layers for module in layer.modules()):
            if isinstance(own := getattr(module, "config", None), PreTrainedConfig):
                own._attn_implementation_internal = ATTENTION
        weight, heads = next(root.parameters()), getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
        self._device, self._triton = weight.device, False
        if not torch_ops.triton_unsupported_reason(weight, head_width):
            with TritonAttempt("PyTorch's own attention"):
                self._tiles(np.ones(1, np.int64)).attend(*weight.new_zeros(3, 1, 1, head_width), Attention())
                self._triton = True

    def describe(self) -> str:
        count, kernel = len(self._layers), "a Triton kernel" if self._triton else "PyTorch's operators"
        return (
            f"{count} of {count} layers on packed tokens, by the model's own layers, with attention "
            f"by {kernel} through transformers' attention interface."
        )

    def _tiles(self, lengths: np.ndarray) -> Any:
        from workbench.kernels.encoder import triton_ops

        return triton_ops.Tiles(to_device(triton_ops.tile_table(lengths), self._device))

    def stepper(self, packing: Packing) -> Callable[[int, Tensor, dict[str, Any]], Tensor]:
        table, lengths = to_device(packing.table, self._device), packing.lengths
        rows = self._tiles(lengths) if self._triton else torch_ops.segments_on(self._device, lengths.tolist(), None)

        def packed(value: Any) -> Any:
            """An argument of a layer, as if the batch were one row with no padding."""
            if isinstance(value, tuple):
                return tuple(map(packed, value))
            if isinstance(value, transformers.Cache):
                return _SpreadingCache(value, table[PLACE], packing.shape)
            if not isinstance(value, Tensor) or value.ndim == 0:
                return value
            if value.shape[:2] == packing.shape:
                return gather(value, table[PLACE])[None]
            if value.shape[:2] == (1, packing.shape[1]):
                return value[:, table[COLUMN]]
            return value[table[COLUMN]] if value.shape == packing.shape[1:] else value

        def step(index: int, hidden: Tensor, call: dict[str, Any]) -> Tensor:
            layer, visit = self._layers[index], _LayerCall(rows.attend)
            arguments = {name: None if name == "attention_mask" else packed(value) for name, value in call.items()}
            token = _LAYER_CALL.set(visit)
            try:
                output = type(layer).forward(layer, **arguments)
            except (Unsupported, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise Unsupported(f"Layer {index} fails on packed tokens ({explain(error)[:200]}).") from error
            finally:
                _LAYER_CALL.reset(token)
            if not visit.attended:
                raise Unsupported(f"Layer {index} does not attend through transformers' attention interface.")
            return unpack((output[0] if isinstance(output, tuple) else output)[0], table[PLACE], packing.shape)

        return step


@dataclass
class _SpreadingCache:
    """Stores a layer's packed keys and values padded, where later steps of generation look for them."""

    cache: Any
    places: Tensor
    shape: tuple[int, int]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        spread = (unpack(x[0].transpose(0, 1), self.places, self.shape).transpose(1, 2) for x in (keys, values))
        self.cache.update(*spread, *args, **kwargs)
        return keys, values


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """(1, heads, tokens, head) in, and (1, tokens, heads, head) out."""
    for name, given in {"a mask of its own": attention_mask, **others}.items():
        if name not in _HARMLESS and given is not None and given is not False:
            raise Unsupported(f"Its attention takes {name}, {_LACKS}.")
    if value.shape[-1] != query.shape[-1] or key.shape[2] != query.shape[2]:
        raise Unsupported(f"Its keys or values are shaped unlike its queries, {_LACKS}.")
    visit, causal = _LAYER_CALL.get(), getattr(module, "is_causal", False) if is_causal is None else is_causal
    visit.attended = True
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return visit.attend(q, k, v, Attention(scaling, bool(causal)))[None], None
