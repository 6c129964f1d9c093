"""Moving int8's smoothing into the weights of the operator before it, which changes no result.

Smoothing is a subtraction and a multiplication. On a short text, each of those nodes costs more than its arithmetic.
"""

from dataclasses import dataclass, replace
from itertools import chain, islice

import torch
from torch import Tensor

from workbench.optimizations.onnx.int8 import JOINED, Part
from workbench.optimizations.onnx.sensitive import InBlocks
from workbench.runtime.ops import VALUE, Add, Attention, Linear, Norm, Operator, Operators, Quantize


@dataclass(frozen=True, eq=False)
class Rescale(Operator):
    """Multiplies each channel by its factor."""

    factors: Tensor


def fold_smoothing(layers: tuple[Operators, ...]) -> tuple[Operators, ...]:
    """For layers with joined projections. Only the last layer's output is then sure to be the model's hidden state."""
    flat, inserted = list(chain(*layers)), dict[int, Operator]()
    for index, op in enumerate(flat):
        if not (index and isinstance(op, Quantize) and op.center is not None):
            continue
        follows = flat[index - 1].output == op.inputs[0]
        if follows and (_into_values(flat, index) or _into_norm(flat, index, inserted)):
            flat[index] = replace(op, center=None, divisor=None)
    steps = iter([inserted[index], op] if index in inserted else [op] for index, op in enumerate(flat))
    return tuple(tuple(chain(*islice(steps, len(layer)))) for layer in layers)


def _into_values(flat: list[Operator], index: int) -> bool:
    """Attention's output is a weighted mean of its values, so smoothing the values smooths the output."""
    attention, smoothing = flat[index - 1], flat[index]
    if not (isinstance(attention, Attention) and attention.heads == attention.key_heads):
        return False
    if not isinstance(next(op for op in reversed(flat[:index]) if op.output == VALUE), Part):
        return False
    place = max(place for place, op in enumerate(flat[:index]) if op.output == JOINED and isinstance(op, Linear))
    joined = flat[place]
    assert isinstance(joined, Linear) and joined.bias is not None and isinstance(smoothing, Quantize)
    if isinstance(flat[place - 1], InBlocks):
        return False
    others = (len(joined.weight) - len(smoothing.center), 0)  # the outputs for the query and the key come first
    center = torch.nn.functional.pad(smoothing.center, others)
    divisor = torch.nn.functional.pad(smoothing.divisor, others, value=1.0)
    flat[place] = replace(joined, scales=joined.scales / divisor, bias=(joined.bias - center) / divisor)
    return True


def _into_norm(flat: list[Operator], index: int, inserted: dict[int, Operator]) -> bool:
    """Where a residual sum reads the norm too, it gets the divisor back in one node, and the center in a bias."""
    norm, smoothing = flat[index - 1], flat[index]
    assert isinstance(smoothing, Quantize)
    if type(norm) is not Norm or norm.bias is None:
        return False
    overwritten = next((place for place in range(index, len(flat)) if flat[place].output == norm.output), len(flat) - 1)
    for place in [place for place in range(index + 1, overwritten + 1) if norm.output in flat[place].inputs]:
        total, linear = flat[place], flat[place - 1]
        is_residual = place == overwritten and isinstance(total, Add) and total.inputs == (norm.output, linear.output)
        if not (is_residual and isinstance(linear, Linear) and not linear.activation):
            return False
        flat[place - 1] = replace(linear, bias=smoothing.center + (0 if linear.bias is None else _plain(linear.bias)))
        inserted[place] = Rescale(smoothing.divisor).on(norm.output)
    weight, bias = _plain(norm.weight), _plain(norm.bias) - smoothing.center
    flat[index - 1] = replace(norm, weight=weight / smoothing.divisor, bias=bias / smoothing.divisor)
    return True


def _plain(values: Tensor) -> Tensor:
    return values.detach().cpu().float()
