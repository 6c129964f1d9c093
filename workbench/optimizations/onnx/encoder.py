"""A text encoder as a graph. Only attention, on short rows or on a GPU, sees the padding."""

from functools import partial

from transformers import PreTrainedModel

from workbench.models.parts import Attention, Head, SideConvolution, Stack, encoder_of, head_of
from workbench.models.sentences import Pooling
from workbench.optimizations.onnx.attention import over_rows
from workbench.optimizations.onnx.blocks import ATTENTION_FEATURES, BLOCK_FEATURES, Blocks
from workbench.optimizations.onnx.graph import FLOAT, INT64, Graph, Value
from workbench.optimizations.onnx.pooling import add_embedding
from workbench.optimizations.onnx.rows import Rows
from workbench.optimizations.quantization import Plan
from workbench.tasks import task_of

TEXT_FEATURES = BLOCK_FEATURES | ATTENTION_FEATURES | {"relative_embeddings", "side_convolution", "fills_cache"}
ROWS = ("batch", "length")


def encode_text(blocks: Blocks, stack: Stack, rows: Rows, types: Value | None = None) -> list[Value]:
    """The packed hidden states after the embeddings and after each layer."""
    g, positions = blocks.g, rows.columns
    if stack.skipped_id is not None:
        counted = (~rows.ids.equals(stack.skipped_id)).to(INT64)
        positions = g.CumSum(counted, 1) * counted + stack.skipped_id
    positions, group = rows.pack_ids(positions), stack.heads // stack.key_heads
    rotate = blocks.rotations(stack, positions.unsqueeze(0))
    windows = dict.fromkeys(layer.window for layer in stack.layers)
    mixes = {window: over_rows(blocks, stack, rows, window) for window in windows}

    def for_each_query_head(x: Value) -> Value:
        return g.Flatten(x.reshape(0, -1, 1, stack.head_width).expand(1, 1, group, 1), axis=1) if group > 1 else x

    def attend(index: int, block: Attention, x: Value) -> Value:
        layer = stack.layers[index]
        if layer.rotary or block.query_norm:
            parts, one_row = ((block.query, block.query_norm), (block.key, block.key_norm)), g.sizes(1, x.size(0), -1)
            turned = rotate(layer, *(blocks.project(stack, x, *part, one_row) for part in parts))
            q, k = (g.Squeeze(part, [0]) for part in turned)
        else:
            q, k = blocks.linear(x, block.query), blocks.linear(x, block.key)
        k, v = for_each_query_head(k), for_each_query_head(blocks.linear(x, block.value))
        return blocks.linear(mixes[layer.window](q, k, v, layer.relative), block.output)

    x = blocks.embed(stack, rows.pack_ids(rows.ids), positions, types and rows.pack_ids(types))
    side = stack.side_convolution
    return [x, *blocks.layers(stack, x, attend, after_first=side and partial(_convolved, blocks, side, rows, x))]


def _convolved(blocks: Blocks, side: SideConvolution, rows: Rows, embeddings: Value, output: Value) -> Value:
    g, length = blocks.g, rows.ids.size(1)
    padded = g.Pad(rows.spread_with_zeros(embeddings), [0, 1, 0, 0, 1, 0])
    neighbours = g.Concat(*(rows.pack(padded.part(1, start, length + start)) for start in range(3)), axis=1)
    return blocks.norm(output + blocks.activate(blocks.linear(neighbours, side.dense), side.activation), side.norm)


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
    ids, mask = (g.input(name, INT64, ROWS) for name in ("input_ids", "attention_mask"))
    if limit := stack.paths.rotary_limit:
        ids = ids.unless(ids.size(1) - limit, f"this file takes a length of {limit} at most")
    rows = Rows(ids, mask, keeps_first=bool(head and head.first_token))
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
    if head.pooling:
        pooled = _pooled(blocks, stack, head, rows, states[-1], model.config.pad_token_id)
        g.output("logits" if task.has_head else "pooler_output", pooled, FLOAT, ("batch", head.width))
        return g
    logits = rows.spread_with_zeros(blocks.head(stack, head, states[-1]))
    if task.outputs[1:]:
        for index, name in enumerate(task.outputs):
            g.output(name, g.Gather(logits, index, axis=2), FLOAT, ROWS)
    else:
        g.output("logits", logits, FLOAT, (*ROWS, head.width))
    return g


def _pooled(blocks: Blocks, stack: Stack, head: Head, rows: Rows, x: Value, pad_token: int | None) -> Value:
    if head.pooling == "late":
        return rows.means(blocks.head(stack, head, x))
    if head.pooling == "mean":
        return blocks.head(stack, head, rows.means(x).to(blocks.kind))
    return blocks.head(stack, head, rows.firsts(x) if head.first_token else rows.lasts(x, pad_token))
