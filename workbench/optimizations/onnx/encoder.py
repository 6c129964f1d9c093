"""A text encoder and its head as a graph. Only attention sees the padding: all else runs on packed tokens."""

import numpy as np
from torch import nn
from transformers import PreTrainedModel

from workbench.models import tasks
from workbench.models.parts import Attention, encoder_of, head_of
from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.graph import FLOAT, INT32, INT64, Graph, Value

ROWS = ("batch", "length")


def encoder_graph(model: PreTrainedModel, precision: str, every_layer: bool = False) -> Graph:
    """With `every_layer`, the outputs are instead the hidden states after the embeddings and each layer."""
    g, stack, head, task = Graph(), encoder_of(model), head_of(model), tasks.task_of(model)
    blocks = Blocks(g, precision)
    assert stack.words and stack.embedding_norm
    ids = g.input("input_ids", INT64, ROWS)
    real = ~g.input("attention_mask", INT64, ROWS).equals(0)
    columns = g.count_to(ids.size(1)).expand(g.Shape(ids))

    # The first position is kept even if it is padding: no key looks at it, but poolers read it.
    kept = (real | columns.equals(0)).reshape(-1)
    places = g.NonZero(kept).reshape(-1)  # (tokens,): where each packed token came from
    sources = (g.CumSum(kept.to(INT64), 0) - 1).reshape(g.Shape(ids))  # (batch, length): the reverse

    def packed(values: Value) -> Value:
        return g.Gather(values.reshape(-1), places)

    def padded(x: Value) -> Value:
        """(batch, length, width), zero at padded positions."""
        zero_first = g.Pad(x, [1, 0, 0, 0])
        return g.Gather(zero_first, (sources + 1) * real.to(INT64))

    positions = columns
    if stack.skipped_id is not None:
        counted = (~ids.equals(stack.skipped_id)).to(INT64)
        positions = g.CumSum(counted, 1) * counted + stack.skipped_id
    x = blocks.lookup(stack.words, packed(ids))
    if stack.token_types:
        zeros = lambda: g.constant(np.int64(0)).expand(g.Shape(ids))  # noqa: E731
        x += blocks.lookup(stack.token_types, packed(g.optional_input("token_type_ids", INT64, ROWS, zeros)))
    x = blocks.norm(x + blocks.lookup(stack.positions, packed(positions)), stack.embedding_norm)

    key_mask = real.to(INT32)

    def attend(_: int, block: Attention, x: Value) -> Value:
        q, k, v = (g.Gather(blocks.linear(x, part), sources) for part in (block.query, block.key, block.value))
        mixed = blocks.attention(stack.heads, q, k, v, key_mask=key_mask)[0]
        return g.Gather(mixed.reshape(-1, stack.width), places)

    states = [x, *blocks.layers(stack, x, attend)]
    if every_layer:
        for index, state in enumerate(states):
            g.output(f"hidden_state_{index}", padded(state.to(FLOAT)), FLOAT, (*ROWS, stack.width))
        return g
    if task is tasks.FEATURES:
        g.output("last_hidden_state", padded(states[-1].to(FLOAT)), FLOAT, (*ROWS, stack.width))
    if head is None:
        return g

    width = [step.out_features for step in head.steps if isinstance(step, nn.Linear)][-1]
    if head.first_token:
        pooled = blocks.head(head, g.Gather(states[-1], g.Gather(sources, 0, axis=1)))
        g.output("pooler_output" if task is tasks.FEATURES else "logits", pooled, FLOAT, ("batch", width))
    elif task is tasks.ANSWER:
        logits = padded(blocks.head(head, states[-1]))
        for index, name in enumerate(("start_logits", "end_logits")):
            g.output(name, g.Gather(logits, index, axis=2), FLOAT, ROWS)
    else:
        g.output("logits", padded(blocks.head(head, states[-1])), FLOAT, (*ROWS, width))
    return g
