"""The public operators. They check shapes and types here, where torch.compile sees through it, and offsets below.

With `check=False` the offsets are not read on the host. Wrong ones then give a meaningless result, but the kernels
clamp them, and never reach outside a tensor.
"""

import math
import operator

import torch
from torch import Tensor

from workbench.errors import BadArgument
from workbench.kernels.encoder.torch_ops import WIDEST_HEAD
from workbench.kernels.library import ops

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def jagged_softmax(
    values: Tensor, offsets: Tensor | None = None, max_length: int | None = None, *, check: bool = True
) -> Tensor:
    """Softmax over each segment's rows, for each column of (rows, ...). Rows past `max_length` in a segment are 0.

    A jagged nested tensor brings its own offsets, and gives a nested tensor back.
    """
    if isinstance(values, Tensor) and values.is_nested:
        return _nested_softmax(values, offsets, max_length, check)
    _expect(offsets, "(rows, ...)", values=values)
    return _like(ops.jagged_softmax(_flat(values, 1), offsets, _size("max_length", max_length), check), values, 1)


def jagged_to_padded_dense(
    values: Tensor, offsets: Tensor, max_length: int, padding_value: float = 0.0, *, check: bool = True
) -> Tensor:
    """(rows, ...) becomes (segments, max_length, ...). Shorter segments are padded, and longer ones are cut."""
    _expect(offsets, "(rows, ...)", FLOATS + INTEGERS, values=values)
    if max_length is None:
        raise BadArgument("Padding needs a max_length. To cut nothing, pass int(offsets.diff().max()).")
    if not _holds(values.dtype, padding_value):
        raise BadArgument(f"{values.dtype} values cannot be padded with {padding_value}.")
    length = _size("max_length", max_length)
    return _like(ops.jagged_to_padded_dense(_flat(values, 1), offsets, length, padding_value, check), values, 1)


def dense_to_jagged(dense: Tensor, offsets: Tensor, rows: int | None = None, *, check: bool = True) -> Tensor:
    """(segments, length, ...) becomes (rows, ...). A segment longer than `length` ends in rows of 0.

    `rows` is the last offset. Giving it saves reading that from a GPU, and tells torch.compile the output's shape.
    """
    _expect(offsets, "(segments, length, ...)", FLOATS + INTEGERS, dense=dense)
    if dense.shape[0] != offsets.shape[0] - 1:
        raise BadArgument(f"dense has {dense.shape[0]} segments, but offsets mark {offsets.shape[0] - 1}.")
    return _like(ops.dense_to_jagged(_flat(dense, 2), offsets, _size("rows", rows), check), dense, 2)


def jagged_jagged_bmm(
    x: Tensor, y: Tensor, offsets: Tensor, max_length: int | None = None, *, check: bool = True
) -> Tensor:
    """xᵀy over each segment's first `max_length` rows: (rows, m) and (rows, n) become (segments, m, n)."""
    _expect(offsets, "(rows, width)", x=x, y=y)
    if x.shape[0] != y.shape[0]:
        raise BadArgument(f"x and y must have the same rows, not {x.shape[0]} and {y.shape[0]}.")
    return ops.jagged_jagged_bmm(x, y, offsets, _size("max_length", max_length), check)


def jagged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    causal: bool = False,
    scale: float | None = None,
    *,
    check: bool = True,
) -> Tensor:
    """Self-attention within each segment, on (rows, heads, head). `scale` defaults to 1/√head. It has no gradient."""
    _expect(offsets, "(rows, heads, head)", q=q, k=k, v=v)
    if not q.shape == k.shape == v.shape:
        raise BadArgument(f"q, k and v must have one shape, not {[tuple(x.shape) for x in (q, k, v)]}.")
    if q.is_cuda and q.shape[2] > WIDEST_HEAD:
        raise BadArgument(f"On CUDA, a head is at most {WIDEST_HEAD} wide, and these are {q.shape[2]}.")
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise BadArgument("jagged_attention has no backward pass. Call it under torch.no_grad().")
    return ops.jagged_attention(q, k, v, offsets, causal, scale, check)


def _nested_softmax(nested: Tensor, offsets: Tensor | None, max_length: int | None, check: bool) -> Tensor:
    if offsets is not None:
        raise BadArgument("A nested tensor has offsets of its own. Leave them out, and give max_length by name.")
    if nested.layout != torch.jagged or nested._ragged_idx != 1 or nested.lengths() is not None:  # type: ignore[attr-defined]
        raise BadArgument("A nested tensor must have layout=torch.jagged, be ragged in dimension 1, and have no holes.")
    offsets = nested.offsets()  # type: ignore[attr-defined]
    weights = jagged_softmax(nested.values(), offsets, max_length, check=check)
    return torch.nested.nested_tensor_from_jagged(weights, offsets)


def _expect(offsets: Tensor | None, shape: str, dtypes: tuple[torch.dtype, ...] = FLOATS, **tensors: Tensor) -> None:
    """`shape` names the dimensions, and may end in dots for any number more."""
    if not (isinstance(offsets, Tensor) and offsets.dtype in INTEGERS and offsets.ndim == 1 and offsets.shape[0]):
        raise BadArgument(f"offsets must be an int32 or int64 tensor of shape (segments + 1,), not {_kind(offsets)}.")
    named, open_ended = shape.count(",") + 1, "..." in shape
    for name, tensor in tensors.items():
        plain = isinstance(tensor, Tensor) and not tensor.is_nested
        if not (plain and (tensor.ndim >= named - 1 if open_ended else tensor.ndim == named)):
            raise BadArgument(f"{name} must be a tensor of shape {shape}, not {_kind(tensor)}.")
        if tensor.dtype not in dtypes:
            raise BadArgument(f"{name} must be one of {', '.join(map(str, dtypes))}, not {tensor.dtype}.")
        if tensor.device != offsets.device:
            raise BadArgument(f"{name} is on {tensor.device} and offsets on {offsets.device}. Move them to one device.")
    if not (offsets.is_cpu or offsets.is_cuda or offsets.is_meta):
        raise BadArgument(f"The jagged operators run on the CPU and on CUDA, not on {offsets.device}.")
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        raise BadArgument(f"One dtype is needed, but {', '.join(f'{n} is {t.dtype}' for n, t in tensors.items())}.")


def _holds(dtype: torch.dtype, number: float) -> bool:
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    # An operator's number is a float64, which is whole up to 2⁵³.
    return abs(number) <= min(torch.iinfo(dtype).max, 2**53) and number == int(number)


def _kind(given: object) -> str:
    if not isinstance(given, Tensor):
        return type(given).__name__
    return "a nested tensor" if given.is_nested else f"{given.dtype} of shape {tuple(given.shape)}"


def _size(name: str, size: int | None) -> int | None:
    if size is not None and not (isinstance(size, int | torch.SymInt) and size >= 0):
        if not hasattr(size, "__index__") or size < 0:
            raise BadArgument(f"{name} must be a whole number from 0 up, not {size!r}.")
        return operator.index(size)
    return size


def _flat(tensor: Tensor, leading: int) -> Tensor:
    """The kernels know one dimension of columns, after the leading ones."""
    return tensor if tensor.ndim == leading + 1 else tensor.unsqueeze(-1).flatten(leading)


def _like(output: Tensor, tensor: Tensor, leading: int) -> Tensor:
    """Undo `_flat` on an output."""
    return output if tensor.ndim == leading + 1 else output.view((*output.shape[:-1], *tensor.shape[leading:]))
