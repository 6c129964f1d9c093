"""A vector of 16 float32 lanes for Numba, which LLVM maps onto the registers of AVX-512, AVX2 or NEON.

Numba's own vectoriser checks for aliasing on every row, calls libm for each exponential and knows no half precision.
Loads and stores take flat arrays, and check no bounds. An int16 array holds float16, and a uint16 array bfloat16.

Numba's cache does not notice a change to this file: after one, delete `__pycache__` beside it.
"""

# An intrinsic's arguments are Numba's types when it is typed, and LLVM's values when it is built.
# ruff: noqa: ANN001, ANN002, ANN201, ANN202
# mypy: allow-untyped-defs

import math
import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16  # one cache line
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _HALVES, _WORDS, _SHORTS = (
    ir.VectorType(kind, LANES) for kind in (ir.FloatType(), ir.HalfType(), _I32, ir.IntType(16))
)


class _Vector(types.Type):
    pass


_VECTOR = _Vector("float32x16")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _call(builder, name, returns, *arguments):
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _spread(builder, scalar):
    kind = ir.VectorType(scalar.type, LANES)
    return builder.shuffle_vector(builder.insert_element(kind(None), scalar, _I32(0)), kind(None), _WORDS(None))


def _fma(builder, a, b, c):
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


def _address(context, builder, kind, array, index):
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def _access(context, builder, signature, arguments):
    """For the arguments (array, index, count, ...): a pointer, whether all lanes count, and a mask of those that do."""
    stored = _FLOATS if signature.args[0].dtype == types.float32 else _SHORTS
    pointer = builder.bitcast(_address(context, builder, signature.args[0], *arguments[:2]), stored.as_pointer())
    mask = builder.icmp_signed("<", _WORDS(list(range(LANES))), _spread(builder, builder.trunc(arguments[2], _I32)))
    suffix = f"v{LANES}{'f32' if stored is _FLOATS else 'i16'}.p0"
    return stored, pointer, builder.icmp_signed(">=", arguments[2], _I64(LANES)), mask, suffix


def _widen(builder, stored, dtype):
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, _HALVES), _FLOATS)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, _WORDS), _WORDS(16)), _FLOATS)
    return stored


def _narrow(builder, vector, dtype):
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(vector, _HALVES), _SHORTS)
    if dtype == types.uint16:  # to the nearest, and on a tie to the even one
        bits = builder.bitcast(vector, _WORDS)
        odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
        rounded = builder.lshr(builder.add(bits, builder.add(odd, _WORDS(0x7FFF))), _WORDS(16))
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.trunc(builder.select(is_nan, _WORDS(0x7FC0), rounded), _SHORTS)
    return vector


@intrinsic
def splat(_, scalar):
    return _VECTOR(types.float32), lambda context, builder, signature, arguments: _spread(builder, arguments[0])


@intrinsic
def load(_, array, index, count, fill):
    """Up to `count` values from `index` on. The other lanes hold `fill`."""

    def build(context, builder, signature, arguments):
        stored, pointer, whole, mask, suffix = _access(context, builder, signature, arguments)
        result = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(whole, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(_widen(builder, builder.load(pointer, align=1), array.dtype), result)
            with some_lanes:
                some = _call(builder, f"llvm.masked.load.{suffix}", stored, pointer, _I32(1), mask, stored(None))
                filled = builder.select(mask, _widen(builder, some, array.dtype), _spread(builder, arguments[3]))
                builder.store(filled, result)
        return builder.load(result)

    return _VECTOR(array, types.int64, types.int64, types.float32), build


@intrinsic
def store(_, array, index, count, vector):
    """Write up to `count` lanes from `index` on."""

    def build(context, builder, signature, arguments):
        _, pointer, whole, mask, suffix = _access(context, builder, signature, arguments)
        stored = _narrow(builder, arguments[3], array.dtype)
        with builder.if_else(whole, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(stored, pointer, align=1)
            with some_lanes:
                _call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), stored, pointer, _I32(1), mask)

    return types.void(array, types.int64, types.int64, _VECTOR), build


def _in_scratch(context, builder, signature, arguments):
    return builder.bitcast(_address(context, builder, signature.args[0], *arguments[:2]), _FLOATS.as_pointer())


@intrinsic
def get(_, scratch, index):
    """A whole vector from float32 scratch space."""
    return _VECTOR(scratch, types.int64), lambda *call: call[1].load(_in_scratch(*call), align=4)


@intrinsic
def put(_, scratch, index, vector):
    def build(context, builder, signature, arguments):
        builder.store(arguments[2], _in_scratch(context, builder, signature, arguments), align=4)

    return types.void(scratch, types.int64, _VECTOR), build


@intrinsic
def broadcast(_, scratch, index):
    """One value from float32 scratch space, in every lane."""

    def build(context, builder, signature, arguments):
        return _spread(builder, builder.load(_address(context, builder, scratch, *arguments)))

    return _VECTOR(scratch, types.int64), build


@intrinsic
def prefetch(_, array, index):
    """Start bringing a line into the cache. It may lie outside the array."""

    def build(context, builder, signature, arguments):
        pointer = builder.bitcast(_address(context, builder, array, *arguments), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))

    return types.void(array, types.int64), build


@intrinsic
def copy(_, target, at, source, start, count):
    """memcpy between byte arrays."""

    def build(context, builder, signature, arguments):
        to = _address(context, builder, target, *arguments[:2])
        cgutils.raw_memcpy(builder, to, _address(context, builder, source, *arguments[2:4]), arguments[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), build


@intrinsic
def fma(_, a, b, c):
    return _VECTOR(a, b, c), lambda context, builder, signature, arguments: _fma(builder, *arguments)


@intrinsic
def maximum(_, a, b):
    """A NaN in `b` is passed over."""

    def build(context, builder, signature, arguments):
        return builder.select(builder.fcmp_ordered("<", *arguments), *reversed(arguments))

    return _VECTOR(a, b), build


@intrinsic(prefer_literal=True)
def swap(_, vector, distance):
    """Exchange each lane with the one `distance` away, which is a constant power of two."""

    def build(context, builder, signature, arguments):
        partners = _WORDS([lane ^ distance.literal_value for lane in range(LANES)])
        return builder.shuffle_vector(arguments[0], arguments[0], partners)

    return _VECTOR(vector, distance), build


@intrinsic
def exp(_, vector):
    """eˣ for x ≤ 0, to about 2 units in the last place. It keeps NaN, and is 0 where float32 would be subnormal."""

    def build(context, builder, signature, arguments):
        # eˣ = 2ⁿ eʳ. Adding `shift` rounds x / ln 2 to n, and leaves the exponent field of 2ⁿ in the low bits.
        x, shift, coarse_ln2 = arguments[0], _FLOATS(1.5 * 2**23 + 127), round(math.log(2) * 2**12) / 2**12
        shifted = _fma(builder, x, _FLOATS(1 / math.log(2)), shift)
        n = builder.fsub(shifted, shift)
        r = _fma(builder, n, _FLOATS(coarse_ln2 - math.log(2)), _fma(builder, n, _FLOATS(-coarse_ln2), x))
        series = _FLOATS(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = _fma(builder, series, r, _FLOATS(1 / math.factorial(power)))
        scale = builder.bitcast(builder.shl(builder.bitcast(shifted, _WORDS), _WORDS(23)), _FLOATS)
        return builder.select(builder.fcmp_ordered("<", x, _FLOATS(-87.0)), _FLOATS(0.0), builder.fmul(series, scale))

    return _VECTOR(vector), build


def _teach(symbol, instruction):
    @intrinsic
    def apply(_, a, b):
        return _VECTOR(a, b), lambda context, builder, signature, arguments: getattr(builder, instruction)(*arguments)

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_teach(operator.add, "fadd")
_teach(operator.sub, "fsub")
_teach(operator.mul, "fmul")
_teach(operator.truediv, "fdiv")
