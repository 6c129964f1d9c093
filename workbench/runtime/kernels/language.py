"""A small language for vector kernels. Running a Python function that uses it writes LLVM's IR, which is then compiled.

So Python's own `for` and `if` unroll and choose while compiling, and `loop` and `when` do so at run time. Addresses are
plain integers, and every size is in bytes unless its name says otherwise.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

from .target import Target

INT, INT32, INT16, INT8, BOOL = map(ir.IntType, (64, 32, 16, 8, 1))
FLOAT, HALF, VOID = ir.FloatType(), ir.HalfType(), ir.VoidType()
CACHE_LINE = 64
_WRITING: ContextVar[tuple[Any, Target]] = ContextVar("writing")


def written(name: str, for_target: Target, arity: int, write: Callable[..., None], choices: Sequence[Hashable]) -> str:
    """The IR of a function that takes `arity` integers, and does `write(*integers, *choices)`."""
    function = ir.Function(ir.Module(), ir.FunctionType(VOID, [INT] * arity), name)
    function.attributes.add("nounwind")
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)
    token = _WRITING.set((ir.IRBuilder(start), for_target))
    try:
        write(*map(Value, function.args), *choices)
        builder().ret_void()
    finally:
        _WRITING.reset(token)
    return str(function.module)


def builder() -> Any:
    return _WRITING.get()[0]


def target() -> Target:
    """That of the kernel being written."""
    return _WRITING.get()[1]


def vector(element: Any = FLOAT, count: int | None = None) -> Any:
    """By default, the type that fills a register."""
    return ir.VectorType(element, count or 8 * target().register // getattr(element, "width", 32))


def _is_float(kind: Any) -> bool:
    return getattr(kind, "element", kind) == FLOAT


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Callable[[Any, Any], "Value"]:
    def apply(left: Any, right: Any) -> "Value":
        a, b = _alike(*((right, left) if reflected else (left, right)))
        return Value(getattr(builder(), on_floats if _is_float(a.type) else on_integers)(a, b))

    return apply


def _comparison(sign: str) -> Callable[[Any, Any], "Value"]:
    def apply(left: Any, right: Any) -> "Value":
        a, b = _alike(left, right)
        return Value((builder().fcmp_ordered if _is_float(a.type) else builder().icmp_signed)(sign, a, b))

    return apply


class Value:
    """A scalar or a vector. A Python number beside it takes its type, and a scalar beside a vector is broadcast."""

    def __init__(self, instruction: Any) -> None:
        self._instruction = instruction

    @property
    def ir(self) -> Any:
        return self._instruction

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", True)
    __floordiv__, __rfloordiv__, __mod__ = _operator("udiv"), _operator("udiv", "", True), _operator("urem")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __bool__(self) -> bool:
        raise TypeError("It is not known until the kernel runs. Use `when` or `where`.")

    def __abs__(self) -> "Value":
        if _is_float(self.ir.type):
            return (self.view(vector(INT32)) & 0x7FFFFFFF).view(vector())
        return maximum(self, 0 - self)

    def view(self, kind: Any) -> "Value":
        return Value(builder().bitcast(self.ir, kind))

    def to(self, element: Any) -> "Value":
        """Between float32 and float16; or from integers: to floats, or to their low bits."""
        own = self.ir
        kind = ir.VectorType(element, own.type.count) if isinstance(own.type, ir.VectorType) else element
        if getattr(own.type, "element", own.type) in (FLOAT, HALF):
            return Value((builder().fpext if element == FLOAT else builder().fptrunc)(own, kind))
        return Value((builder().sitofp if element == FLOAT else builder().trunc)(own, kind))


class Variable(Value):
    """A value that loops and branches may change."""

    def __init__(self, value: Value | int) -> None:
        first = _alike(value)[0]
        with builder().goto_entry_block():
            self._slot = builder().alloca(first.type)
        builder().store(first, self._slot)

    @property
    def ir(self) -> Any:
        return builder().load(self._slot)

    def set(self, value: Any) -> None:
        builder().store(_alike(self, value)[1], self._slot)


def _alike(*values: Any) -> list[Any]:
    given = [value.ir if isinstance(value, Value) else value for value in values]
    kinds = [value.type for value in given if isinstance(value, ir.Value)]
    kind = max(kinds, key=lambda kind: isinstance(kind, ir.VectorType), default=INT)
    found = [value if isinstance(value, ir.Value) else constant(value, kind).ir for value in given]
    return [value if value.type == kind else broadcast(Value(value)).ir for value in found]


def constant(number: float | Sequence[float], kind: Any = None) -> Value:
    """By default a vector of floats."""
    kind = vector() if kind is None else kind
    if not isinstance(kind, ir.VectorType):
        return Value(ir.Constant(kind, number))
    numbers = number if isinstance(number, Sequence) else [number] * kind.count
    return Value(ir.Constant(kind, [ir.Constant(kind.element, each) for each in numbers]))


def lane_numbers() -> Value:
    return constant(range(target().lanes), vector(INT32))


def broadcast(scalar: Value) -> Value:
    own = scalar.ir
    first = builder().insert_element(ir.Constant(vector(own.type), None), own, INT32(0))
    return shuffle(Value(first), [0] * first.type.count)


def shuffle(first: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
    """`lanes` counts on through `second`."""
    order = constant(lanes, ir.VectorType(INT32, len(lanes)))
    return Value(builder().shuffle_vector(first.ir, (first if second is None else second).ir, order.ir))


def where(condition: Value, yes: Any, no: Any) -> Value:
    return Value(builder().select(condition.ir, *_alike(yes, no)))


def maximum(value: Value, other: Any) -> Value:
    """A NaN in `value` is kept, here and in `minimum`."""
    return where(value < other, other, value)


def minimum(value: Value, other: Any) -> Value:
    return where(value > other, other, value)


def signed_shift(value: Value, bits: int) -> Value:
    """To the right, keeping the sign, which `>>` does not."""
    return Value(builder().ashr(*_alike(value, bits)))


def unsigned(value: Value) -> Value:
    """A narrower integer as one that can be added to an address."""
    return Value(builder().zext(value.ir, INT))


def fma(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c`, rounded once."""
    return intrinsic(f"llvm.fma.v{target().lanes}f32", vector(), *map(Value, _alike(a, b, c)))


def sqrt(value: Value) -> Value:
    return intrinsic(f"llvm.sqrt.v{target().lanes}f32", vector(), value)


def intrinsic(name: str, result: Any, *arguments: Value) -> Value:
    """One of LLVM's own functions."""
    module, given = builder().module, [argument.ir for argument in arguments]
    signature = ir.FunctionType(result, [argument.type for argument in given])
    return Value(builder().call(module.globals.get(name) or ir.Function(module, signature, name), given))


def pointer(address: Value, kind: Any = INT8) -> Value:
    return Value(builder().inttoptr(address.ir, kind.as_pointer()))


def load(address: Value, kind: Any = None) -> Value:
    """By default a vector of floats."""
    return Value(builder().load(pointer(address, vector() if kind is None else kind).ir, align=1))


def store(address: Value, value: Value) -> None:
    own = value.ir
    builder().store(own, pointer(address, own.type).ir, align=1)


def masked_load(address: Value, kind: Any, mask: Value) -> Value:
    """Memory is read only for the lanes where `mask` holds, and the others are zero."""
    name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
    return intrinsic(name, kind, pointer(address, kind), constant(1, INT32), mask, Value(kind(None)))


def masked_store(address: Value, value: Value, mask: Value) -> None:
    kind = value.ir.type
    name = f"llvm.masked.store.v{kind.count}{kind.element.intrinsic_name}.p0"
    intrinsic(name, VOID, value, pointer(address, kind), constant(1, INT32), mask)


def prefetch(address: Value) -> None:
    """For reading, into the second-level cache. Any address will do, mapped or not."""
    intrinsic("llvm.prefetch.p0", VOID, pointer(address), *(constant(option, INT32) for option in (0, 2, 1)))


def atomic_add(address: Value, amount: int) -> Value:
    """Gives the value from before."""
    return Value(builder().atomic_rmw("add", pointer(address, INT).ir, INT(amount), "acq_rel"))


def atomic_swap(address: Value, value: int) -> Value:
    """Gives the value from before."""
    return Value(builder().atomic_rmw("xchg", pointer(address, INT).ir, INT(value), "acq_rel"))


def atomic_replace(address: Value, old: int, new: int) -> Value:
    """Only if `old` is there. Gives whether it was."""
    outcome = builder().cmpxchg(pointer(address, INT).ir, INT(old), INT(new), "acq_rel", "acquire")
    return Value(builder().extract_value(outcome, 1))


def atomic_load(address: Value) -> Value:
    return Value(builder().load_atomic(pointer(address, INT).ir, "acquire", 8))


def scratch(size: int) -> Value:
    """The address of space on the thread's stack. Past 4 kB in all, Windows would need a call to its own library."""
    with builder().goto_entry_block():
        space = builder().alloca(ir.ArrayType(INT8, size))
    space.align = CACHE_LINE
    return Value(builder().ptrtoint(space, INT))


def call(address: Value, *arguments: Value | int) -> None:
    """Call a compiled kernel, or a C function whose result is not needed."""
    function = pointer(address, ir.FunctionType(VOID, [INT] * len(arguments)))
    builder().call(function.ir, [_alike(argument)[0] for argument in arguments])


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """`for index in loop(...)` writes its body once."""
    index = Variable(start)
    with while_(lambda: index < stop):
        yield Value(index.ir)
        index.set(index + step)
