"""A text encoder as a graph. Only attention, on short rows or on a GPU, sees the padding."""

from transformers import PreTrainedModel

from workbench.models.parts import Attention, Stack, encoder_of, head_of
from workbench.models.sentences import Pooling
from workbench.optimizations.onnx.attention import over_rows
from workbench.optimizations.onnx.blocks import BLOCK_FEATURES, Blocks
from workbench.optimizations.onnx.graph import FLOAT, INT64, Graph, Value
from workbench.optimizations.onnx.pooling import add_embedding
from workbench.optimizations.onnx.rows import Rows
from workbench.optimizations.quantization import Plan
from workbench.tasks import task_of

TEXT_FEATURES = BLOCK_FEATURES | {"positions_skip_padding", "relative_bias"}
ROWS = ("batch", "length")


def encode_text(blocks: Blocks, stack: Stack, rows: Rows, types: Value | None = None) -> list[Value]:
    """The packed hidden states after the embeddings and after each layer."""
    g, positions, bias = blocks.g, rows.columns, None
    if stack.skipped_id is not None:
        counted = (~rows.ids.equals(stack.skipped_id)).to(INT64)
        positions = g.CumSum(counted, 1) * counted + stack.skipped_id
    if stack.distance_bias is not None:
        order = g.count_to(rows.ids.size(1))
        bias = blocks.distance_bias(stack.distance_bias, order, order)

    mix = over_rows(blocks, stack, rows, bias)

    def attend(_: int, block: Attention, x: Value) -> Value:
        q, k, v = (blocks.linear(x, part) for part in (block.query, block.key, block.value))
        return blocks.linear(mix(q, k, v), block.output)

    x = blocks.embed(stack, rows.pack_ids(rows.ids), rows.pack_ids(positions), types and rows.pack_ids(types))
    return [x, *blocks.layers(stack, x, attend)]


def encoder_graph(
    model: PreTrainedModel,
    precision: str,
    plan: Plan | None,
    pooling: Pooling | None,
    every_layer: bool = False,
    device: str = "cpu",
) -> Graph:
    """The model with its head. With `every_layer`, the outputs are its hidden states instead."""
    g, stack, head, task = Graph(device), encoder_of(model), head_of(model), task_of(model)
    blocks, types = Blocks(g, precision, plan), None
    rows = Rows(g.input("input_ids", INT64, ROWS), g.input("attention_mask", INT64, ROWS))
    if stack.token_types is not None:
        types = g.optional_input("token_type_ids", INT64, ROWS, lambda: rows.ids * 0)
    states = encode_text(blocks, stack, rows, types)

    shown = {f"hidden_state_{index}": state for index, state in enumerate(states)} if every_layer else {}
    for name, state in (shown or ({"last_hidden_state": states[-1]} if not task.has_head else {})).items():
        hidden = rows.spread_with_zeros(state.to(FLOAT))
        g.output(name, hidden, FLOAT, (*ROWS, stack.width))
        if pooling and not every_layer:
            add_embedding(pooling, hidden, rows.real, stack.width)
    if head is None or every_layer:
        return g
    if head.first_token:
        pooled = blocks.head(stack, head, rows.firsts(states[-1]))
        g.output("logits" if task.has_head else "pooler_output", pooled, FLOAT, ("batch", head.width))
        return g
    logits = rows.spread_with_zeros(blocks.head(stack, head, states[-1]))
    if task.outputs[1:]:
        for index, name in enumerate(task.outputs):
            g.output(name, g.Gather(logits, index, axis=2), FLOAT, ROWS)
    else:
        g.output("logits", logits, FLOAT, (*ROWS, head.width))
    return g
