"""One step of a decoder, for any number of beams, over a cache that is never reordered.

All the beams of an input share one cache, which only grows: each step appends a key for each beam. A beam is a row of
queries, and a row of attention bias hides every key that is not its ancestor. So choosing beams moves rows of that
bias, never keys, and the prompt and the encoder's keys are held once for each input.
"""

from transformers import PreTrainedModel

from workbench.models.parts import Attention, decoder_of, head_of
from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.graph import Value

State = dict[str, Value]  # every value has the batch as its first axis


class Decoder:
    def __init__(self, blocks: Blocks, model: PreTrainedModel) -> None:
        self.blocks, self.g, self.stack = blocks, blocks.g, decoder_of(model)
        head = head_of(model)
        assert head
        self._head, self.vocabulary = head, model.config.vocab_size

    def memory(self, encoded: Value) -> State:
        """The keys and values of cross-attention, (batch, heads, length, head), from (batch, length, width)."""
        memory, tokens = {}, self.g.Flatten(encoded, axis=2)
        for index, layer in enumerate(self.stack.layers):
            assert layer.cross_attention
            for name, part in (("key", layer.cross_attention.key), ("value", layer.cross_attention.value)):
                split = self.blocks.linear(tokens, part).reshape(encoded.size(0), encoded.size(1), self.stack.heads, -1)
                memory[f"memory_{name}_{index}"] = self.g.Transpose(split, perm=[0, 2, 1, 3])
        return memory

    def start(self, prompt: Value) -> State:
        """The state that feeds a (batch, length) prompt.

        The cache starts with one hidden slot, since attention kernels treat an empty cache as a case of its own.
        """
        g, blocks, batch, length = self.g, self.blocks, prompt.size(0), prompt.size(1)
        places = g.count_to(length)
        sees = (places <= places.unsqueeze(1)).expand(batch, length, length)
        bias = g.Where(sees, blocks.real(0), blocks.real(blocks.hidden))
        empty = blocks.real(0).expand(batch, self.stack.heads, 1, self.stack.width // self.stack.heads)
        return {
            "tokens": prompt,
            "positions": places.expand(batch, length),
            "bias": g.Pad(bias, [0, 0, 1, 0, 0, 0], blocks.real(blocks.hidden)),  # (batch, fed, slots + fed)
            **{f"{name}_{index}": empty for index in range(len(self.stack.layers)) for name in ("key", "value")},
        }

    def run(self, state: State, memory: State, beams: Value) -> tuple[Value, State]:
        """Float32 logits (batch, beams, vocabulary) for the last `beams` tokens fed, and the grown cache."""
        g, blocks, stack = self.g, self.blocks, self.stack
        assert stack.words
        rows = g.sizes(g.Shape(state["tokens"]), -1)
        bias, cache = state["bias"].unsqueeze(1), State()

        def attend(index: int, block: Attention, x: Value) -> Value:
            names = f"key_{index}", f"value_{index}"
            q, k, v = (blocks.linear(x, part).reshape(rows) for part in (block.query, block.key, block.value))
            mixed, *grown = blocks.attention(stack.heads, q, k, v, bias=bias, past=(state[names[0]], state[names[1]]))
            cache.update(zip(names, grown, strict=True))
            return g.Flatten(mixed, axis=2)

        def attend_across(index: int, block: Attention, x: Value) -> Value:
            q = blocks.linear(x, block.query).reshape(rows)
            mixed = blocks.attention(stack.heads, q, memory[f"memory_key_{index}"], memory[f"memory_value_{index}"])
            return g.Flatten(mixed[0], axis=2)

        x = blocks.lookup(stack.words, state["tokens"]) + blocks.lookup(stack.positions, state["positions"])
        *_, x = blocks.layers(stack, g.Flatten(x, axis=2), attend, attend_across)
        x = g.Flatten(x.reshape(rows).part(1, 0 - beams), axis=2)
        return blocks.head(self._head, x).reshape(-1, beams, self.vocabulary), cache

    def follow(self, state: State, beams: Value, parents: Value, tokens: Value) -> State:
        """What to feed next: (batch, new beams) tokens, each continuing one of the last `beams` tokens fed."""
        g, blocks, count = self.g, self.blocks, tokens.size(1)
        ancestry = g.GatherND(state["bias"].part(1, 0 - beams), parents.unsqueeze(2), batch_dims=1)
        order = g.count_to(count)
        itself = g.Where(order.equals(order.unsqueeze(1)), blocks.real(0), blocks.real(blocks.hidden))
        return {
            "tokens": tokens,
            "positions": (state["positions"].part(1, -1) + 1).expand(1, count),
            "bias": g.Concat(ancestry, itself.expand(tokens.size(0), 1, 1), axis=2),
        }
