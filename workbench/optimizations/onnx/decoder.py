"""One step of a decoder, for any number of beams, over a cache that is never reordered.

All the beams of an input share one cache, which only grows: each step appends a key for each beam. A beam is a row of
queries, and a row of attention bias hides every key that is not its ancestor. So choosing beams moves rows of that
bias, never keys, and the prompt and the encoder's keys are held once for each input.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from workbench.models.anatomy.lowering import decoder_of
from workbench.optimizations.onnx.attention import Mix, is_seen, padded, with_bias
from workbench.optimizations.onnx.blocks import Blocks, Heads, graph_backend
from workbench.optimizations.onnx.distances import projected_bias, projected_buckets
from workbench.optimizations.onnx.graph import INT32, INT64, Value
from workbench.runtime import ops
from workbench.runtime.ops import HIDDEN, POSITIONS, Attention, of_kind
from workbench.runtime.ops.passes import rearrange

DECODER = graph_backend(
    {Attention, ops.HeadNorm, ops.Rotary, ops.PredictingStream},
    "first skipped_id clamps frequencies limit scale causal window bias across buckets",
)
State = dict[str, Value]  # every value has the batch as its first axis


class Decoder:
    def __init__(self, blocks: Blocks, model: PreTrainedModel) -> None:
        stack = blocks.prepared(decoder_of(model)).map_layers(_regrouped)
        self.blocks, self.g, self.stack, self.vocabulary = blocks, blocks.g, stack, stack.outputs
        self.stream, positions = stack.find(ops.PredictingStream), stack.find(ops.Positions)
        self._embeddings = tuple(op for op in stack.embeddings if op is not self.stream)
        self._skipped_id = positions.skipped_id if positions else None
        # Layers with the same window attend in the same way.
        self._by_window = {op.window: op for op in of_kind(Attention, stack) if not op.across}
        self._across = next((op for op in of_kind(Attention, stack) if op.across), None)
        self._needs_distances = any(op.by_distance or op.buckets is not None for op in self._by_window.values())
        self._needs_columns = self._needs_distances or self._skipped_id is not None

    def memory(self, encoded: Value, to_rows: Callable[[Value], Value], real: Value | None = None) -> State:
        """The keys and values of cross-attention, from the encoder's tokens.

        `to_rows` gives (batch, length, width). `real` is false at their padding, if they have any.
        """
        assert self._across
        memory, needs_bias = {}, real and self.g.is_for_cuda
        if real:
            memory["memory_mask"] = self.blocks.hiding(real.unsqueeze(1, 2)) if needs_bias else real.to(INT32)
        self.blocks.run(self.stack.memory, buffers := {ops.ENCODED: encoded})
        for op in of_kind(ops.Linear, self.stack.memory):
            x = to_rows(buffers[op.output])
            memory[op.output] = self.blocks.by_head(self._across, padded(x, x.size(1)) if needs_bias else x)
        return memory

    def start(self, prompt: Value, mask: Value | None = None) -> State:
        """The state that feeds a (batch, length) prompt. `mask` is true at its real tokens.

        The cache starts with one hidden slot, since attention kernels treat an empty cache as a case of its own.
        """
        g, blocks, op, batch, length = self.g, self.blocks, self.stack.attention, prompt.size(0), prompt.size(1)
        order = g.count_to(length)
        sees, positions = (order <= order.unsqueeze(1)).expand(batch, length, length), order.expand(batch, length)
        # Of each slot of the cache, and then of each token fed. Every row has the same.
        columns = {"columns": g.Max(g.count_to(length + 1) - 1, 0).expand(batch, 1)} if self._needs_columns else {}
        if self._skipped_id is not None:
            assert not mask  # only encoder-decoders count so, and their prompts have no padding
            positions = ops.positions_after(self._skipped_id, (~prompt.equals(self._skipped_id)).to(INT64))
        if mask:
            sees &= mask.unsqueeze(1)
            positions = (g.CumSum(mask.to(INT64), 1) - 1) * mask.to(INT64)
        slot = (1, op.key_heads * op.head_width) if g.is_for_cuda else (op.key_heads, 1, op.head_width)
        bias, empty = blocks.hiding(sees), blocks.real(0).expand(batch, *slot)
        return {
            "tokens": prompt,
            "positions": positions,
            "bias": g.Pad(bias, [0, 0, 1, 0, 0, 0], blocks.real(blocks.hidden)),  # (batch, fed, slots + fed)
            **columns,
            **{f"{name}_{index}": empty for index in range(len(self.stack.layers)) for name in ("key", "value")},
        }

    def run(self, state: State, memory: State, beams: Value) -> tuple[Value, State]:
        """Float32 logits (batch, beams, vocabulary) for the last `beams` tokens fed, and the grown cache."""
        g, blocks, stack, cache, fed = self.g, self.blocks, self.stack, State(), state["tokens"].size(1)
        tokens, positions = (state[name].reshape(-1) for name in ("tokens", "positions"))
        x = blocks.run(self._embeddings, {ops.TOKENS: tokens, ops.TYPES: None, POSITIONS: positions})
        if self.stream:
            x, state = self._with_predicting_stream(self.stream, x, state)
        heads = Heads(blocks, state["positions"])
        over_cache = self._self_attention(state, heads, cache)
        across = self._across and self._cross_attention(self._across, memory.get("memory_mask"), state["positions"])

        def attend(op: Attention, q: Value, *others: Value) -> Value:
            if op.across and across:
                return g.Flatten(across(heads.as_rows(q), *others), axis=2)
            return over_cache(op, q, *others)

        *_, x = blocks.layers(stack, x, {**heads.translations, Attention: attend}, **memory)
        if self.stream:  # no later token sees that stream
            cache = {name: grown.part(1 if g.is_for_cuda else 2, 0, 0 - fed) for name, grown in cache.items()}
        x = g.Flatten(heads.as_rows(x).part(1, 0 - beams), axis=2)
        return blocks.run(stack.head, {HIDDEN: x}).reshape(-1, beams, self.vocabulary), cache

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
            if (skipped := self._skipped_id) is not None:  # transformers counts that id once it is in the cache
                fed["positions"] = g.Where(tokens.equals(skipped), skipped, columns + (skipped + 1))
        return fed

    def _itself(self, batch: Value, count: Value) -> Value:
        """The (batch, count, count) bias under which each of some tokens sees only itself."""
        order = self.g.count_to(count)
        return self.blocks.hiding(order.equals(order.unsqueeze(1))).expand(batch, 1, 1)

    def _with_predicting_stream(self, op: ops.PredictingStream, x: Value, state: State) -> tuple[Value, State]:
        """Each beam's second query sees what its beam sees, and itself."""
        g, blocks, bias = self.g, self.blocks, state["bias"]
        batch, count, ahead = bias.size(0), bias.size(1), state["positions"] + 1
        stream = blocks.run(self._embeddings[1:], {HIDDEN: blocks.weight(op.embedding), POSITIONS: ahead.reshape(-1)})
        x = g.Concat(*(part.reshape(batch, count, -1) for part in (x, stream)), axis=1)
        unseen = blocks.real(blocks.hidden).expand(batch, count, count)
        return g.Flatten(x, axis=2), state | {
            "positions": g.Concat(state["positions"], ahead, axis=1),
            "columns": g.Concat(state["columns"], ahead, axis=1),
            "bias": g.Concat(*(g.Concat(bias, own, axis=2) for own in (unseen, self._itself(batch, count))), axis=1),
        }

    def _cross_attention(self, op: Attention, mask: Value | None, positions: Value) -> Mix:
        if mask and self.g.is_for_cuda:
            return with_bias(self.blocks, op, mask.expand(1, 1, positions.size(1), 1), keys_are_padded=True)
        return lambda *parts: self.blocks.attention(op, *parts, key_mask=mask)[0]

    def _self_attention(self, state: State, heads: Heads, cache: State) -> Callable[..., Value]:
        """Where a group of query heads shares a key head, each member of the group is one more row of queries."""
        distances, buckets, first = None, None, self.stack.attention
        if self._needs_distances:
            columns = self.g.Gather(state["columns"], 0)
            distances = columns - columns.part(0, 0 - state["bias"].size(1)).unsqueeze(1)  # (fed, slots + fed)
        biases = {window: self._bias(op, state["bias"], distances) for window, op in self._by_window.items()}
        if distances and first.buckets is not None:
            buckets = projected_buckets(self.blocks, first, distances, state["bias"].size(0))
        mixes = {} if buckets else {window: self._over_cache(first, bias) for window, bias in biases.items()}

        def attend(op: Attention, *inputs: Value) -> Value:
            q, k, v = map(heads.as_rows, inputs[:3])
            q = q.reshape(0, -1, op.key_heads * op.head_width) if op.heads > op.key_heads else q
            own_bias = buckets and biases[op.window] + projected_bias(op, inputs[3], buckets)
            mix = self._over_cache(op, own_bias) if own_bias else mixes[op.window]
            names = [f"{name}_{len(cache) // 2}" for name in ("key", "value")]  # each earlier layer added two
            mixed, *grown = mix(q, k, v, *(state[name] for name in names))
            cache.update(zip(names, grown, strict=True))
            return mixed.reshape(-1, op.heads * op.head_width)

        return attend

    def _bias(self, op: Attention, ancestry: Value, distances: Value | None) -> Value:
        """(batch, heads or 1, fed × group, slots + fed), for the layers with one window."""
        if distances and op.window is not None:
            ancestry = self.blocks.hiding(is_seen(distances, True, op.window), ancestry)
        if (group := op.heads // op.key_heads) > 1:
            return self.g.Tile(ancestry, [1, 1, group]).reshape(0, 1, -1, ancestry.size(2))
        if distances and op.bias is not None:
            return ancestry.unsqueeze(1) + self.blocks.distance_bias(op.bias, distances)
        return ancestry.unsqueeze(1)

    def _over_cache(self, op: Attention, bias: Value) -> Callable[..., list[Value]]:
        """From the new queries, keys and values, and the cached keys and values, to the result and the grown cache."""
        g, blocks = self.g, self.blocks
        if g.is_for_cuda:
            fused = with_bias(blocks, op, bias)

            def on_cuda(q: Value, k: Value, v: Value, *past: Value) -> list[Value]:
                keys, values = (g.Concat(old, new, axis=1) for old, new in zip(past, (k, v), strict=True))
                return [fused(q, keys, values), keys, values]

            return on_cuda

        # Should this file be opened on CUDA, a mask that hides nothing keeps it off the kernel that would refuse it.
        every_key = g.constant(np.ones((), np.int32)).expand(bias.size(0), bias.size(3))
        mix = partial(blocks.attention, op, key_mask=every_key, bias=bias, heads=op.key_heads)

        def on_cpu(q: Value, k: Value, v: Value, keys: Value, values: Value) -> list[Value]:
            if op.heads == op.key_heads:  # the operator grows a cache only by as many rows as there are queries
                return mix(q, k, v, past=(keys, values))
            keys, values = (g.Concat(old, blocks.by_head(op, new), axis=2) for old, new in ((keys, k), (values, v)))
            return [mix(q, keys, values)[0], keys, values]

        return on_cpu


def _regrouped(layer: ops.Operators) -> Iterable[ops.Operator]:
    """With the query's heads ordered by their place in the group, and then by their key head."""
    op = of_kind(Attention, layer)[0]

    def regroup(channels: Tensor) -> Tensor:
        return channels.unflatten(0, (op.key_heads, -1, op.head_width)).transpose(0, 1).flatten(0, 2)

    return layer if op.heads == op.key_heads else rearrange(layer, {ops.QUERY: regroup, ops.CONTEXT: regroup})
