"""What sentence-transformers does after the model, as ONNX nodes."""

from workbench.models.parts import Dense, Norm
from workbench.models.sentences import NORMALIZE, Pooling
from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.graph import FLOAT, Value
from workbench.tasks.tensors import EMBEDDING


def add_embedding(pooling: Pooling, hidden: Value, real: Value, width: int) -> None:
    """sentence-transformers' modules, in float32. `hidden` is (batch, length, width), and zero where not `real`."""
    g, blocks = hidden.graph, Blocks(hidden.graph, "fp32")
    x = g.Concat(*(_pool(mode, hidden, real) for mode in pooling.modes), axis=1)
    width *= len(pooling.modes)
    for step in pooling.steps:
        if isinstance(step, Dense):
            x, width = blocks.linear(x, step), len(step.weight)
        elif isinstance(step, Norm):
            x = blocks.norm(x, step)
        else:
            x = x / g.Max(g.ReduceL2(x, [1]), 1e-12) if step == NORMALIZE else blocks.activate(x, step)
    g.output(EMBEDDING, x, FLOAT, ("batch", width))


def _pool(mode: str, hidden: Value, real: Value) -> Value:
    g = hidden.graph
    if mode == "max":
        return g.ReduceMax(g.Where(real.unsqueeze(2), hidden, -1e9), [1], keepdims=0)
    weights = real.to(FLOAT)
    rank, count = g.CumSum(weights, 1), g.Max(g.ReduceSum(weights, [1]), 1.0)
    if mode in ("cls", "lasttoken"):
        weights = rank.equals(1.0 if mode == "cls" else count).to(FLOAT)
    elif mode == "weightedmean":
        weights = rank / (count * (count + 1.0) / 2.0)
    else:
        weights = weights / (count if mode == "mean" else g.Sqrt(count))
    return g.Squeeze(g.MatMul(weights.unsqueeze(1), hidden), [1])
