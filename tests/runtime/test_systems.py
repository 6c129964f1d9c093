"""Every kernel compiles for macOS and Windows, to code that needs nothing from outside itself.

Nothing supplies a symbol as a kernel is loaded, so one such as Windows's `__chkstk` or libm's `expf` would end the
process there.
"""

import ast
import struct
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from architectures import build
from small_models import generator
from targets import INTEL_MAC, MAC, ROOT, WINDOWS, WINDOWS_ON_ARM, machine_code

from workbench.kernels import cpu
from workbench.kernels.cpu import launch
from workbench.models.anatomy.lowering import decoder_of, encoder_of
from workbench.optimizations.jagged.generator import whole_decoder
from workbench.optimizations.jagged.native import as_array
from workbench.optimizations.quantization import Plan, Quantizer
from workbench.runtime.kernels import language as k
from workbench.runtime.kernels.arm import Neon
from workbench.runtime.kernels.compiling import Kernel
from workbench.runtime.kernels.functions import ACTIVATIONS
from workbench.runtime.kernels.steps import Arena
from workbench.runtime.kernels.threads import OwnThreads
from workbench.runtime.kernels.x86 import X86
from workbench.runtime.native import layout
from workbench.runtime.native.front import without_front
from workbench.runtime.native.generator import NativeGenerator
from workbench.runtime.native.stack import NativeStack

pytestmark = pytest.mark.slow
SYSTEMS = [
    pytest.param(WINDOWS, X86(8), marks=pytest.mark.exhaustive),
    (WINDOWS, X86(16, vnni=True, bf16=True)),
    pytest.param(WINDOWS_ON_ARM, Neon(), marks=pytest.mark.exhaustive),
    (INTEL_MAC, X86(8)),
    (MAC, Neon(dotprod=True)),
]


@pytest.fixture(scope="module")
def models():
    """Between them, they have every kind of step. The last two hold their weights in 16 bits."""
    encoders = [build(kind) for kind in ("bert", "mpnet", "deberta-v2", "modernbert", "dinov2")]
    decoders = [generator(name) for name in ("t5", "prophetnet", "gemma3")]
    return encoders, [*decoders, generator("qwen3").bfloat16().float(), generator("qwen3").half().float()]


def kernels_for(target, models):
    """Those that the models and the jagged operators ask for. None is compiled or run."""
    found, (encoders, decoders) = {Kernel(_activations, 1): 1}, models

    def lists(model, lower, is_rounded):
        yield lower(model)
        for plan in (Plan((), model), None) if is_rounded else ():  # in int8, and in bfloat16
            yield lower(model).map_layers(Quantizer(plan, narrow=target.needs_narrow, bf16=True, head_step=16))

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(Kernel, "address", lambda kernel, _: found.setdefault(kernel, 1))
        patch.setattr(launch, "execute", lambda kernel, *_: kernel.address(target))
        threads = OwnThreads(target, 2)
        for model in encoders:
            for stack in lists(model, encoder_of, model is encoders[0]):
                NativeStack(layout.packed(without_front(stack), Arena(), as_array), target, threads)
        for model in decoders:
            for stack in lists(model, decoder_of, model is decoders[-1]):
                inside = layout.packed(replace(stack, embeddings=(), final=(), head=()), Arena(), as_array)
                NativeGenerator(whole_decoder(decoder_of(model), inside), None, target, threads)
        for dtype, width in ((torch.float32, 1), (torch.float32, 3), (torch.float16, 1), (torch.bfloat16, 3)):
            x, offsets = torch.ones(1, width, dtype=dtype), torch.arange(2)
            cpu.jagged_softmax_backward(x, cpu.jagged_softmax(x, offsets), offsets)
            cpu.jagged_dense_bmm(x, cpu.jagged_jagged_bmm(x, x, offsets), offsets)
            cpu.dense_to_jagged(cpu.jagged_to_padded_dense(x, offsets, 1), offsets, 1)
    return list(found)


def _activations(address):
    for number, activation in enumerate(ACTIVATIONS.values()):
        place = address + k.CACHE_LINE * number
        k.store(place, activation(k.load(place), True) + activation(k.load(place), False))


def outside_symbols(code):
    """Those that an object file names and does not define."""
    return {name for name, section in (_in_elf if code.startswith(b"\x7fELF") else _in_mach_o)(code) if not section}


def _in_elf(code):
    (start,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    sections = struct.iter_unpack("<4xI16xQQI20x", code[start : start + 64 * count])
    kinds, starts, sizes, links = zip(*sections, strict=True)
    table = kinds.index(2)
    for name, section in struct.iter_unpack("<I2xH16x", code[starts[table] + 24 : starts[table] + sizes[table]]):
        yield _text(code, starts[links[table]] + name), section


def _in_mach_o(code):
    assert code.startswith(b"\xcf\xfa\xed\xfe")
    place = 32
    while (command := struct.unpack_from("<II", code, place))[0] != 2:  # up to the table of symbols
        place += command[1]
    start, count, names = struct.unpack_from("<III", code, place + 8)
    for name, section in struct.iter_unpack("<IxB10x", code[start : start + 16 * count]):
        yield _text(code, names + name), section


def _text(code, start):
    return code[start : code.index(0, start)].decode()


@pytest.mark.parametrize(("triple", "target"), SYSTEMS, ids=str)
def test_no_kernel_needs_an_outside_symbol(triple, target, models):
    needs = {each: outside_symbols(machine_code(each, target, triple, "k")) for each in kernels_for(target, models)}
    assert not {kernel: symbols for kernel, symbols in needs.items() if symbols}


@pytest.mark.parametrize(("triple", "target"), [(WINDOWS, X86(8)), (MAC, Neon())], ids=str)
def test_a_kernel_that_needs_one_would_be_seen(triple, target):
    def write(address):
        k.call(address, k.scratch(2**14))
        k.store(address, k.intrinsic("llvm.exp.f32", k.FLOAT, k.load(address, k.FLOAT)))

    found = {name.lstrip("_") for name in outside_symbols(machine_code(Kernel(write, 1), target, triple, "k"))}
    assert found == ({"expf", "chkstk"} if "windows" in triple else {"expf"})


def test_those_models_reach_every_kernel_that_there_is(models):
    """A function that writes code starts with a `Value`. If one is listed here, add what uses it to `kernels_for`."""
    defined, called, target = set(), set(), X86(8)
    for file in (ROOT / "workbench").rglob("*.py"):
        if "language as k" in (source := file.read_text(encoding="utf-8")):
            functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
            defined |= {
                (file, each.name) for each in functions if ast.unparse(each.args).partition(",")[0].endswith(": Value")
            }
    kernels, before = kernels_for(target, models), sys.gettrace()
    sys.settrace(lambda frame, *_: called.add(frame.f_code))
    try:
        for kernel in kernels:
            k.written("k", target, kernel.arity, kernel.write, kernel.choices)
    finally:
        sys.settrace(before)
    unreached = defined - {(Path(code.co_filename), code.co_name) for code in called}
    assert len(defined) > 20 and not unreached
