"""One step of a decoder, for any number of beams, over a cache that is never reordered.

All the beams of an input share one cache, which only grows: each step appends a key for each beam. A beam is a row of
queries, and a row of attention bias hides every key that is not its ancestor. So choosing beams moves rows of that
bias, never keys, and the prompt and the encoder's keys are held once for each input.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from workbench.models.parts import Attention, Dense, Norm, decoder_of, head_of
from workbench.optimizations.onnx.attention import Mix, padded, with_bias
from workbench.optimizations.onnx.blocks import BLOCK_FEATURES, Attend, Blocks
from workbench.optimizations.onnx.graph import FLOAT, INT32, INT64, Value

DECODER_FEATURES = BLOCK_FEATURES | {"causal", "cross_attention", "rotary", "relative_bias", "query_norm", "key_norm"}
State = dict[str, Value]  # every value has the batch as its first axis


class Decoder:
    def __init__(self, blocks: Blocks, model: PreTrainedModel) -> None:
        self.blocks, self.g, self.stack = blocks, blocks.g, decoder_of(model)
        head = head_of(model)
        assert head
        self._head, self.vocabulary = head, head.width

    def memory(self, encoded: Value, to_rows: Callable[[Value], Value], real: Value | None = None) -> State:
        """The keys and values of cross-attention, from the encoder's tokens.

        `to_rows` gives (batch, length, width). `real` is false at their padding, if they have any.
        """
        memory, needs_bias = {}, real and self.g.is_for_cuda
        if real:
            memory["memory_mask"] = self.blocks.hiding(real.unsqueeze(1, 2)) if needs_bias else real.to(INT32)
        for index, layer in enumerate(self.stack.layers):
            assert layer.cross_attention
            for name, part in (("key", layer.cross_attention.key), ("value", layer.cross_attention.value)):
                x = to_rows(self.blocks.linear(encoded, part))
                memory[f"memory_{name}_{index}"] = self._by_head(padded(x, x.size(1)) if needs_bias else x)
        return memory

    def start(self, prompt: Value, mask: Value | None = None) -> State:
        """The state that feeds a (batch, length) prompt. `mask` is true at its real tokens.

        The cache starts with one hidden slot, since attention kernels treat an empty cache as a case of its own.
        """
        g, blocks, stack, batch, length = self.g, self.blocks, self.stack, prompt.size(0), prompt.size(1)
        order = g.count_to(length)
        sees, positions = (order <= order.unsqueeze(1)).expand(batch, length, length), order.expand(batch, length)
        if mask:
            sees &= mask.unsqueeze(1)
            positions = (g.CumSum(mask.to(INT64), 1) - 1) * mask.to(INT64)
        slot = (1, stack.key_heads * stack.head_width) if g.is_for_cuda else (stack.key_heads, 1, stack.head_width)
        bias, empty = blocks.hiding(sees), blocks.real(0).expand(batch, *slot)
        return {
            "tokens": prompt,
            "positions": positions,
            "bias": g.Pad(bias, [0, 0, 1, 0, 0, 0], blocks.real(blocks.hidden)),  # (batch, fed, slots + fed)
            **({"slot_positions": g.Pad(positions, [0, 1, 0, 0])} if stack.paths.relative_bias else {}),
            **{f"{name}_{index}": empty for index in range(len(stack.layers)) for name in ("key", "value")},
        }

    def run(self, state: State, memory: State, beams: Value) -> tuple[Value, State]:
        """Float32 logits (batch, beams, vocabulary) for the last `beams` tokens fed, and the grown cache."""
        g, blocks, stack, cache = self.g, self.blocks, self.stack, State()
        rows = g.sizes(g.Shape(state["tokens"]), -1)
        mix = self._cross_attention(memory.get("memory_mask"), state["tokens"].size(1))

        def attend_across(index: int, block: Attention, x: Value) -> Value:
            q, keys = blocks.linear(x, block.query).reshape(rows), (f"memory_key_{index}", f"memory_value_{index}")
            return blocks.linear(g.Flatten(mix(q, memory[keys[0]], memory[keys[1]]), axis=2), block.output)

        x = blocks.embed(stack, state["tokens"].reshape(-1), state["positions"].reshape(-1))
        *_, x = blocks.layers(stack, x, self._self_attention(state, rows, cache), attend_across)
        x = g.Flatten(x.reshape(rows).part(1, 0 - beams), axis=2)
        return blocks.head(stack, self._head, x).reshape(-1, beams, self.vocabulary), cache

    def follow(self, state: State, beams: Value, parents: Value, tokens: Value) -> State:
        """What to feed next: (batch, new beams) tokens, each continuing one of the last `beams` tokens fed."""
        g, blocks, count = self.g, self.blocks, tokens.size(1)
        ancestry = state["bias"].part(1, 0 - beams).pick(parents)
        order = g.count_to(count)
        itself = blocks.hiding(order.equals(order.unsqueeze(1)))
        fed = {
            "tokens": tokens,
            "positions": (state["positions"].part(1, -1) + 1).expand(1, count),
            "bias": g.Concat(ancestry, itself.expand(tokens.size(0), 1, 1), axis=2),
        }
        if self.stack.paths.relative_bias:
            fed["slot_positions"] = g.Concat(state["slot_positions"], fed["positions"], axis=1)
        return fed

    def _cross_attention(self, mask: Value | None, queries: Value) -> Mix:
        if mask and self.g.is_for_cuda:
            return with_bias(self.blocks, self.stack, mask.expand(1, 1, queries, 1), keys_are_padded=True)
        return lambda *parts: self.blocks.attention(self.stack, *parts, key_mask=mask)[0]

    def _self_attention(self, state: State, rows: Value, cache: State) -> Attend:
        """Where a group of query heads shares a key head, each member of the group is one more row of queries."""
        g, blocks, stack = self.g, self.blocks, self.stack
        group, bias = stack.heads // stack.key_heads, state["bias"].unsqueeze(1)
        if (table := stack.distance_bias) is not None:  # such prompts have no padding, so one row's positions serve
            bias += blocks.distance_bias(table, *(g.Gather(state[name], 0) for name in ("positions", "slot_positions")))
        if group > 1:
            bias = g.Tile(state["bias"], [1, 1, group]).reshape(0, 1, -1, state["bias"].size(2))
        rotate = self._rotation(state["positions"])
        mix = self._over_cache(bias)

        def project(x: Value, part: Dense, norm: Norm | None = None) -> Value:
            x = blocks.linear(x, part)
            return (blocks.norm(x.reshape(-1, stack.head_width), norm) if norm else x).reshape(rows)

        def attend(index: int, block: Attention, x: Value) -> Value:
            query, output, order = _regrouped(block, group, stack.head_width)
            q, k = rotate(project(x, query, block.query_norm)), rotate(project(x, block.key, block.key_norm))
            v, names = project(x, block.value), (f"key_{index}", f"value_{index}")
            q = q.reshape(0, -1, stack.key_heads * stack.head_width) if group > 1 else q
            mixed, *grown = mix(q, k, v, state[names[0]], state[names[1]])
            cache.update(zip(names, grown, strict=True))
            return blocks.linear(mixed.reshape(-1, stack.heads * stack.head_width), output, order=order)

        return attend

    def _over_cache(self, bias: Value) -> Callable[..., list[Value]]:
        """From the new queries, keys and values, and the cached keys and values, to the result and the grown cache."""
        g, blocks, stack = self.g, self.blocks, self.stack
        if g.is_for_cuda:
            fused = with_bias(blocks, stack, bias)

            def on_cuda(q: Value, k: Value, v: Value, *past: Value) -> list[Value]:
                keys, values = (g.Concat(old, new, axis=1) for old, new in zip(past, (k, v), strict=True))
                return [fused(q, keys, values), keys, values]

            return on_cuda

        # Should this file be opened on CUDA, a mask that hides nothing keeps it off the kernel that would refuse it.
        every_key = g.constant(np.ones((), np.int32)).expand(bias.size(0), bias.size(3))
        mix = partial(blocks.attention, stack, key_mask=every_key, bias=bias)

        def on_cpu(q: Value, k: Value, v: Value, keys: Value, values: Value) -> list[Value]:
            if stack.heads == stack.key_heads:  # the operator grows a cache only by as many rows as there are queries
                return mix(q, k, v, past=(keys, values))
            keys, values = (g.Concat(old, self._by_head(new), axis=2) for old, new in ((keys, k), (values, v)))
            return [mix(q, keys, values)[0], keys, values]

        return on_cpu

    def _rotation(self, positions: Value) -> Callable[[Value], Value]:
        g, rotary = self.g, self.stack.rotary
        if not rotary:
            return lambda x: x
        angles = positions.reshape(-1, 1).to(FLOAT) * g.constant(rotary.inv_freq.float().cpu().numpy())
        tables = [(turn(angles) * float(rotary.attention_scaling)).to(self.blocks.kind) for turn in (g.Cos, g.Sin)]
        own_row = g.count_to(angles.size(0)).reshape(g.Shape(positions))
        return lambda x: g.fuse("RotaryEmbedding", x, own_row, *tables)

    def _by_head(self, x: Value) -> Value:
        """(batch, length, width) becomes (batch, heads, length, head)."""
        return self.g.Transpose(x.reshape(0, 0, -1, self.stack.head_width), perm=[0, 2, 1, 3])


def _regrouped(block: Attention, group: int, head: int) -> tuple[Dense, Dense, Tensor | None]:
    """The query and output projections, with their heads ordered by place in the group, and then by key head."""
    if group == 1:
        return block.query, block.output, None
    order = torch.arange(len(block.query.weight)).view(-1, group, head).transpose(0, 1).flatten()
    weight, bias, module = block.query
    query = Dense(weight[order], None if bias is None else bias[order], module)
    return query, block.output._replace(weight=block.output.weight[:, order]), order
