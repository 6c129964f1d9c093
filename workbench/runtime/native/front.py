"""The front end of a model that takes no tokens: from an image or from audio to the rows that its layers take.

A convolution is a matmul on rearranged rows. The matmuls are ours, and the rearranging is NumPy's.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import ops
from ..errors import BadArgument, Unsupported
from ..kernels.functions import ACTIVATIONS
from ..kernels.steps import COLUMN, POSITION, TOKEN_FIELDS
from ..kernels.target import Target
from ..kernels.threads import Threads
from ..ops import HIDDEN, Convolution, Linear, Operator, OperatorList, Operators
from ..ops.backend import Backend
from ..ops.panels import round_up
from .patches import PatchEmbedding
from .rowwise import Rowwise
from .stack import LAYERS, NativeStack

FRONT = Backend(
    "our kernels",
    {Convolution, ops.Patches, ops.Positions, Linear, ops.Norm, ops.InstanceNorm, ops.Activation, ops.Add},
    "groups same_length resizing",
    ACTIVATIONS,
)
GROUP_TOKENS = 1024  # for each thread, that go through the layers together
Buffers: TypeAlias = dict[str, np.ndarray]  # of one input, by name
_Step: TypeAlias = tuple[Callable[..., np.ndarray], tuple[str, ...], str]  # a function, what it reads and writes


class Front:
    """`operators` are a list's embeddings, and `layers` runs the rest of that list."""

    def __init__(self, operators: Operators, layers: NativeStack, target: Target, threads: Threads) -> None:
        if missing := FRONT.lacks(operators):
            raise Unsupported(f"Our kernels cannot run this model's front end, as they lack {missing}.")
        self._layers, self._threads, self._first = layers, threads, operators[0]
        self._rowwise = partial(Rowwise, target=target, threads=threads)
        self._steps = list(self._translate(operators))

    def encode(self, inputs: Iterable[np.ndarray], first_only: bool = False) -> Iterator[Buffers]:
        """Each input's buffers, with its last hidden states as HIDDEN, or only that of its first token.

        An image is (channels, height, width), and audio is (channels, frames) or a waveform.
        """
        group: list[Buffers] = []
        for given in inputs:
            group.append(self._embedded(np.asarray(given, np.float32)))
            if sum(len(buffers[HIDDEN]) for buffers in group) >= GROUP_TOKENS * self._threads.count:
                yield from self._through_layers(group, first_only)
                group = []
        yield from self._through_layers(group, first_only) if group else ()

    def _embedded(self, given: np.ndarray) -> Buffers:
        if isinstance(self._first, Convolution):
            channels, shape, given = self._first.weight.shape[1], given.shape, np.atleast_2d(given).T
            if given.shape[1:] != (channels,):
                raise BadArgument(f"This model takes audio as ({channels}, frames), and got the shape {shape}.")
        buffers = {HIDDEN: given}
        for function, inputs, output in self._steps:
            buffers[output] = function(*(buffers[name] for name in inputs))
        return buffers

    def _through_layers(self, group: list[Buffers], first_only: bool) -> Iterator[Buffers]:
        rows = [buffers[HIDDEN] for buffers in group]
        lengths = list(map(len, rows))
        table = np.zeros((len(TOKEN_FIELDS), sum(lengths)), np.int32)
        table[COLUMN] = table[POSITION] = np.concatenate(list(map(np.arange, lengths)))
        given = np.concatenate(rows) if rows[1:] else rows[0]
        hidden = self._layers.run(table, lengths, given, LAYERS, first_only=first_only)
        parts = np.split(hidden, len(group) if first_only else np.cumsum(lengths)[:-1])
        for buffers, own in zip(group, parts, strict=True):
            yield buffers | {HIDDEN: own}

    def _translate(self, operators: Operators) -> Iterator[_Step]:
        rest: Any = list(operators)
        while rest:
            match rest:
                case [ops.Patches() as op, *rest]:
                    yield PatchEmbedding(op, lambda linear: self._rowwise([linear])), op.inputs, op.output
                case [Convolution() as op, ops.InstanceNorm() as norm, ops.Activation() as then, *rest]:
                    yield partial(self._normed_convolution, op, norm, then.activation), op.inputs, op.output
                case [Convolution() as op, ops.Norm() as norm, ops.Activation() as then, *rest]:
                    yield self._convolution(op, norm, then), op.inputs, op.output
                case [Convolution() as op, ops.Activation() as then, *rest]:
                    yield self._convolution(op, then), op.inputs, op.output
                case [Convolution() as op, *rest]:
                    yield self._convolution(op), op.inputs, op.output
                case [ops.Positions() as op, ops.Add(), *rest]:
                    yield partial(_with_positions, op.weight), (HIDDEN,), HIDDEN
                case [Linear() | ops.Norm() as op, *rest]:
                    yield self._rowwise([op]), op.inputs, op.output
                case [ops.Add() as op, *rest]:
                    yield np.add, op.inputs, op.output
                case _:
                    raise Unsupported(f"Our kernels have no step that starts with {type(rest[0]).__name__}.")

    def _convolution(self, op: Convolution, *then: Operator) -> Callable[[np.ndarray], np.ndarray]:
        """A matmul for each group of channels."""
        whole = _as_linear(op)
        size = len(whole.weight) // op.groups
        groups = (whole.with_arrays(itemgetter(slice(at, at + size))) for at in range(0, len(whole.weight), size))
        matmuls = [self._rowwise([group, *then]) for group in groups]

        def convolve(x: np.ndarray) -> np.ndarray:
            outputs = [run(_windows(op, part)) for run, part in zip(matmuls, np.hsplit(x, op.groups), strict=True)]
            return np.hstack(outputs) if outputs[1:] else outputs[0]

        return convolve

    def _normed_convolution(self, op: Convolution, norm: ops.Norm, activation: str, x: np.ndarray) -> np.ndarray:
        """The output's means and variances follow from those of the short windows. So the weights take in the norm.

        That spares three passes over the largest buffer of all.
        """
        windows, weight = _windows(op, x), _as_linear(op).weight.astype(np.float64)
        centered = windows[:, : weight.shape[1]].T.astype(np.float64, order="C")
        centered -= (mean := centered.mean(axis=1, keepdims=True))
        covariance = np.einsum("it,jt->ij", centered, centered) / len(windows)
        weight *= (norm.weight / np.sqrt(np.einsum("oi,ij,oj->o", weight, covariance, weight) + norm.eps))[:, None]
        folded = Linear(weight, norm.bias - (weight * mean.T).sum(axis=1), activation=activation)
        return self._rowwise([folded.with_arrays(np.float32)])(windows)


def without_front(stack: OperatorList) -> OperatorList:
    """What a `NativeStack` runs of it."""
    return replace(stack, embeddings=()) if stack.has_front else stack


def _as_linear(op: Convolution) -> Linear:
    """The layer that takes a window's frames side by side."""
    return Linear(op.weight.swapaxes(1, 2).reshape(len(op.weight), -1), op.bias, activation=op.activation)


def _windows(op: Convolution, x: np.ndarray) -> np.ndarray:
    """From (frames, channels), a view with a row for each output frame.

    A row runs on past its window to the width that the kernels read. The weights for those values are zeros.
    """
    (frames, channels), kernel = x.shape, op.weight.shape[2]
    count = frames if op.same_length else (frames + 2 * op.padding - kernel) // op.stride + 1
    if count < 1:
        raise BadArgument("The audio is too short for this model's convolutions.")
    width, start = round_up(kernel * channels), op.padding * channels
    if start or width > kernel * channels:
        values = np.zeros(x.size + 2 * start + width, np.float32)
        values[start : start + x.size].reshape(x.shape)[:] = x
    else:
        values = x.ravel()
    return sliding_window_view(values, width)[:: op.stride * channels][:count]


def _with_positions(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    if len(x) != len(table):
        raise BadArgument(f"This model has {len(table)} positions, and these features fill {len(x)}. Pad or cut them.")
    return x + table[:, : x.shape[1]]  # the table's rows are padded
