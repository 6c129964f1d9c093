"""A trial of our CPU kernels, which `machine.py` runs as a program of its own. It exits with 1 at a wrong answer.

A tiny model runs in each precision on the runtime's own threads, and the jagged operators run on torch's.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from workbench.kernels import cpu, reference
from workbench.kernels.encoder.int8 import quantize_weights
from workbench.runtime import ops
from workbench.runtime.kernels.host import host
from workbench.runtime.kernels.steps import Arena
from workbench.runtime.native import NativeModel, layout, own_threads

_WIDTH, _HEADS, _WORDS, _EPS = 64, 2, 50, 1e-5
_TOLERANCES = {"fp32": 1e-4, "bf16": 0.02, "int8": 0.05}  # of a row's error over its length
# Each group of linear layers reads one buffer, and writes these.
_PROJECTIONS, _OUTPUT = (ops.HIDDEN, ops.QUERY, ops.KEY, ops.VALUE), (ops.CONTEXT, ops.CHANGE)
_UP, _DOWN = (ops.HIDDEN, ops.INNER), (ops.INNER, ops.CHANGE)


class TinyModel:
    """One layer of an encoder, as an operator list and in plain NumPy."""

    def __init__(self) -> None:
        random, groups = np.random.default_rng(0), (_PROJECTIONS, _OUTPUT, _UP, _DOWN)
        self.words, self.weights = random.standard_normal((_WORDS, _WIDTH), np.float32), dict[tuple, np.ndarray]()
        for group in groups:
            self.weights[group] = random.standard_normal((len(group) - 1, _WIDTH, _WIDTH), np.float32) / 8

    def __call__(self, ids: list[int]) -> np.ndarray:
        x = self.words[ids].astype(np.float64)
        q, k, v = ((x @ weight.T).reshape(len(x), _HEADS, -1).swapaxes(0, 1) for weight in self.weights[_PROJECTIONS])
        scores = np.exp(q @ k.swapaxes(1, 2) / q.shape[2] ** 0.5)
        context = (scores / scores.sum(axis=2, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = x + context @ self.weights[_OUTPUT][0].T
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + _EPS)
        inner = x @ self.weights[_UP][0].T
        return x + inner / (1 + np.exp(-inner)) @ self.weights[_DOWN][0].T

    def operators(self, precision: str, narrow: bool) -> ops.OperatorList:
        def linear(group: tuple[str, ...]) -> Iterator[ops.Operator]:
            source = group[0] if precision == "fp32" else ops.ROUNDED
            if precision != "fp32":
                yield ops.Quantize(precision=precision, narrow=narrow and precision == "int8").on(group[0], to=source)
            for weight, output in zip(self.weights[group], group[1:], strict=True):
                op = ops.Linear(weight, None, activation="silu" if group == _UP else None).on(source, to=output)
                if precision == "int8":
                    levels, scales = quantize_weights(torch.from_numpy(weight), narrow)
                    op = replace(op, weight=levels.numpy(), scales=scales.numpy())
                yield op

        attention = ops.Attention(heads=_HEADS, key_heads=_HEADS, head_width=_WIDTH // _HEADS)
        add = ops.Add().on(ops.HIDDEN, ops.CHANGE)
        norm = ops.Norm(np.ones(_WIDTH, np.float32), np.zeros(_WIDTH, np.float32), _EPS)
        attending = *linear(_PROJECTIONS), attention.on(*_PROJECTIONS[1:], to=ops.CONTEXT), *linear(_OUTPUT), add, norm
        layer = *attending, *linear(_UP), *linear(_DOWN), add
        words = ops.Embedding(self.words).on(ops.TOKENS, ops.TYPES, to=ops.HIDDEN)
        return ops.OperatorList((), (words,), (layer,), (), ())


def errors() -> Iterator[tuple[str, float, float]]:
    """What ran, its worst row's error, and the most that this may be."""
    target, plain = host(), TinyModel()
    assert target
    rows = [[(7 * place + length) % _WORDS for place in range(length)] for length in (5, 40, 110, 1)]
    for precision, tolerance in _TOLERANCES.items():
        model = NativeModel(layout.packed(plain.operators(precision, target.needs_narrow), Arena()), *own_threads(2))
        for batch in (rows, rows[:1]):  # threads share out the tokens of a large batch, and the outputs of a small one
            expected = np.concatenate([plain(row) for row in batch])
            yield f"a model in {precision}", _error(np.concatenate(model(batch)), expected), tolerance

    torch.set_num_threads(2)
    offsets, x = torch.arange(0, 8001, 125), torch.randn(8000, 37, generator=torch.Generator().manual_seed(0))
    calls = {"jagged_softmax": (x, offsets), "jagged_to_padded_dense": (x, offsets, 130, 1.0)}
    for name, arguments in {**calls, "jagged_jagged_bmm": (x[:, :5].half(), x.half(), offsets)}.items():
        actual, expected = (getattr(module, name)(*arguments).float().numpy() for module in (cpu, reference))
        yield name, _error(actual, expected), 2e-3


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float((np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())


if __name__ == "__main__":
    for what, error, most in errors():
        if not error <= most:
            sys.exit(f"{what} was off by {error:.1e}")
