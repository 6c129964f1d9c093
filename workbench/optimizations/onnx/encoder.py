"""A text encoder as a graph. Only attention, on short rows or on a GPU, sees the padding."""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel

from workbench.models.anatomy.lowering import encoder_of
from workbench.models.pooling import Pooling
from workbench.optimizations.onnx.attention import over_rows
from workbench.optimizations.onnx.blocks import Blocks, Heads, Translations, graph_backend
from workbench.optimizations.onnx.folding import Rescale, fold_smoothing
from workbench.optimizations.onnx.graph import FLOAT, INT64, Graph, Value
from workbench.optimizations.onnx.int8 import join_projections
from workbench.optimizations.onnx.pooling import add_embedding
from workbench.optimizations.onnx.rows import PackedRows
from workbench.optimizations.quantization import Plan
from workbench.runtime import ops
from workbench.runtime.ops import HIDDEN, Attention, OperatorList, of_kind
from workbench.tasks import task_of

_KINDS = {Attention, ops.HeadNorm, ops.Rotary, ops.Neighbours, ops.Pool}
_OPTIONS = "first skipped_id clamps frequencies limit scale causal window bias relative fills_cache"
ENCODER = graph_backend(_KINDS, f"{_OPTIONS} types")
GENERATORS_ENCODER = graph_backend(_KINDS, _OPTIONS)  # a generator's file has no input for token types
ROWS = ("batch", "length")


def encode_text(
    blocks: Blocks, stack: OperatorList, rows: PackedRows, types: Value | None = None, every_layer: bool = False
) -> list[Value]:
    """The packed hidden states, for a list that `blocks` has prepared: the last, or the embeddings and each layer's."""
    g, positions = blocks.g, rows.columns
    if (table := stack.find(ops.Positions)) and table.skipped_id is not None:
        positions = ops.positions_after(table.skipped_id, (~rows.ids.equals(table.skipped_id)).to(INT64))
    positions = rows.pack_ids(positions)
    heads, by_window = Heads(blocks, positions.unsqueeze(0)), {op.window: op for op in of_kind(Attention, stack)}
    mixes = {window: over_rows(blocks, op, rows) for window, op in by_window.items()}

    def attend(op: Attention, *parts: Value) -> Value:
        q, k, v = (g.Squeeze(x, [0]) if x in heads.in_rows else x for x in parts)
        if (group := op.heads // op.key_heads) > 1:  # each query head gets its own copy of its key head
            k, v = (g.Flatten(x.reshape(0, -1, 1, op.head_width).expand(1, 1, group, 1), axis=1) for x in (k, v))
        return mixes[op.window](q, k, v, op.relative)

    def neighbours(_: ops.Neighbours, x: Value) -> Value:
        padded, length = g.Pad(rows.spread_with_zeros(x), [0, 1, 0, 0, 1, 0]), rows.ids.size(1)
        return g.Concat(*(rows.pack(padded.part(1, start, length + start)) for start in range(3)), axis=1)

    ids = {ops.TOKENS: rows.pack_ids(rows.ids), ops.TYPES: types and rows.pack_ids(types), ops.POSITIONS: positions}
    x = blocks.run(stack.embeddings, ids)
    own: Translations = {Attention: attend, ops.Neighbours: neighbours, Rescale: lambda op, x: x * op.factors.numpy()}
    stack = stack.map_layers(join_projections)
    if not (every_layer or stack.after_first_layer):
        stack = replace(stack, layers=fold_smoothing(stack.layers))
    states = [x, *blocks.layers(stack, x, {**own, **heads.translations})]
    return states if every_layer else states[-1:]


def encoder_graph(
    model: PreTrainedModel,
    precision: str,
    plan: Plan | None,
    pooling: Pooling | None,
    every_layer: bool = False,
    device: str = "cpu",
) -> Graph:
    """The model with its head. With `every_layer`, the outputs are its hidden states instead."""
    blocks, task, types = Blocks(g := Graph(device), precision, plan), task_of(model), None
    stack = blocks.prepared(encoder_of(model))
    ids, mask = (g.input(name, INT64, ROWS) for name in ("input_ids", "attention_mask"))
    if (rotary := stack.find(ops.Rotary)) and rotary.limit:
        ids = ids.unless(ids.size(1) - rotary.limit, f"this file takes a length of {rotary.limit} at most")
    pool = stack.find(ops.Pool)
    rows = PackedRows(ids, mask, keeps_first=bool(pool and pool.modes == ("first",)))
    if of_kind(ops.Embedding, stack)[0].types is not None:
        types = g.optional_input("token_type_ids", INT64, ROWS, lambda: rows.ids * 0)
    states = encode_text(blocks, stack, rows, types, every_layer)

    shown = {f"hidden_state_{index}": state for index, state in enumerate(states)} if every_layer else {}
    for name, state in (shown or ({"last_hidden_state": states[-1]} if not task.has_head else {})).items():
        hidden = rows.spread_with_zeros(state.to(FLOAT))
        g.output(name, hidden, FLOAT, (*ROWS, stack.width))
        if pooling and not every_layer:
            add_embedding(pooling.operators, hidden, rows.real, stack.width)
    if every_layer or not stack.head:
        return g
    logits = blocks.run(stack.head, {HIDDEN: states[-1]}, {ops.Pool: partial(_pool, blocks, rows)})
    if pool:
        g.output("logits" if task.has_head else "pooler_output", logits, FLOAT, ("batch", stack.outputs))
        return g
    logits = rows.spread_with_zeros(logits)
    if task.outputs[1:]:
        for index, name in enumerate(task.outputs):
            g.output(name, g.Gather(logits, index, axis=2), FLOAT, ROWS)
    else:
        g.output("logits", logits, FLOAT, (*ROWS, stack.outputs))
    return g


def _pool(blocks: Blocks, rows: PackedRows, op: ops.Pool, x: Value) -> Value:
    if op.modes == ("mean",):
        return rows.means(x) if op.wide else rows.means(x).to(blocks.kind)
    return rows.firsts(x) if op.modes == ("first",) else rows.lasts(x, op.padding_id)
