"""Functions of a vector of floats: exponentials, activations, sums across lanes, and transposition."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .language import INT16, INT32, Value, fma, maximum, minimum, shuffle, target, vector, where

LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # adding it rounds a float to a whole number, which is then in the sum's low bits
_TANH_SLOPE = math.sqrt(8 / math.pi)  # of the tanh form of GELU, when it is written with a sigmoid
_GELU_REACH = 6.0  # beyond it, the normal distribution's tail is under 1e-9
_LN2_HIGH = 355 / 512  # it has so few bits that its product with an exponent is exact
_BFLOAT16_NAN = 0x7FC0


def exp2(x: Value, degree: int = 5) -> Value:
    """For x up to 127. It is exactly 0 from -127 down. Degree 5 is right to 2e-7, and 3 to 1e-4."""
    x = maximum(x, -127.0)
    shifted = x + (ROUNDER + 127)
    power = (shifted.view(vector(INT32)) << 23).view(vector())
    return _polynomial(x - (shifted - (ROUNDER + 127)), _exp2_terms(degree)) * power


def exp(x: Value) -> Value:
    """For x up to 0, and exactly 0 below -87. Unlike `exp2(x * LOG2_E)`, it is right to 2e-7 far from 0 too."""
    shifted = fma(x, LOG2_E, ROUNDER + 127)
    whole, power = shifted - (ROUNDER + 127), (shifted.view(vector(INT32)) << 23).view(vector())
    rest = fma(whole, _LN2_HIGH - math.log(2), fma(whole, -_LN2_HIGH, x))
    return where(x < -87.0, 0.0, _polynomial(rest, [1 / math.factorial(degree) for degree in range(7)]) * power)


def gelu(x: Value, exact: bool) -> Value:
    """As relu(x) - |x|·Φ(-|x|): the logarithm of that tail is nearly a parabola, so a short polynomial follows it."""
    size = minimum(abs(x), _GELU_REACH)
    tail = exp2(_polynomial(size, _tail_terms(6 if exact else 4)), 5 if exact else 3)
    return maximum(x, 0.0) - size * tail


def _sigmoid_divisor(x: Value, exact: bool, linear: float, cubic: float = 0.0) -> Value:
    """One over the sigmoid of `linear × x + cubic × x³`."""
    exponent = x * fma(x * x, -LOG2_E * cubic, -LOG2_E * linear) if cubic else x * (-LOG2_E * linear)
    return exp2(minimum(exponent, 127.0), 5 if exact else 3) + 1.0


# Each takes a vector, and whether it must be right to float32's rounding, or only to 1e-4.
ACTIVATIONS: dict[str, Callable[[Value, bool], Value]] = {
    "gelu": gelu,
    "gelu_new": lambda x, exact: x / _sigmoid_divisor(x, exact, _TANH_SLOPE, 0.044715 * _TANH_SLOPE),
    "silu": lambda x, exact: x / _sigmoid_divisor(x, exact, 1.0),
    "quick_gelu": lambda x, exact: x / _sigmoid_divisor(x, exact, 1.702),
    "sigmoid": lambda x, exact: 1.0 / _sigmoid_divisor(x, exact, 1.0),
    "tanh": lambda x, exact: 2.0 / _sigmoid_divisor(x, exact, 2.0) - 1.0,
    "relu": lambda x, _: maximum(x, 0.0),
    "linear": lambda x, _: x,
}


def float_dot(precision: str, total: Value, inputs: Value, weights: Value) -> Value:
    """`Target.dot` in float32's own instructions. A bfloat16 is the upper half of a float32."""
    if precision == "fp32":
        return fma(inputs.view(vector()), weights.view(vector()), total)
    total = float_dot("fp32", total, inputs & -0x10000, weights & -0x10000)
    return float_dot("fp32", total, inputs << 16, weights << 16)


def to_bfloat16(x: Value) -> Value:
    """Ties go to even. A NaN is set apart, since rounding its bits could make it an infinity or a zero."""
    bits = x.view(vector(INT32))
    return where(x.equals(x), (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, _BFLOAT16_NAN).to(INT16)


def swap_lanes(x: Value, distance: int) -> Value:
    return shuffle(x, [lane ^ distance for lane in range(target().lanes)])


def across_lanes(x: Value, combine: Callable[[Value, Value], Value], distances: Sequence[int] = (8, 4, 2, 1)) -> Value:
    """Every lane gets the combination of itself with those that the distances lead to: by default, all."""
    for distance in distances:
        if distance < target().lanes:
            x = combine(x, swap_lanes(x, distance))
    return x


def sum_each(vectors: Sequence[Value]) -> Value:
    """Of as many vectors as there are lanes: each lane gets the sum of one. Each round adds up halves of two."""
    lanes = target().lanes
    for size in (2**power for power in range(lanes.bit_length() - 1)):
        lower = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        upper = [lane + size for lane in lower]
        vectors = [
            shuffle(a, lower, b) + shuffle(a, upper, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Of as many vectors as there are lanes. Each round swaps the off-diagonal blocks of one size."""
    rows, lanes = list(rows), target().lanes
    for size in (2**power for power in range(lanes.bit_length() - 1)):
        upper = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        for row in (row for row in range(lanes) if not row & size):
            a, b = rows[row], rows[row + size]
            rows[row], rows[row + size] = shuffle(a, upper, b), shuffle(a, [lane + size for lane in upper], b)
    return rows


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = fma(x, terms[-1], terms[-2])
    for term in terms[-3::-1]:
        total = fma(total, x, term)
    return total


def _nodes(low: float, high: float) -> np.ndarray:
    """Denser at the ends, where a fit by least squares would otherwise be worst."""
    return low + (high - low) * (1 - np.cos(np.linspace(0, np.pi, 400))) / 2


@functools.cache
def _exp2_terms(degree: int) -> list[float]:
    x = _nodes(-0.5, 0.5)
    return np.polynomial.polynomial.polyfit(x, 2**x, degree, w=2**-x).tolist()


@functools.cache
def _tail_terms(degree: int) -> list[float]:
    x = _nodes(0, _GELU_REACH)
    tail = np.array([math.erfc(value / math.sqrt(2)) / 2 for value in x])
    return np.polynomial.polynomial.polyfit(x, np.log2(tail), degree, w=tail * (x + 0.3) + 1e-7).tolist()
