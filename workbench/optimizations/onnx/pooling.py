"""What sentence-transformers does after the model, as ONNX nodes."""

from collections.abc import Sequence
from typing import Any

from workbench.models.loading.sentences import Sentences
from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.graph import FLOAT, Graph, Value
from workbench.runtime.ops import Normalize, Pool, TopK, Truncate
from workbench.tasks.tensors import EMBEDDING, SCORES

_ACTIVATIONS = {"linear": "Identity", "sigmoid": "Sigmoid", "softmax": "Softmax", "tanh": "Tanh"}


def add_after_logits(g: Graph, sentences: Sentences) -> None:
    """SPLADE's embedding or a cross-encoder's scores, as one more output of a finished graph."""
    if not (described := next((output for output in g.outputs if output.name == "logits"), None)):
        return
    logits, width = Value(g, "logits"), described.type.tensor_type.shape.dim[-1].dim_value
    if sentences.pooling:
        add_embedding(sentences.pooling.operators, logits, ~Value(g, "attention_mask").equals(0), width)
    elif sentences.activation:
        g.output(SCORES, g.node(_ACTIVATIONS[sentences.activation], logits), FLOAT, ("batch", width))


def add_embedding(operators: Sequence[Any], tokens: Value, real: Value, width: int) -> None:
    """A `Pooling`'s operators, in float32. `tokens` is (batch, length, width), and zero where not `real`."""
    (pooling, *steps), g = operators, tokens.graph
    pooled = real & (_rank(real) > float(pooling.prompt_length)) if pooling.prompt_length else real
    if pooling.splade_logs:
        x = _splade(pooling, tokens)
    else:
        first, *others = (_pool(mode, tokens, pooled, real) for mode in pooling.modes)
        x = g.Concat(first, *others, axis=1) if others else first
    width *= len(pooling.modes)
    for op in steps:
        if isinstance(op, Truncate):
            x, width = x.part(1, 0, op.width), min(width, op.width)
        elif isinstance(op, TopK):
            places = g.TopK(g.Abs(x), [min(width, op.k)], outputs=2)[1]
            x = g.ScatterElements(x * 0.0, places, g.GatherElements(x, places, axis=1), axis=1)
        elif isinstance(op, Normalize):
            x /= g.Max(g.ReduceL2(x, [1]), 1e-12)
        else:
            x, width = Blocks(g, "fp32").translate(op, x), len(op.weight)
    g.output(EMBEDDING, x, FLOAT, ("batch", width))


def _splade(pooling: Pool, logits: Value) -> Value:
    """Padding is zero, and so adds nothing. The logarithm only rises, so a maximum is taken before it, on less."""
    g, is_max = logits.graph, pooling.modes == ("max",)
    x = g.Relu(g.ReduceMax(logits, [1], keepdims=0) if is_max else logits)
    for _ in range(pooling.splade_logs):
        x = g.Log(x + 1.0)
    return x if is_max else g.ReduceSum(x, [1], keepdims=0)


def _rank(real: Value) -> Value:
    """Each real token's place among those of its row, from 1."""
    return real.to(FLOAT).cumsum(1)


def _pool(mode: str, tokens: Value, pooled: Value, real: Value) -> Value:
    """`pooled` marks the real tokens after the prompt. Both masks are (batch, length)."""
    g = tokens.graph
    if mode == "max":
        return g.ReduceMax(g.Where(pooled.unsqueeze(2), tokens, -1e9), [1], keepdims=0)
    weights = pooled.to(FLOAT) * _rank(real) if mode == "weightedmean" else pooled.to(FLOAT)
    total = g.Max(g.ReduceSum(weights, [1]), 1.0)
    if mode in ("cls", "lasttoken"):
        weights = weights * g.CumSum(weights, 1).equals(1.0 if mode == "cls" else total).to(FLOAT)
    else:
        weights = weights / (g.Sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
    return g.Squeeze(g.MatMul(weights.unsqueeze(1), tokens), [1])
