"""The fast path of an encoder that the anatomy table describes whole: from token ids on, nothing is padded."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPoolingAndCrossAttentions

from workbench.models.parts import Stack
from workbench.optimizations.engine import Engine
from workbench.optimizations.override import FLAGS, Call, Detour, FastPath
from workbench.optimizations.packing import POSITION, TYPE, WORD, Packing, host, pack

_UNDERSTOOD = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "langs", *FLAGS}


class WholeForward(FastPath):
    def _packed(self, call: Call) -> Any:
        self._check_call(call, _UNDERSTOOD)
        base, ids, embeds, mask = self.module, *(call.get(k) for k in ("input_ids", "inputs_embeds", "attention_mask"))
        if (ids is None) == (embeds is None):
            raise Detour("it needs either input_ids or inputs_embeds")
        tokens: Any = ids if embeds is None else embeds
        if tokens.ndim != (2 if embeds is None else 3):
            raise Detour("the input is not a batch of sequences")
        if mask is not None and mask.shape != tokens.shape[:2]:
            raise Detour("the mask is not (batch, length)")
        if not isinstance(every_layer := self._setting(call, "output_hidden_states"), bool | None):
            raise Detour("only some hidden states were asked for")

        engine: Engine = self.engine()
        stack = engine.stack
        if stack.paths.languages and mask is None and ids is not None:  # XLM counts the tokens that are not padding
            mask = torch.arange(ids.shape[1], device=ids.device) < (ids != self.config.pad_index).sum(1, keepdim=True)
        packing = pack(tokens.shape[:2], mask, call.get("position_ids"))
        _take_ids(packing, stack, call)
        self._check_packing(packing)
        if stack.paths.languages:
            embeds = self._xlm_embeddings(stack, call)

        states = engine.encode(packing, embeds, True, bool(every_layer))
        fields = {"last_hidden_state": states[-1], "hidden_states": tuple(states) if every_layer else None}
        if hasattr(base, "pooler"):
            pooled = None if base.pooler is None else base.pooler(states[-1])
            output = BaseModelOutputWithPoolingAndCrossAttentions(pooler_output=pooled, **fields)
        else:
            output = BaseModelOutput(**fields)
        return output if self._setting(call, "return_dict") else output.to_tuple()

    def _xlm_embeddings(self, stack: Stack, call: Call) -> Tensor | None:
        """XLM adds a language to each word, and looks token types up among the words."""
        assert stack.words is not None
        tables = {"langs": stack.languages, "token_type_ids": stack.words}
        extras = [
            F.embedding(call[k], table) for k, table in tables.items() if table is not None and call.get(k) is not None
        ]
        embeds = call.get("inputs_embeds")
        if not extras:
            return embeds
        return sum(extras, F.embedding(call["input_ids"], stack.words) if embeds is None else embeds)


def _take_ids(packing: Packing, stack: Stack, call: Call) -> None:
    words = None if call.get("input_ids") is None else host(call["input_ids"])
    if words is not None:
        packing.take(WORD, words)
    if stack.skipped_id is not None and call.get("position_ids") is None:
        counted = np.ones(packing.shape, bool) if words is None else words != stack.skipped_id
        packing.take(POSITION, counted.cumsum(axis=1) * counted + stack.skipped_id)
    if stack.token_types is not None and call.get("token_type_ids") is not None:
        packing.take(TYPE, host(call["token_type_ids"]))

    # On CUDA an index out of range would end the process's use of the GPU. As unsigned, negatives are huge.
    largest = packing.table.view(np.uint64).max(axis=1, initial=0).tolist()
    tables = (
        ("token id", WORD, stack.words),
        ("position", POSITION, stack.positions),
        ("token type", TYPE, stack.token_types),
    )
    for name, field, table in tables:
        if table is not None and largest[field] >= len(table):
            raise IndexError(f"A {name} is outside this model's range of 0 to {len(table) - 1}.")
