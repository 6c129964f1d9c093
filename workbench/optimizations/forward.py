"""The `forward` of a converted encoder: packed where that gives the original's result, and the original elsewhere."""

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPoolingAndCrossAttentions, MaskedLMOutput

from workbench.errors import Unsupported
from workbench.kernels import native
from workbench.models.parts import Norm, Stack, encoder_of, head_of
from workbench.optimizations.engine import Engine, activation
from workbench.optimizations.packing import pack, unpack

_INPUTS = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
_UNDERSTOOD = {*_INPUTS, "inputs_embeds", "output_hidden_states", "return_dict", "use_cache"}
_PADDED_START = "a row starts with padding, and the pooler or head reads that position"


class Override:
    """Stands in for a module's `forward`, on the instance, so that its class and state dict stay transformers' own."""

    def __init__(self, module: PreTrainedModel) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The ordinary path. Pipelines read its signature through this name."""
        return type(self.module).forward.__get__(self.module)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(_parameters(type(self.module).forward), args, strict=False)), **kwargs}


class PackedForward(Override):
    """The base model's `forward`."""

    def __init__(
        self, module: PreTrainedModel, name: str, make_engine: Callable[[Stack], Engine], reads_first: bool
    ) -> None:
        super().__init__(module)
        self.name, self.make_engine, self.reads_first = name, make_engine, reads_first
        self.detours: list[str] = []  # why calls have taken the ordinary path
        self._cache: tuple[_Snapshot, Engine] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": None, "detours": []}

    def engine(self) -> Engine:
        if self._cache is None or not self._cache[0].holds():
            self._cache = None  # free the old weights first
            with torch.inference_mode(False), torch.no_grad():
                self._cache = _Snapshot(self.module), self.make_engine(encoder_of(self.module))
        return self._cache[1]

    def describe(self) -> str:
        detours = f" Some calls took the ordinary path: {'; '.join(self.detours)}." if self.detours else ""
        return self.engine().describe() + detours

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, base = self._by_name(args, kwargs), self.module
        if reason := self._obstacle(call):
            return self._detour(reason, call)
        try:
            engine = self.engine()
        except Unsupported as error:  # a module was replaced after the conversion
            return self._detour(str(error).rstrip("."), call)
        embeds = call.get("inputs_embeds")
        shape = (call["input_ids"] if embeds is None else embeds).shape[:2]
        packing = pack(engine.stack, tuple(shape), *(call.get(name) for name in _INPUTS))
        if self.reads_first and not packing.starts_real:
            return self._detour(_PADDED_START, call)
        if not len(packing.lengths):
            return self._detour("every position is padding", call)

        every_layer = bool(_setting(base, call, "output_hidden_states"))
        states = engine.encode(packing, embeds, every_layer)
        fields = {"last_hidden_state": states[-1], "hidden_states": tuple(states) if every_layer else None}
        if hasattr(base, "pooler"):
            pooled = None if base.pooler is None else base.pooler(states[-1])
            output = BaseModelOutputWithPoolingAndCrossAttentions(pooler_output=pooled, **fields)
        else:
            output = BaseModelOutput(**fields)
        return output if _setting(base, call, "return_dict") else output.to_tuple()

    def _obstacle(self, call: dict[str, Any]) -> str | None:
        base, ids, embeds, mask = self.module, *(call.get(k) for k in ("input_ids", "inputs_embeds", "attention_mask"))
        if base.training:
            return "the model is in training mode"
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (embeds, *base.parameters())):
            return "gradients are on (call it under torch.no_grad() for the fast path)"
        if _setting(base, call, "output_attentions"):
            return "attention weights were asked for"
        if (ids is None) == (embeds is None):
            return "it needs either input_ids or inputs_embeds"
        tokens: Any = ids if embeds is None else embeds
        if torch.jit.is_tracing() or torch.compiler.is_compiling() or torch.is_autocast_enabled(tokens.device.type):
            return "it is being traced, compiled or autocast"
        if tokens.ndim != (2 if embeds is None else 3) or not tokens.numel():
            return "the input is not a batch of sequences"
        if mask is not None and mask.shape != tokens.shape[:2]:
            return "the mask is not (batch, length)"
        if not isinstance(call.get("output_hidden_states"), bool | None):
            return "only some hidden states were asked for"
        others = [name for name, value in call.items() if not (name in _UNDERSTOOD or value is None or value is False)]
        return f"{others[0]} was passed" if others else None

    def _detour(self, reason: str, call: dict[str, Any]) -> Any:
        base = self.module
        if reason not in self.detours:
            self.detours.append(reason)
            warnings.warn(f"{self.name}: running the ordinary path, because {reason}.", stacklevel=2)
        output = self.__wrapped__(**call)
        if reason is _PADDED_START and getattr(base, "pooler", None) is not None:  # it has had its read
            padding = (call["attention_mask"] == 0).unsqueeze(-1)
            for state in (output[0], *(getattr(output, "hidden_states", None) or ())):
                state.masked_fill_(padding, 0)
        return output


class PackedVocabularyHead(Override):
    """A masked language model's `forward`. Its head can cost as much as three layers, so it skips the padding too."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, model = self._by_name(args, kwargs), self.module
        mask, head = call.get("attention_mask"), None
        with suppress(Unsupported):  # a head that was replaced after the conversion runs as it is
            head = head_of(model)
        plain = not (model.training or torch.is_grad_enabled() or torch.jit.is_tracing())
        if not plain or head is None or mask is None or mask.ndim != 2 or call.pop("labels", None) is not None:
            return self.__wrapped__(*args, **kwargs)
        encoded = model.base_model(**{**call, "return_dict": True})
        places = mask.flatten().nonzero()[:, 0]
        tokens = encoded.last_hidden_state.flatten(0, 1)[places]
        for step in head.steps:
            if isinstance(step, Norm):
                tokens = nn.functional.layer_norm(tokens, step.weight.shape, *step)
            else:
                tokens = activation(step)(tokens) if isinstance(step, str) else native.linear(tokens, *step)
        output = MaskedLMOutput(
            logits=unpack(tokens, places, mask.shape),
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )
        return output if _setting(model, call, "return_dict") else output.to_tuple()


class _Snapshot:
    """Tells in tens of microseconds whether any module or weight was replaced, moved or written to."""

    def __init__(self, root: nn.Module) -> None:
        slots: list[dict[str, Any]] = [slot for m in root.modules() for slot in (m._modules, m._parameters)]
        self._links = [(slot, name, value) for slot in slots for name, value in slot.items()]
        self._weights: list[Tensor] = list(root.parameters())
        self._versioned = [weight for weight in self._weights if not weight.is_inference()]
        self._storage = [weight.data for weight in self._weights]  # held, so that no address comes round again
        self._marks = self._read()

    def _read(self) -> tuple[list[int], list[int]]:
        return [weight.data_ptr() for weight in self._weights], [weight._version for weight in self._versioned]

    def holds(self) -> bool:
        return self._read() == self._marks and all(slot.get(name) is value for slot, name, value in self._links)


def _setting(model: PreTrainedModel, call: dict[str, Any], name: str) -> Any:
    return getattr(model.config, name) if call.get(name) is None else call[name]


@functools.cache
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]
