"""The x86 kernels against plain PyTorch, for every instruction set: those that this CPU lacks are emulated."""

import ctypes
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from emulation import emulating
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.activations import ACT2FN
from workbench.kernels.encoder.x86 import InstructionSet, attention, linear, tokens
from workbench.kernels.encoder.x86 import language as k
from workbench.kernels.encoder.x86.functions import ACTIVATIONS
from workbench.kernels.encoder.x86.program import Program
from workbench.kernels.encoder.x86.steps import Arena, round_up

from workbench.kernels.encoder import int8, torch_ops
from workbench.runtime.ops import Attention, Linear, Norm, Quantize, RelativeEmbeddings

HOST = x86.host()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HOST, reason="needs x86-64 with AVX2")]
PLAIN = [InstructionSet(lanes) for lanes in (8, 16) if HOST and lanes <= HOST.lanes]
seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)
SOURCE, NORMED, ROUNDED, TARGET = range(4)
REAL = {"intrinsic": k.intrinsic, "_features": k._features}


@pytest.fixture(autouse=True, scope="module")
def emulated_instructions():
    with emulating():
        yield


def run(isa, steps, inputs, widths, lengths=None, columns=None, threads=1, scratch=()):
    """`inputs` fills some buffers. Gives them all."""
    count, before = len(inputs[SOURCE]), torch.get_num_threads()
    program = Program(isa, steps, dict(enumerate(widths)), scratch)
    torch.set_num_threads(threads)
    space = program.workspace(count)
    torch.set_num_threads(before)
    for buffer, values in inputs.items():
        space.rows[buffer][:count, : values.shape[1]] = values
    segments = attention.segments(lengths or [count], columns)
    program.run(space, range(len(steps)), segments, np.arange(count) if columns is None else columns)
    return [torch.from_numpy(space.rows[buffer][:count, :width]) for buffer, width in enumerate(widths)]


def float_steps(arena, isa, weight, bias, buffers, activation=None):
    return list(linear.linear(arena, isa, Linear(weight, bias, activation=activation), buffers, None, "set"))


def matmul(isa, precision, x, weight, bias, zero_point=128, target=None, threads=1, activation=None, write="set"):
    arena, (outputs, width) = Arena(), weight.shape
    rounding = None if precision == "fp32" else Quantize(precision=precision, zero_point=zero_point)
    weight, scales = int8.quantize_weights(weight, not isa.vnni) if precision == "int8" else (weight, None)
    op = Linear(weight, bias, activation=activation, scales=scales)
    steps = [tokens.prepare(arena, width, (SOURCE, NORMED, ROUNDED), None, rounding)]
    steps += linear.linear(arena, isa, op, (ROUNDED if rounding else SOURCE, TARGET), rounding, write)
    inputs = {SOURCE: x} | ({} if target is None else {TARGET: target})
    return run(isa, steps, inputs, [width] * 3 + [outputs], threads=threads)[TARGET]


def int8_matmul(x, weight, bias, zero_point, narrow):
    (a, a_scales), (b, b_scales) = int8.quantize_tokens(x, zero_point, narrow), int8.quantize_weights(weight, narrow)
    return ((a.double() @ b.double().T) * a_scales[:, None] * b_scales + bias).float()


def forms():
    for plain in PLAIN:
        yield from ((plain, "fp32"), (plain, "int8"), (InstructionSet(plain.lanes, vnni=True), "int8"))
        yield from [(InstructionSet(16, bf16=True), "bf16")] * (plain.lanes == 16)


@pytest.mark.parametrize(("isa", "precision"), list(forms()), ids=str)
@seeded
@given(st.integers(1, 230), st.integers(1, 900), st.integers(1, 150), st.integers(32, 223), st.integers(1, 3))
def test_linear(isa, precision, count, width, outputs, zero_point, threads):
    torch.manual_seed(count)
    x, weight, bias = torch.randn(count, width), torch.randn(outputs, width) / width**0.5, torch.randn(outputs)
    residual = torch.randn(count, outputs)
    actual = matmul(isa, precision, x, weight, bias, zero_point, residual, threads, write="add") - residual
    if precision == "int8":
        errors = (actual - int8_matmul(x, weight, bias, zero_point, not isa.vnni)).abs().amax(dim=1)
        assert errors.median() < 1e-5 and errors.max() < 0.02  # a value on a half may be rounded the other way
    else:
        x, weight = (part.bfloat16().float() if precision == "bf16" else part for part in (x, weight))
        torch.testing.assert_close(actual, F.linear(x, weight, bias), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("isa", PLAIN, ids=str)
@pytest.mark.parametrize("zero_point", [32, 128, 223])
def test_without_vnni_nothing_saturates_or_wraps_even_where_tokens_are_the_weights(isa, zero_point):
    torch.manual_seed(0)
    dense, sparse = torch.randn(20, 128).sign(), torch.randn(40, 128) * (torch.rand(40, 128) < 0.1)
    neighbours = torch.eye(128)[:8] + torch.eye(128)[1:9]
    weight = torch.cat([torch.ones(1, 128), dense, sparse, neighbours, torch.randn(20, 128)])
    x, bias = torch.cat([weight, -weight]), torch.zeros(len(weight))
    expected = int8_matmul(x, weight, bias, zero_point, True)
    scale = x.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    assert ((matmul(isa, "int8", x, weight, bias, zero_point) - expected).abs() / scale).max() < 0.03
    assert ((expected - x @ weight.T).abs() / scale).max() < 0.03


@pytest.mark.parametrize(("precision", "instruction"), [("int8", "vpdpbusd"), ("bf16", "vdpbf16ps")])
@pytest.mark.parametrize("lanes", [8, 16])
def test_the_real_instructions_compile(monkeypatch, precision, instruction, lanes):
    for name, real in REAL.items():
        monkeypatch.setattr(k, name, real)
    isa = InstructionSet(16 if precision == "bf16" else lanes, vnni=True, bf16=precision == "bf16")
    module, machine = k.lower(linear._multiply, isa, 8, precision)
    assembly = machine.emit_assembly(module)
    assert assembly.count(instruction) >= sum(range(7)) * (4 if isa.lanes == 16 else 2)
    assert ("zmm" in assembly) == (isa.lanes == 16)


@pytest.mark.parametrize("isa", PLAIN, ids=str)
@pytest.mark.parametrize("name", ["gelu", "gelu_new", "silu", "quick_gelu", "relu"])
def test_activations(isa, name):
    x = torch.cat([torch.linspace(-12, 12, 64 * 40), torch.tensor([-1e30, -1e4, -100, 0, 100, 1e4, 1e30, 1e-9] * 8)])
    expected = ACT2FN[name](x.double()).float()
    for exact, error in ((True, 1e-6), (False, 4e-4)):
        actual = torch.empty_like(x)

        def kernel(source, target, exact=exact):
            for offset in k.loop(0, x.nbytes, isa.register):
                k.store(target + offset, ACTIVATIONS[name](k.load(source + offset), exact))

        call(k.compiled(kernel, isa, 2), x, actual)
        torch.testing.assert_close(actual, expected, atol=error, rtol=1e-6)


def call(address, *tensors):
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(tensors))(address)(*(tensor.data_ptr() for tensor in tensors))


@pytest.mark.parametrize("isa", PLAIN, ids=str)
def test_a_deep_matmul_is_set_in_parts_and_its_norm_added(isa):
    x, weight, bias, residual = torch.randn(9, 1700), torch.randn(70, 1700) / 40, torch.randn(70), torch.randn(9, 70)
    arena, scale = Arena(), torch.randn(70)
    steps = float_steps(arena, isa, weight, bias, (SOURCE, NORMED))
    steps.append(tokens.add_normed(arena, (NORMED, TARGET), Norm(scale, None, 1e-2)))
    actual = run(isa, steps, {SOURCE: x, NORMED: residual, TARGET: residual}, [1700, 70, 1, 70])[TARGET]
    expected = residual + F.rms_norm(F.linear(x, weight, bias), (70,), scale, 1e-2)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


def test_a_gate():
    x, gate, weight = torch.randn(9, 40), torch.randn(9, 70), torch.randn(70, 40)
    actual = matmul(PLAIN[-1], "fp32", x, weight, torch.ones(70), target=gate, activation="relu", write="multiply")
    torch.testing.assert_close(actual, (x @ weight.T + 1).relu() * gate, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(precision, bad):
    x, weight, bias = torch.randn(8, 70), torch.randn(20, 70), torch.zeros(20)
    clean = matmul(PLAIN[-1], precision, x, weight, bias, activation="gelu")
    x[3, 40], x[5] = bad, 0
    actual = matmul(PLAIN[-1], precision, x, weight, bias, activation="gelu")
    assert not actual[3].isfinite().all() and not actual[5].any() and torch.equal(actual[:3], clean[:3])


@pytest.mark.parametrize("isa", PLAIN, ids=str)
def test_rounding_to_bfloat16_is_torchs_and_keeps_every_nan(isa):
    nans = [0x7FC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001, 0x7FFF8000]
    others = [0x7F800000, 0xFF800000, 0x7F7FFFFF, 0x3F808000, 0x3F818000, 0x3F808001, 0x80000000]
    x = torch.randn(2, 64)
    x[1, :13] = torch.from_numpy(np.array(nans + others, np.uint32).view(np.float32))
    step = tokens.prepare(Arena(), 64, (SOURCE, NORMED, ROUNDED), None, Quantize(precision="bf16"))
    rounded = run(isa, [step], {SOURCE: x}, [64, 64, 32])[ROUNDED].contiguous().view(torch.bfloat16)
    torch.testing.assert_close(rounded, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not (HOST and HOST.lanes == 16), reason="needs AVX-512")
def test_a_nan_goes_through_a_matmul_in_bfloat16_and_spoils_no_other_token():
    x, isa = torch.randn(8, 70), InstructionSet(16, bf16=True)
    x.view(torch.int32)[3, 40] = -1  # a NaN with every bit set
    actual = matmul(isa, "bf16", x, torch.randn(20, 70), torch.zeros(20))
    assert actual[3].isnan().all() and actual[torch.arange(8) != 3].isfinite().all()


@pytest.mark.parametrize("isa", PLAIN, ids=str)
@pytest.mark.parametrize("norm", [None, "rms", "layer"])
@pytest.mark.parametrize(("head", "pairs"), [(2, 1), (26, 13), (64, 8)])
def test_rotary_turns_the_neighbours_of_its_own_heads_only(isa, norm, head, pairs):
    count, size, arena = 80, round_up(head, attention.HEAD_STEP), Arena()
    x, angles = torch.randn(count, 4, head), 6 * torch.rand(count, pairs)
    weight, bias = torch.randn(head), torch.randn(head) if norm == "layer" else None
    cosines = F.pad(angles.cos().repeat_interleave(2, dim=1), (0, size - 2 * pairs), value=1)
    sines = F.pad(torch.stack([-angles.sin(), angles.sin()], dim=2).flatten(1), (0, size - 2 * pairs))
    step = tokens.rotate(arena, 0, range(size, 3 * size, size), head, norm and Norm(weight, bias, 1e-2), 1)
    inputs = {0: F.pad(x, (0, size - head)).flatten(1), 1: torch.cat([cosines, sines], dim=1)}
    actual = run(isa, [step], inputs, [4 * size, 2 * size], threads=2)[0].unflatten(1, (4, size))

    middle = x[:, 1:3]
    if norm:
        middle[:] = (
            F.rms_norm(middle, (head,), weight, 1e-2)
            if bias is None
            else F.layer_norm(middle, (head,), weight, bias, 1e-2)
        )
    points = torch.view_as_complex(middle[..., : 2 * pairs].unflatten(2, (pairs, 2)).contiguous())
    middle[..., : 2 * pairs] = torch.view_as_real(points * torch.exp(1j * angles[:, None])).flatten(2)
    torch.testing.assert_close(actual, F.pad(x, (0, size - head)), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("count", [1, 35, 36, 71, 72, 96, 97, 107, 108, 193, 1000])
def test_scratch_rows_give_what_a_row_for_each_token_gives(threads, count):
    """The counts lie either side of where threads share out tokens in place of outputs, and of a block's size."""
    x, up, down, arena = torch.randn(count, 70), torch.randn(130, 70) / 8, torch.randn(70, 130) / 8, Arena()
    steps = [tokens.prepare(arena, 70, (SOURCE, NORMED, ROUNDED), Norm(torch.ones(70), None, 1e-2), None)]
    steps += float_steps(arena, PLAIN[-1], up, None, (NORMED, ROUNDED), "relu")
    steps += float_steps(arena, PLAIN[-1], down, None, (ROUNDED, TARGET))
    whole, reused = (
        run(PLAIN[-1], steps, {SOURCE: x}, [70, 70, 130, 70], threads=threads, scratch=scratch)[TARGET]
        for scratch in ((), (NORMED, ROUNDED))
    )
    assert torch.equal(reused, whole)
    torch.testing.assert_close(reused, (F.rms_norm(x, (70,), eps=1e-2) @ up.T).relu() @ down.T, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("isa", PLAIN, ids=str)
@seeded
@given(st.integers(1, 80), st.integers(2, 300), st.booleans(), st.sampled_from([0.0, 100.0]))
def test_norms(isa, count, width, is_rms, mean):
    torch.manual_seed(width)
    x, weight, bias, arena = torch.randn(count, width) + mean, torch.randn(width), torch.randn(width), Arena()
    step = tokens.prepare(arena, width, (SOURCE, NORMED, ROUNDED), Norm(weight, None if is_rms else bias, 1e-2), None)
    expected = F.rms_norm(x, (width,), weight, 1e-2) if is_rms else F.layer_norm(x, (width,), weight, bias, 1e-2)
    torch.testing.assert_close(run(isa, [step], {SOURCE: x}, [width] * 3)[NORMED], expected, atol=5e-4, rtol=1e-5)


@pytest.mark.parametrize("isa", PLAIN, ids=str)
@pytest.mark.parametrize(
    ("causal", "window", "reach", "relative"),
    [(0, None, 0, 0), (1, None, 0, 0), (0, 5, 0, 0), (0, None, 9, 0), (1, 40, 3, 0), (0, None, 0, 1)],
)
@seeded
@given(
    st.lists(st.integers(1, 220), min_size=1, max_size=3),
    st.sampled_from([2, 16, 26, 64]),
    st.sampled_from([(1, 1), (3, 3), (4, 2)]),
    st.booleans(),
)
def test_attention(isa, causal, window, reach, relative, lengths, head, heads, holes):
    torch.manual_seed(head)
    heads = (heads[0], heads[0]) if relative else heads
    embeddings = RelativeEmbeddings(*torch.randn(2, heads[0], 40, head), torch.arange(79) // 2) if relative else None
    bias = torch.randn(heads[0], 2 * reach + 1) if reach else None
    spec = Attention(None, bool(causal), window, bias, embeddings, heads=heads[0], key_heads=heads[1], head_width=head)
    arena, size = Arena(), round_up(head, attention.HEAD_STEP)
    qkv = 2 * torch.randn(sum(lengths), heads[0] + 2 * heads[1], head)
    columns = torch.cat([(1 + 7 * (torch.rand(length) < 0.1 * holes)).cumsum(0) for length in lengths])
    step, rows = attention.attention(arena, (0, 1), spec), F.pad(qkv, (0, size - head)).flatten(1)
    actual = run(isa, [step], {SOURCE: rows}, [rows.shape[1], heads[0] * size], lengths, columns.numpy(), 2)[1]
    expected = torch_ops.Segments(lengths, columns).attend(*qkv.split([*heads, heads[1]], dim=1), spec)
    torch.testing.assert_close(actual.unflatten(1, (-1, size))[..., :head], expected, atol=5e-5, rtol=1e-4)


def test_threads_of_python_share_a_program_and_denormals_are_kept_for_others():
    arena, weight = Arena(), torch.randn(64, 64)
    steps = float_steps(arena, HOST, weight, None, (0, 1))
    program, right = Program(HOST, steps, {0: 64, 1: 64}, ()), []

    def work(value):
        for _ in range(200):
            (space := program.workspace(50)).rows[0][:50, :64] = value
            program.run(space, range(1), attention.segments([50], None), np.arange(50))
            right.append(np.allclose(space.rows[1][:50, :64], value * weight.sum(dim=1), atol=1e-4))

    threads = [threading.Thread(target=work, args=(value,)) for value in (1.0, 2.0)]
    for thread in threads:
        thread.start()
    work(3.0)
    for thread in threads:
        thread.join()
    assert right == [True] * 600 and torch.tensor(1e-30) * 1e-10 > 0
