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

from workbench.models.parts import Attention, Dense, Layer, decoder_of, head_of
from workbench.optimizations.onnx.attention import Mix, is_seen, padded, with_bias
from workbench.optimizations.onnx.blocks import ATTENTION_FEATURES, BLOCK_FEATURES, Attend, Blocks
from workbench.optimizations.onnx.distances import projected_bias, projected_buckets
from workbench.optimizations.onnx.graph import INT32, INT64, Value

DECODER_FEATURES = BLOCK_FEATURES | ATTENTION_FEATURES | {"cross_attention", "stream_embeddings", "distance_projection"}
DECODER_FEATURES |= {"takes_images"}  # a file has no input for them
State = dict[str, Value]  # every value has the batch as its first axis


class Decoder:
    def __init__(self, blocks: Blocks, model: PreTrainedModel) -> None:
        self.blocks, self.g, self.stack = blocks, blocks.g, decoder_of(model)
        head = head_of(model)
        assert head
        self._head, self.vocabulary = head, head.width
        paths = self.stack.paths
        self._needs_distances = bool(paths.relative_bias or paths.distance_projection) or paths.window is not None
        self._needs_columns = self._needs_distances or paths.positions_skip_padding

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
                memory[f"memory_{name}_{index}"] = self.blocks.by_head(
                    self.stack, padded(x, x.size(1)) if needs_bias else x
                )
        return memory

    def start(self, prompt: Value, mask: Value | None = None) -> State:
        """The state that feeds a (batch, length) prompt. `mask` is true at its real tokens.

        The cache starts with one hidden slot, since attention kernels treat an empty cache as a case of its own.
        """
        g, blocks, stack, batch, length = self.g, self.blocks, self.stack, prompt.size(0), prompt.size(1)
        order = g.count_to(length)
        sees, positions = (order <= order.unsqueeze(1)).expand(batch, length, length), order.expand(batch, length)
        # Of each slot of the cache, and then of each token fed. Every row has the same.
        columns = {"columns": g.Max(g.count_to(length + 1) - 1, 0).expand(batch, 1)} if self._needs_columns else {}
        if stack.skipped_id is not None:
            positions = g.CumSum((~prompt.equals(stack.skipped_id)).to(INT64), 1) - 1
        if mask:
            sees &= mask.unsqueeze(1)
            positions = (g.CumSum(mask.to(INT64), 1) - 1) * mask.to(INT64)
        slot = (1, stack.key_heads * stack.head_width) if g.is_for_cuda else (stack.key_heads, 1, stack.head_width)
        bias, empty = blocks.hiding(sees), blocks.real(0).expand(batch, *slot)
        return {
            "tokens": prompt,
            "positions": positions,
            "bias": g.Pad(bias, [0, 0, 1, 0, 0, 0], blocks.real(blocks.hidden)),  # (batch, fed, slots + fed)
            **columns,
            **{f"{name}_{index}": empty for index in range(len(stack.layers)) for name in ("key", "value")},
        }

    def run(self, state: State, memory: State, beams: Value) -> tuple[Value, State]:
        """Float32 logits (batch, beams, vocabulary) for the last `beams` tokens fed, and the grown cache."""
        g, blocks, stack, cache = self.g, self.blocks, self.stack, State()
        x, fed = self._embed(state), state["tokens"].size(1)
        if stack.stream_embeddings is not None:
            x, state = self._with_predicting_stream(x, state)
        rows = g.sizes(g.Shape(state["positions"]), -1)
        mix = self._cross_attention(memory.get("memory_mask"), state["positions"].size(1))

        def attend_across(index: int, block: Attention, x: Value) -> Value:
            q, keys = blocks.linear(x, block.query).reshape(rows), (f"memory_key_{index}", f"memory_value_{index}")
            return blocks.linear(g.Flatten(mix(q, memory[keys[0]], memory[keys[1]]), axis=2), block.output)

        *_, x = blocks.layers(stack, x, self._self_attention(state, rows, cache), attend_across)
        if stack.stream_embeddings is not None:  # no later token sees that stream
            cache = {name: grown.part(1 if g.is_for_cuda else 2, 0, 0 - fed) for name, grown in cache.items()}
        x = g.Flatten(x.reshape(rows).part(1, 0 - beams), axis=2)
        return blocks.head(stack, self._head, x).reshape(-1, beams, self.vocabulary), cache

    def follow(self, state: State, beams: Value, parents: Value, tokens: Value) -> State:
        """What to feed next: (batch, new beams) tokens, each continuing one of the last `beams` tokens fed."""
        g, count = self.g, tokens.size(1)
        ancestry = state["bias"].part(1, 0 - beams).pick(parents)
        fed = {
            "tokens": tokens,
            "positions": (state["positions"].part(1, -1) + 1).expand(1, count),
            "bias": g.Concat(ancestry, self._itself(tokens.size(0), count), axis=2),
        }
        if self._needs_columns:
            columns = (state["columns"].part(1, -1) + 1).expand(1, count)
            fed["columns"] = g.Concat(state["columns"], columns, axis=1)
            if (
                self.stack.skipped_id is not None
            ):  # transformers skips that id within a prompt, but counts it in a cache
                fed["positions"] = columns
        return fed

    def _itself(self, batch: Value, count: Value) -> Value:
        """The (batch, count, count) bias under which each of some tokens sees only itself."""
        order = self.g.count_to(count)
        return self.blocks.hiding(order.equals(order.unsqueeze(1))).expand(batch, 1, 1)

    def _embed(self, state: State) -> Value:
        tokens, positions = state["tokens"].reshape(-1), state["positions"].reshape(-1)
        if (skipped := self.stack.skipped_id) is not None:
            positions = self.g.Where(tokens.equals(skipped), skipped, positions + (skipped + 1))
        return self.blocks.embed(self.stack, tokens, positions)

    def _with_predicting_stream(self, x: Value, state: State) -> tuple[Value, State]:
        """ProphetNet's logits come from a second query for each beam, which stands where the next token will.

        It sees what its beam sees, and itself. The model has more such streams, but only training reads those.
        """
        g, blocks, stack, bias = self.g, self.blocks, self.stack, state["bias"]
        assert stack.stream_embeddings is not None
        batch, count, ahead = bias.size(0), bias.size(1), state["positions"] + 1
        stream = blocks.positioned(stack, g.weight(stack.stream_embeddings[-1], blocks.dtype), ahead.reshape(-1))
        x = g.Concat(*(part.reshape(batch, count, -1) for part in (x, stream)), axis=1)
        unseen = blocks.real(blocks.hidden).expand(batch, count, count)
        return g.Flatten(x, axis=2), state | {
            "positions": g.Concat(state["positions"], ahead, axis=1),
            "columns": g.Concat(state["columns"], ahead, axis=1),
            "bias": g.Concat(*(g.Concat(bias, own, axis=2) for own in (unseen, self._itself(batch, count))), axis=1),
        }

    def _cross_attention(self, mask: Value | None, queries: Value) -> Mix:
        if mask and self.g.is_for_cuda:
            return with_bias(self.blocks, self.stack, mask.expand(1, 1, queries, 1), keys_are_padded=True)
        return lambda *parts: self.blocks.attention(self.stack, *parts, key_mask=mask)[0]

    def _self_attention(self, state: State, rows: Value, cache: State) -> Attend:
        """Where a group of query heads shares a key head, each member of the group is one more row of queries."""
        g, blocks, stack = self.g, self.blocks, self.stack
        group, distances = stack.heads // stack.key_heads, None
        if self._needs_distances:
            columns = g.Gather(state["columns"], 0)
            distances = columns - columns.part(0, 0 - state["bias"].size(1)).unsqueeze(1)  # (fed, slots + fed)
        windows = dict.fromkeys(layer.window for layer in stack.layers)
        biases = {window: self._bias(state["bias"], distances, window) for window in windows}
        buckets = None
        if distances and stack.paths.distance_projection:
            buckets = projected_buckets(blocks, stack, distances, state["bias"].size(0))
        mixes = {} if buckets else {window: self._over_cache(bias) for window, bias in biases.items()}
        rotate = blocks.rotations(stack, state["positions"])

        def mix_of(layer: Layer, x: Value) -> Callable[..., list[Value]]:
            if not (buckets and layer.distance_projection):
                return mixes[layer.window]
            own = projected_bias(blocks, stack, layer.distance_projection, x, buckets)
            return self._over_cache(biases[layer.window] + own)

        def attend(index: int, block: Attention, x: Value) -> Value:
            layer, names = stack.layers[index], (f"key_{index}", f"value_{index}")
            query, output, order = _regrouped(block, group, stack.head_width)
            parts = (query, block.query_norm), (block.key, block.key_norm), (block.value, None)
            q, k, v = (blocks.project(stack, x, *part, rows) for part in parts)
            q, k = rotate(layer, q, k)
            q = q.reshape(0, -1, stack.key_heads * stack.head_width) if group > 1 else q
            mixed, *grown = mix_of(layer, x)(q, k, v, state[names[0]], state[names[1]])
            cache.update(zip(names, grown, strict=True))
            return blocks.linear(mixed.reshape(-1, stack.heads * stack.head_width), output, order=order)

        return attend

    def _bias(self, ancestry: Value, distances: Value | None, window: int | None) -> Value:
        """(batch, heads or 1, fed × group, slots + fed), for the layers with one window."""
        blocks, stack = self.blocks, self.stack
        if distances and window is not None:
            ancestry = blocks.hiding(is_seen(distances, True, window), ancestry)
        if (group := stack.heads // stack.key_heads) > 1:
            return self.g.Tile(ancestry, [1, 1, group]).reshape(0, 1, -1, ancestry.size(2))
        if distances and stack.distance_bias is not None:
            return ancestry.unsqueeze(1) + blocks.distance_bias(stack.distance_bias, distances)
        return ancestry.unsqueeze(1)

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
        mix = partial(blocks.attention, stack, key_mask=every_key, bias=bias, heads=stack.key_heads)

        def on_cpu(q: Value, k: Value, v: Value, keys: Value, values: Value) -> list[Value]:
            if stack.heads == stack.key_heads:  # the operator grows a cache only by as many rows as there are queries
                return mix(q, k, v, past=(keys, values))
            keys, values = (g.Concat(old, blocks.by_head(stack, new), axis=2) for old, new in ((keys, k), (values, v)))
            return [mix(q, keys, values)[0], keys, values]

        return on_cpu


def _regrouped(block: Attention, group: int, head: int) -> tuple[Dense, Dense, Tensor | None]:
    """The query and output projections, with their heads ordered by place in the group, and then by key head."""
    if group == 1:
        return block.query, block.output, None
    order = torch.arange(len(block.query.weight)).view(-1, group, head).transpose(0, 1).flatten()
    weight, bias, module = block.query
    query = Dense(weight[order], None if bias is None else bias[order], module)
    return query, block.output._replace(weight=block.output.weight[:, order]), order
