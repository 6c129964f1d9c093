"""The `forward`s that a conversion sets: two fast paths for a stack, and two for the task head around it."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPoolingAndCrossAttentions

from workbench.errors import Unsupported, WorkbenchError
from workbench.kernels.encoder import matmul
from workbench.models.anatomy import StackPaths
from workbench.models.anatomy.masks import root_mask
from workbench.models.anatomy.parts import classifies_by_first_token, layer_modules
from workbench.optimizations.packed.engine import cache_in
from workbench.optimizations.packed.override import (
    FLAGS,
    HEAD_CONTEXT,
    Call,
    Fallback,
    FastPath,
    HeadContext,
    Override,
    zeroed,
)
from workbench.optimizations.packed.packing import (
    PLACE,
    POSITION,
    TOKEN,
    TYPE,
    Packing,
    gather,
    host,
    to_device,
    unpack,
)
from workbench.runtime.ops import Embedding, Positions, of_kind, positions_after
from workbench.saved import stable
from workbench.tasks import Task, task_of

_WHOLE_ARGUMENTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "langs", *FLAGS}
_READ_ON_HOST = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
_LAYERED_ARGUMENTS = {*FLAGS, "position_ids", "cache_position", "token_type_ids"}
_UNPACKABLE_ARGUMENTS = {"encoder_hidden_states", "encoder_attention_mask", "head_mask"}
_PASS: ContextVar["_Pass | None"] = ContextVar("pass", default=None)
_IGNORED_LABEL = -100


class Hooks:
    """The forward hooks of some modules, whenever they were added."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables = [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]

    def has_any_of_the_users(self) -> bool:
        """transformers leaves hooks of its own once it has been asked for hidden states, and engines follow pruning."""
        hooks = (hook for table in filter(None, self._tables) for hook in table.values())
        return not all(
            isinstance(hook, BasePruningMethod) or (getattr(hook, "__module__", "") or "").startswith("transformers.")
            for hook in hooks
        )

    def require_none(self) -> None:
        if self.has_any_of_the_users():
            raise Fallback("a module that the fast path would skip has a forward hook")


@stable
class WholeForward(FastPath):
    """For an encoder that the anatomy table describes whole: from token ids on, nothing is padded."""

    site: StackPaths

    def _new_engine(self) -> Any:
        parts = (part for name, part in self.module.named_children() if name != "pooler")
        self._skipped = Hooks(module for part in parts for module in part.modules())
        return super()._new_engine()

    def _packed(self, call: Call) -> Any:
        self._check_call(call, _WHOLE_ARGUMENTS)
        base, ids, embeds, mask = self.module, *(call.get(k) for k in ("input_ids", "inputs_embeds", "attention_mask"))
        if (ids is None) == (embeds is None):
            raise Fallback("it needs either input_ids or inputs_embeds")
        tokens: Any = ids if embeds is None else embeds
        if tokens.ndim != (2 if embeds is None else 3):
            raise Fallback("the input is not a batch of sequences")
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != tokens.shape[:2]):
            raise Fallback("the mask is not (batch, length)")
        if not isinstance(every_layer := self._setting(call, "output_hidden_states"), bool | None):
            raise Fallback("only some hidden states were asked for")

        engine, copies = self.engine_for_call(**{name: call.get(name) for name in _READ_ON_HOST})
        ids, mask = copies["input_ids"], copies["attention_mask"]
        words, positions = engine.stack.embeddings[0], of_kind(Positions, engine.stack.embeddings)
        self._skipped.require_none()
        if self.site.languages and mask is None and ids is not None:  # XLM counts the tokens that are not padding
            mask = torch.arange(ids.shape[1], device=ids.device) < (ids != self.config.pad_index).sum(1, keepdim=True)
        packing = self._pack(tokens.shape[:2], mask, copies["position_ids"])
        _take_ids(packing, copies, words, *positions)
        self._check_packing(packing)
        if self.site.languages:
            embeds = self._xlm_embeddings(words, call)

        states = engine.encode(packing, embeds, True, bool(every_layer))
        fields = {"last_hidden_state": states[-1], "hidden_states": tuple(states) if every_layer else None}
        if hasattr(base, "pooler"):
            pooled = None if base.pooler is None else base.pooler(states[-1])
            output = BaseModelOutputWithPoolingAndCrossAttentions(pooler_output=pooled, **fields)
        else:
            output = BaseModelOutput(**fields)
        return output if self._setting(call, "return_dict") else output.to_tuple()

    def _xlm_embeddings(self, words: Embedding, call: Call) -> Tensor | None:
        """XLM adds a language to each word, and looks token types up among the words."""
        tables = {"langs": words.languages, "token_type_ids": words.tokens}
        extras = [
            F.embedding(call[k], table) for k, table in tables.items() if table is not None and call.get(k) is not None
        ]
        embeds = call.get("inputs_embeds")
        if not extras:
            return embeds
        return sum(extras, F.embedding(call["input_ids"], words.tokens) if embeds is None else embeds)


def _take_ids(packing: Packing, call: Call, words: Embedding, positions: Positions | None = None) -> None:
    ids = None if call.get("input_ids") is None else host(call["input_ids"])
    if ids is not None:
        packing.take(TOKEN, ids)
    if positions and positions.skipped_id is not None and call.get("position_ids") is None:
        counted = np.ones(packing.shape, bool) if ids is None else ids != positions.skipped_id
        packing.take(POSITION, positions_after(positions.skipped_id, counted))
    if words.types is not None and call.get("token_type_ids") is not None:
        packing.take(TYPE, host(call["token_type_ids"]))

    # On CUDA an index out of range would end the process's use of the GPU. As unsigned, negatives are huge.
    largest = packing.table.view(np.uint64).max(axis=1, initial=0).tolist()
    tables = (
        ("token id", TOKEN, words.tokens),
        ("position", POSITION, positions.weight if positions else None),
        ("token type", TYPE, words.types),
    )
    for name, field, table in tables:
        if table is not None and largest[field] >= len(table):
            raise IndexError(f"A {name} is outside this model's range of 0 to {len(table) - 1}.")


@stable
class LayeredForward(FastPath):
    """The model's own code runs before and after the layers, which alone are packed.

    The first layer packs, runs them all and pads the result back to the input's width; the others pass that on. Where
    something looks between layers (hidden states, a cache, a hook), each layer packs and pads for itself instead.
    """

    tuple_length: int | None = None  # of what a layer returns, or 0 for a bare tensor; learned on the first call
    layers: list[nn.Module]

    def _new_engine(self) -> Any:
        engine = super()._new_engine()
        self.layers = layer_modules(self.module, self.site, self.config)
        self._between = Hooks(self.layers)
        self._skipped = Hooks(module for layer in self.layers for module in layer.modules() if module is not layer)
        for layer in self.layers:
            layer.forward = LayerForward(layer)
        return engine

    def _packed(self, call: Call) -> Any:
        if (cache := cache_in(call)) is not None and cache.get_seq_length():
            raise Fallback  # a later step of generation, which has no padding to drop
        self._check_call(call, {*self.parameters, *_LAYERED_ARGUMENTS} - _UNPACKABLE_ARGUMENTS)
        mask = root_mask(self.module, self.site, call.get("attention_mask"))
        if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 2):
            raise Fallback("the mask is not (batch, length)")

        current = _Pass(self, call, mask)
        self._skipped.require_none()
        token = _PASS.set(current)
        try:
            output = self.__wrapped__(**call)
        except Unsupported as error:
            if cache is not None and cache.get_seq_length():  # the original forward would take that for earlier tokens
                raise WorkbenchError(f"{error} The cache is half filled, so it cannot fall back. Revert it.") from error
            raise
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
            raise Fallback("the mask or the positions are not (batch, length)")
        packing = self._pack(hidden.shape[:2], mask, positions)
        self._check_packing(packing)
        return packing

    def looks_between_layers(self, call: Call) -> bool:
        every_layer = self._setting(call, "output_hidden_states") not in (None, False)
        return self.site.stepwise or every_layer or self._between.has_any_of_the_users()


class _Pass:
    """One call's way through the layers."""

    packing: Packing
    last: Tensor

    def __init__(self, root: LayeredForward, call: Call, mask: Tensor | None) -> None:
        self.root, self.done = root, 0
        self._engine, self._copies = root.engine_for_call(attention_mask=mask, position_ids=call.get("position_ids"))
        self._call = call
        self._step: Callable[[int, Tensor, Call], Tensor] | None = None

    def layer(self, forward: "LayerForward", call: Call) -> Any:
        root, hidden = self.root, call[forward.parameters[0]]
        if root.layers[self.done : self.done + 1] != [forward.module]:
            raise Unsupported("The model does not run each of its layers once, in order.")
        hidden = hidden.transpose(0, 1) if root.site.sequence_first else hidden
        if not self.done:
            self.packing = root.start(hidden, self._copies["attention_mask"], self._copies["position_ids"])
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


@stable
class LayerForward(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = None if torch.compiler.is_compiling() else _PASS.get()
        if current is None or self.module not in current.root.layers:
            return self.__wrapped__(*args, **kwargs)
        return current.layer(self, self.by_name(args, kwargs))


@stable
class TaskForward(Override):
    """The whole model's `forward`. It tells the fast path which positions its head, a loss or the kept logits read."""

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__(module)
        if self._task.head == "vocabulary":
            linears: set[Any] = {part for part in module.modules() if type(part) is nn.Linear}
            for part in linears - set(module.base_model.modules()):
                part.forward = VocabularyForward(part)

    @cached_property
    def _task(self) -> Task:
        return task_of(self.module)

    @cached_property
    def _first(self) -> bool:
        return classifies_by_first_token(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        token = HEAD_CONTEXT.set(HeadContext(partial(self._fallback_reason, self.by_name(args, kwargs)), self._first))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            HEAD_CONTEXT.reset(token)

    def _fallback_reason(self, call: Call, real: np.ndarray) -> str | None:
        labels, kept = call.get("labels"), call.get("logits_to_keep")
        scores_last = self._task.pools and hasattr(self.module, "score")  # as decoders' classifiers do
        if scores_last and not real[np.arange(len(real)), self._last_places(call, real.shape)].all():
            return "the head reads each row's last token that is not pad_token_id, and that is masked"
        if call.get("start_positions") is not None:
            return "the loss is taken over every position"
        if isinstance(labels, Tensor) and labels.shape == real.shape:
            counted = host(labels != _IGNORED_LABEL)
            if (counted[:, 1:] & ~real[:, :-1] if self._task.continues_prompt else counted & ~real).any():
                return "the loss counts padded positions"
        if isinstance(kept, int) and kept and not real[:, -kept:].all():
            return "the last position of a row is padding, and its logits were asked for"
        return None

    def _last_places(self, call: Call, shape: tuple[int, ...]) -> np.ndarray:
        ids, padding_id = call.get("input_ids"), getattr(self.module.config, "pad_token_id", None)
        counted = np.ones(shape, bool) if ids is None or padding_id is None else host(ids) != padding_id
        return (counted * np.arange(shape[1])).argmax(axis=1)


@stable
class VocabularyForward(Override):
    """A language model's output layer, which can cost as much as three layers, so it skips the padding too."""

    def __call__(self, x: Tensor) -> Tensor:
        head = None if torch.compiler.is_compiling() else HEAD_CONTEXT.get()
        packing = head and head.packing
        if not packing or tuple(x.shape)[:-1] != packing.shape or torch.is_grad_enabled():
            return self.__wrapped__(x)
        if not packing.has_padding:
            return matmul.linear(x, self.module.weight, self.module.bias)
        places = to_device(packing.table[PLACE], x.device)
        return unpack(matmul.linear(gather(x, places), self.module.weight, self.module.bias), places, packing.shape)
