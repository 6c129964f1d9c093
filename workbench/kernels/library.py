"""The operators as `torch.ops.workbench`: the kernel for each device, the shapes for tracing, and the gradients."""

import functools
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from workbench.errors import BadArgument
from workbench.kernels import reference
from workbench.kernels.compiling import TritonAttempt, is_before_ampere
from workbench.kernels.offsets import verify

ops = torch.ops.workbench
_LIBRARY = torch.library.Library("workbench", "FRAGMENT")
failures: dict[tuple[str, torch.device, torch.dtype], str] = {}  # why an operator fell back to its reference
_CPU, _TRITON = "workbench.kernels.cpu", "workbench.kernels.cuda"


@functools.cache
def backend(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The module whose functions run on such tensors. All three have the reference's signatures."""
    if dtype == torch.float64:
        return reference
    if device.type == "cpu":
        return import_module(_CPU)
    if not find_spec("triton"):
        warnings.warn("Triton is not installed, so jagged operators on CUDA run their slow reference.", stacklevel=2)
        return reference
    if dtype == torch.bfloat16 and is_before_ampere(device):
        raise BadArgument(f"{torch.cuda.get_device_name(device)} has no bfloat16. Use float16 or float32.")
    return import_module(_TRITON)


def _define(schema: str, shape: Callable[..., Tensor], backward: Any = None, keep: Any = None) -> None:
    """`shape` gives an empty output, for tracing. `keep` saves what `backward` needs from a call.

    A schema lists the values, then `offsets`, then the settings, then `check`.
    """
    name, tensors = schema.partition("(")[0], schema.count("Tensor ")

    def run(*arguments: Any) -> Tensor:
        (*values, offsets), (*settings, check) = arguments[:tensors], arguments[tensors:]
        first, rows = values[0], len(values[0])
        if name == "dense_to_jagged":  # its rows are those of its output
            settings[0] = rows = max(0, int(offsets[-1])) if settings[0] is None else settings[0]
        kernels, key = backend(first.device, first.dtype), (name, first.device, first.dtype)
        with torch.cuda.device_of(first):  # Triton launches on the current device
            if check:
                verify(offsets, rows)
            if kernels.__name__ == _CPU and key not in failures and (reason := kernels.unsupported_reason(name)):
                failures[key] = reason
                warnings.warn(f"Falling back to the slow reference of {name}, as {reason}.", stacklevel=2)
            if key not in failures:
                if kernels.__name__ != _TRITON:
                    return getattr(kernels, name)(*values, offsets, *settings)
                with TritonAttempt(f"the slow reference of {name}") as attempt:
                    return getattr(kernels, name)(*values, offsets, *settings)
                failures[key] = attempt.failure
            return getattr(reference, name)(*values, offsets, *settings)

    _LIBRARY.define(f"{schema} -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run, device)
    torch.library.register_fake(f"workbench::{name}", shape, lib=_LIBRARY)
    if backward:
        torch.library.register_autograd(f"workbench::{name}", backward, setup_context=keep, lib=_LIBRARY)


def _same_shape(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


def _packed_shape(dense: Tensor, offsets: Tensor, rows: int | None, *_: Any) -> Tensor:
    return dense.new_empty(torch.library.get_ctx().new_dynamic_size() if rows is None else rows, dense.shape[2])


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, offsets, ctx.max_length, _ = inputs
    ctx.save_for_backward(output, offsets)


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return ops.jagged_softmax_backward(grad, *ctx.saved_tensors, ctx.max_length, False), None, None, None


def _keep_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sizes = inputs[0].shape
    ctx.save_for_backward(inputs[1])


def _padding_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return ops.dense_to_jagged(grad, *ctx.saved_tensors, ctx.sizes[0], False), None, None, None, None


def _packing_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return ops.jagged_to_padded_dense(grad, *ctx.saved_tensors, ctx.sizes[1], 0.0, False), None, None, None


def _keep_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, y, offsets, ctx.max_length, _ = inputs
    ctx.save_for_backward(x, y, offsets)


def _bmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, y, offsets = ctx.saved_tensors
    for_x = ops.jagged_dense_bmm(y, grad.mT, offsets, ctx.max_length, False) if ctx.needs_input_grad[0] else None
    for_y = ops.jagged_dense_bmm(x, grad, offsets, ctx.max_length, False) if ctx.needs_input_grad[1] else None
    return for_x, for_y, None, None, None


def _no_second_gradient(ctx: Any, grad: Tensor) -> None:
    raise BadArgument("The jagged kernels have no second gradient. For one, use wb.kernels.reference.")


_SIZED = "Tensor offsets, SymInt? max_length, bool check"
_define(f"jagged_softmax(Tensor values, {_SIZED})", _same_shape, _softmax_backward, _keep_weights)
_define(f"jagged_softmax_backward(Tensor grad, Tensor weights, {_SIZED})", _same_shape, _no_second_gradient)
_define(
    "jagged_to_padded_dense(Tensor values, Tensor offsets, SymInt max_length, float padding_value, bool check)",
    lambda values, offsets, max_length, *_: values.new_empty(offsets.shape[0] - 1, max_length, values.shape[1]),
    _padding_backward,
    _keep_sizes,
)
_define(
    "dense_to_jagged(Tensor dense, Tensor offsets, SymInt? rows, bool check)",
    _packed_shape,
    _packing_backward,
    _keep_sizes,
)
_define(
    f"jagged_jagged_bmm(Tensor x, Tensor y, {_SIZED})",
    lambda x, y, offsets, *_: x.new_empty(offsets.shape[0] - 1, x.shape[1], y.shape[1]),
    _bmm_backward,
    _keep_factors,
)
_define(
    f"jagged_dense_bmm(Tensor x, Tensor dense, {_SIZED})",
    lambda x, dense, *_: x.new_empty(x.shape[0], dense.shape[2]),
    _no_second_gradient,
)
_define(
    "jagged_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, bool causal, float? scale, bool check)", _same_shape
)
