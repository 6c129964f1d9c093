"""Attention biases that depend on a query's or a key's own values, and on the distance between the two."""

import torch

from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.graph import Value
from workbench.runtime.ops import Attention, RelativeEmbeddings


def relative_terms(blocks: Blocks, op: Attention, relative: RelativeEmbeddings, q: Value, k: Value) -> Value:
    """DeBERTa's (batch, heads, length, length), from (batch, length, width) queries and keys."""
    g, length, reach = blocks.g, q.size(1), len(relative.buckets) // 2
    distances = g.count_to(2 * length) - length.on_device()

    def term(x: Value, embeddings: torch.Tensor, distances: Value) -> Value:
        table = g.weight(embeddings, "scaled", lambda table: (table.float() * op.score_scale).to(blocks.dtype))
        buckets = g.Gather(relative.buckets.cpu().numpy(), g.Clip(distances, -reach, reach) + reach)
        table = g.Transpose(g.Gather(table, buckets, axis=1), perm=[0, 2, 1])
        return _skewed(g.MatMul(blocks.by_head(op, x), table), length)

    from_keys = g.Transpose(term(k, relative.queries, 0 - distances), perm=[0, 1, 3, 2])
    return term(q, relative.keys, distances) + from_keys


def _skewed(x: Value, length: Value) -> Value:
    """From (batch, heads, length, 2 × length), each row `i` from its entry `length - i` on.

    Read with rows that are one shorter, each starts one entry further left, so no value is picked on its own.
    """
    return x.reshape(0, 0, -1).part(2, length).reshape(0, 0, length, -1).part(3, 0, length)


def projected_buckets(blocks: Blocks, op: Attention, distances: Value, batch: Value) -> Value:
    """ProphetNet's bucket for each of (queries, keys) distances, as (batch, heads, queries, keys)."""
    g, table = blocks.g, op.buckets.cpu().numpy()
    return g.Gather(table, g.Clip(0 - distances, 0, len(table) - 1)).expand(batch, op.heads, 1, 1)


def projected_bias(op: Attention, bucket_biases: Value, buckets: Value) -> Value:
    """Each of the (batch × queries) tokens has its own bias for each bucket and head."""
    g, table = buckets.graph, bucket_biases.reshape(buckets.size(0), buckets.size(2), -1, op.heads)
    return g.GatherElements(g.Transpose(table, perm=[0, 3, 1, 2]), buckets, axis=3)
