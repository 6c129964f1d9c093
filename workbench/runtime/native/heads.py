"""What follows the layers: a task's head, or an embedder's pooling. Its matmuls are ours, and the rest is NumPy."""

from collections.abc import Sequence

import numpy as np

from .. import ops
from ..errors import Unsupported
from ..kernels.functions import ACTIVATIONS
from ..kernels.target import Target
from ..kernels.threads import Threads
from ..ops import Linear, Operator, Operators, Pool, of_kind
from ..ops.backend import Backend
from .rowwise import Rowwise

HEADS = Backend(
    "our kernels",
    {Pool, ops.AttentionPool, Linear, ops.Add, ops.Norm, ops.Scale, ops.Output, ops.Normalize, ops.Truncate, ops.TopK},
    "softcap offset",
    ACTIVATIONS,
)


class Head:
    def __init__(self, operators: Operators, target: Target, threads: Threads) -> None:
        if missing := HEADS.lacks(operators):
            raise Unsupported(f"Our kernels cannot run this model's head, as they lack {missing}.")
        self._operators, self.pools = operators, any(isinstance(op, Pool | ops.AttentionPool) for op in operators)
        self.reads_first_only = any(isinstance(op, Pool) and op.modes == ("first",) for op in operators[:1])
        self._matmuls = {op: Rowwise([op], target, threads) for op in of_kind(Linear, operators)}

    def __call__(self, x: np.ndarray, ids: Sequence[Sequence[int]]) -> np.ndarray:
        """`x` has the tokens of these texts end to end. The result has a row for each, or one for each text."""
        buffers = {ops.HIDDEN: x}
        for op in self._operators:
            inputs = [buffers[name] for name in op.inputs]
            buffers[op.output] = _pooled(op, inputs[0], ids) if isinstance(op, Pool) else self._apply(op, *inputs)
        return buffers[ops.HIDDEN]

    def _apply(self, op: Operator, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        match op:
            case ops.Add():
                return x + others[0]
            case ops.AttentionPool():
                weights, values = np.exp(x - x.max(axis=0)), others[0].reshape(*x.shape, -1)
                return np.einsum("th,thv->hv", weights / weights.sum(axis=0), values).reshape(1, -1)
            case Linear():
                return self._matmuls[op](x)
            case ops.Normalize():
                return x / np.maximum(np.sqrt((x * x).sum(axis=1, keepdims=True)), 1e-12)
            case ops.Norm():
                x = x if op.bias is None else x - x.mean(axis=1, keepdims=True)
                x = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + op.eps) * op.weight
                return x if op.bias is None else x + op.bias
            case ops.Scale():
                return x * op.factor
            case ops.Output():
                x = op.softcap * np.tanh(x / op.softcap) if op.softcap else x
                return x if op.offset is None else x + op.offset
            case ops.Truncate():
                return x[:, : op.width]
        assert isinstance(op, ops.TopK)
        np.put_along_axis(x := x.copy(), np.abs(x).argsort(axis=1)[:, : -op.k], 0, axis=1)
        return x


def _pooled(op: Pool, x: np.ndarray, ids: Sequence[Sequence[int]]) -> np.ndarray:
    for _ in range(op.splade_logs):
        x = np.log1p(np.maximum(x, 0))
    pooled, stop = np.empty((len(ids), len(op.modes), x.shape[1]), np.float32), 0
    for place, row in zip(pooled, ids, strict=True):
        tokens = x[stop + op.prompt_length : (stop := stop + len(row))]
        for number, mode in enumerate(op.modes):
            place[number] = _pool(op, mode, tokens, row) if len(tokens) else -1e9 if mode == "max" else 0
    return pooled.reshape(len(ids), -1)


def _pool(op: Pool, mode: str, tokens: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    match mode:
        case "mean":
            return tokens.sum(axis=0) / len(tokens)
        case "patches":
            return tokens[op.leading :].mean(axis=0)
        case "first" | "cls":
            return tokens[0]
        case "lasttoken":
            return tokens[-1]
        case "last":
            return tokens[max((place for place, token in enumerate(ids) if token != op.padding_id), default=0)]
        case "max":
            return tokens.max(axis=0)
        case "weightedmean":
            return np.average(tokens, axis=0, weights=op.prompt_length + 1 + np.arange(len(tokens)))
        case "sum":
            return tokens.sum(axis=0)
    assert mode == "mean_sqrt_len_tokens"
    return tokens.sum(axis=0) / len(tokens) ** 0.5
