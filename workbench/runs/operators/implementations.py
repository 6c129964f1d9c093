"""Each operator as we and our peers compute it. A peer starts and ends in its own layout, with its masks, indices
and list of lengths made beforehand, so that it pays for no conversion."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench import kernels
from workbench.errors import BadArgument, Unsupported
from workbench.kernels import reference
from workbench.runs.operators.case import Data

OURS, LOOP, PADDED, NESTED, FBGEMM = "workbench", "Python loop", "padded PyTorch", "torch.nested", "FBGEMM"
MOST_LOOPED = 100_000  # segments. Each costs the loop some microseconds, so one call then takes seconds.
Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Problem:
    values_read: int  # the fewest that the operator must read
    expected: Call  # by the reference, in float64
    implementations: dict[str, Callable[[], Call]]  # each prepares its inputs, and gives the call to time


def _fbgemm(name: str) -> Any:
    if not find_spec("fbgemm_gpu"):
        raise Unsupported("Not installed. Its package is fbgemm-gpu, or fbgemm-gpu-cpu.")
    with warnings.catch_warnings(action="ignore"):
        import_module("fbgemm_gpu")
    return getattr(torch.ops.fbgemm, name)


def _looping(data: Data, loop: Callable[[list[int]], Tensor]) -> Call:
    if data.case.segments > MOST_LOOPED:
        raise Unsupported(f"A loop over more than {MOST_LOOPED:,} segments takes too long to time. Choose fewer.")
    return partial(loop, data.case.lengths.tolist())


def _first(function: Callable[..., Any], *arguments: Any) -> Tensor:
    return function(*arguments)[0]


def _softmax(data: Data) -> Problem:
    x, offsets = data.values(data.case.width), data.offsets

    def loop(lengths: list[int]) -> Tensor:
        return torch.cat([segment.softmax(0) for segment in x.split(lengths)])

    def padded(dense: Tensor, filler: Tensor) -> Tensor:
        return dense.masked_fill(filler, -math.inf).softmax(1)

    implementations: dict[str, Callable[[], Call]] = {
        OURS: lambda: partial(kernels.jagged_softmax, x, offsets),
        LOOP: lambda: _looping(data, loop),
        PADDED: lambda: partial(padded, data.padded(x), ~data.mask[..., None]),
        NESTED: lambda: partial(torch.softmax, data.nested(x), 1),
        FBGEMM: lambda: partial(_first, _fbgemm("jagged_softmax"), x, offsets, data.case.length),
    }
    return Problem(x.numel(), lambda: reference.jagged_softmax(x.double(), offsets), implementations)


def _to_padded(data: Data) -> Problem:
    x, offsets, length = data.values(data.case.width), data.offsets, data.case.length

    def loop(lengths: list[int]) -> Tensor:
        return pad_sequence(list(x.split(lengths)), batch_first=True)

    def padded(places: Tensor) -> Tensor:
        return x.new_zeros(data.mask.numel(), x.shape[1]).index_copy_(0, places, x).view(*data.mask.shape, -1)

    implementations: dict[str, Callable[[], Call]] = {
        OURS: lambda: partial(kernels.jagged_to_padded_dense, x, offsets, length),
        LOOP: lambda: _looping(data, loop),
        PADDED: lambda: partial(padded, data.mask.flatten().nonzero()[:, 0]),
        NESTED: lambda: partial(data.nested(x).to_padded_tensor, 0.0),
        FBGEMM: lambda: partial(_fbgemm("jagged_to_padded_dense"), x, [offsets], [length]),
    }
    return Problem(x.numel(), lambda: reference.jagged_to_padded_dense(x, offsets, length), implementations)


def _to_jagged(data: Data) -> Problem:
    dense, offsets, rows = data.padded(data.values(data.case.width)), data.offsets, data.case.rows

    def loop(lengths: list[int]) -> Tensor:
        return torch.cat([segment[:length] for segment, length in zip(dense, lengths, strict=True)])

    def nested(lengths: Tensor) -> Tensor:
        return torch.nested.narrow(dense, 1, 0, lengths, layout=torch.jagged).contiguous()

    implementations: dict[str, Callable[[], Call]] = {
        OURS: lambda: partial(kernels.dense_to_jagged, dense, offsets, rows),
        LOOP: lambda: _looping(data, loop),
        PADDED: lambda: partial(dense.flatten(0, 1).index_select, 0, data.mask.flatten().nonzero()[:, 0]),
        NESTED: lambda: partial(nested, offsets.diff()),
        FBGEMM: lambda: partial(_first, _fbgemm("dense_to_jagged"), dense, [offsets], rows),
    }
    return Problem(rows * dense.shape[2], lambda: reference.dense_to_jagged(dense, offsets), implementations)


def _bmm(data: Data) -> Problem:
    x, y, offsets = data.values(data.case.heads), data.values(data.case.width), data.offsets

    def loop(lengths: list[int]) -> Tensor:
        return torch.stack([a @ b for a, b in zip(x.T.split(lengths, 1), y.split(lengths), strict=True)])

    implementations: dict[str, Callable[[], Call]] = {
        OURS: lambda: partial(kernels.jagged_jagged_bmm, x, y, offsets),
        LOOP: lambda: _looping(data, loop),
        PADDED: lambda: partial(torch.bmm, data.padded(x).mT, data.padded(y)),
        NESTED: lambda: partial(torch.matmul, data.nested(x).transpose(1, 2), data.nested(y)),
        FBGEMM: lambda: partial(_fbgemm("jagged_jagged_bmm"), x, y, offsets, data.case.length),
    }
    return Problem(
        x.numel() + y.numel(), lambda: reference.jagged_jagged_bmm(x.double(), y.double(), offsets), implementations
    )


def _pooling(data: Data) -> Problem:
    case, x, offsets = data.case, data.values(data.case.width), data.offsets
    with torch.random.fork_rng(devices=[]):
        jagged = kernels.AttentionPooling(case.width, case.heads).to(x)
        padded = kernels.PaddedAttentionPooling(case.width, case.heads).to(x)
    padded.load_state_dict(jagged.state_dict())

    def loop(lengths: list[int]) -> Tensor:
        segments = zip(jagged.score(x).T.split(lengths, 1), x.split(lengths), strict=True)
        return torch.stack([scores.softmax(1) @ history for scores, history in segments])

    def nested(histories: Tensor) -> Tensor:
        return jagged.score(histories).softmax(1).transpose(1, 2) @ histories

    def fbgemm(softmax: Any, bmm: Any) -> Tensor:
        return bmm(softmax(jagged.score(x), offsets, case.length)[0], x, offsets, case.length)

    def expected() -> Tensor:
        weights = reference.jagged_softmax(F.linear(x.double(), jagged.score.weight.double()), offsets)
        return reference.jagged_jagged_bmm(weights, x.double(), offsets)

    implementations: dict[str, Callable[[], Call]] = {
        OURS: lambda: partial(jagged, x, offsets),
        LOOP: lambda: _looping(data, loop),
        PADDED: lambda: partial(padded, data.padded(x), data.mask),
        NESTED: lambda: partial(nested, data.nested(x)),
        FBGEMM: lambda: partial(fbgemm, _fbgemm("jagged_softmax"), _fbgemm("jagged_jagged_bmm")),
    }
    return Problem(x.numel(), expected, implementations)


def _attention(data: Data) -> Problem:
    width, heads, offsets = data.case.width, data.case.heads, data.offsets
    if width % heads:
        raise BadArgument(f"Attention shares the width among its heads, and {heads} does not divide {width}.")
    q, k, v = (data.values(heads, width // heads) for _ in range(3))

    def loop(lengths: list[int]) -> Tensor:
        """Each segment is a batch of one, since the fused kernel takes only four dimensions."""
        segments = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*segment).transpose(1, 2) for segment in segments], 1)[0]

    def dense(mask: Tensor | None, *inputs: Tensor) -> Tensor:
        queries, keys, values = (x.transpose(1, 2) for x in inputs)
        return F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2)

    implementations: dict[str, Callable[[], Call]] = {
        OURS: lambda: partial(kernels.jagged_attention, q, k, v, offsets),
        LOOP: lambda: _looping(data, loop),
        PADDED: lambda: partial(dense, data.mask[:, None, None], *map(data.padded, (q, k, v))),
        NESTED: lambda: partial(dense, None, *map(data.nested, (q, k, v))),
    }
    return Problem(
        3 * q.numel(), lambda: reference.jagged_attention(q.double(), k.double(), v.double(), offsets), implementations
    )


OPERATORS = {
    "jagged_softmax": _softmax,
    "jagged_to_padded_dense": _to_padded,
    "dense_to_jagged": _to_jagged,
    "jagged_jagged_bmm": _bmm,
    "jagged_attention": _attention,
    "AttentionPooling": _pooling,
}
WITH_HEADS = ("jagged_jagged_bmm", "jagged_attention", "AttentionPooling")
