"""The fast path of any other stack. The model's own code runs before and after its layers, which alone are packed.

The first layer packs, runs them all and pads the result back to the input's width; the others pass that on. Where
something looks between layers (hidden states, a cache, a hook), each layer packs and pads for itself instead.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from workbench.errors import WorkbenchError
from workbench.models.parts import layer_modules
from workbench.models.positions import root_mask
from workbench.optimizations.engine import cache_in
from workbench.optimizations.override import FLAGS, Call, Detour, FastPath, Override, zeroed
from workbench.optimizations.packing import Packing, pack

_UNDERSTOOD = {*FLAGS, "position_ids", "cache_position", "token_type_ids"}
_REACH_LAYERS = {"encoder_hidden_states", "encoder_attention_mask", "head_mask"}
_PASS: ContextVar["_Pass | None"] = ContextVar("pass", default=None)


class LayeredForward(FastPath):
    tuple_length: int | None = None  # of what a layer returns, or 0 for a bare tensor; learned on the first call
    layers: list[nn.Module]

    def _new_engine(self) -> Any:
        engine = super()._new_engine()
        self.layers = layer_modules(self.module, self.site, self.config)
        for layer in self.layers:
            layer.forward = LayerForward(layer)
        return engine

    def _packed(self, call: Call) -> Any:
        if (cache := cache_in(call)) is not None and cache.get_seq_length():
            raise Detour  # a later step of generation, which has no padding to drop
        self._check_call(call, {*self.parameters, *_UNDERSTOOD} - _REACH_LAYERS)
        mask = root_mask(self.site, call.get("attention_mask"))
        if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 2):
            raise Detour("the mask is not (batch, length)")

        current = _Pass(self, call, mask)
        token = _PASS.set(current)
        try:
            output = self.__wrapped__(**call)
        finally:
            _PASS.reset(token)
        if current.done != len(self.layers):
            raise WorkbenchError(f"The model ran {current.done} of its {len(self.layers)} layers. Revert it first.")
        if mask is not None and current.packing.has_padding:  # a final norm makes something of zeros
            return zeroed(output, mask == 0, {id(current.last)})
        return output

    def start(self, hidden: Tensor, mask: Tensor | None, positions: Tensor | None) -> Packing:
        """Called by the first layer, which is the first to know the shape."""
        shapes = {hidden.shape[:2], *(given.shape for given in (mask,) if given is not None)}
        if hidden.ndim != 3 or len(shapes) > 1 or (positions is not None and positions.shape[1:] != hidden.shape[1:2]):
            raise Detour("the mask or the positions are not (batch, length)")
        packing = pack(hidden.shape[:2], mask, positions)
        self._check_packing(packing)
        return packing

    def looks_between_layers(self, call: Call) -> bool:
        hooks = (
            hook
            for layer in self.layers
            for hook in (*layer._forward_hooks.values(), *layer._forward_pre_hooks.values())
        )
        foreign = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
        return self.site.stepwise or foreign or self._setting(call, "output_hidden_states") not in (None, False)


class _Pass:
    """One call's way through the layers."""

    packing: Packing
    last: Tensor

    def __init__(self, root: LayeredForward, call: Call, mask: Tensor | None) -> None:
        self.root, self.done = root, 0
        self._engine, self._call, self._mask = root.engine(), call, mask
        self._step: Callable[[int, Tensor, Call], Tensor] | None = None

    def layer(self, forward: "LayerForward", call: Call) -> Any:
        root, hidden = self.root, call[forward.parameters[0]]
        hidden = hidden.transpose(0, 1) if root.site.sequence_first else hidden
        if not self.done:
            self.packing = root.start(hidden, self._mask, self._call.get("position_ids"))
            cache = cache_in(call)
            if root.tuple_length is None:
                sample = forward.__wrapped__(
                    **{name: None if value is cache else value for name, value in call.items()}
                )
                root.tuple_length = len(sample) if isinstance(sample, tuple) else 0
            if cache is not None or root.looks_between_layers(self._call):
                self._step = self._engine.stepper(self.packing)
            else:
                hidden = self._engine.encode(self.packing, hidden, False)[0]
        if self._step:
            hidden = self._step(self.done, hidden, call)
        self.done, self.last = self.done + 1, hidden
        hidden = hidden.transpose(0, 1) if root.site.sequence_first else hidden
        return (hidden, *[None] * (root.tuple_length - 1)) if root.tuple_length else hidden


class LayerForward(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = None if torch.compiler.is_compiling() else _PASS.get()
        if current is None or self.module not in current.root.layers:
            return self.__wrapped__(*args, **kwargs)
        return current.layer(self, self.by_name(args, kwargs))
