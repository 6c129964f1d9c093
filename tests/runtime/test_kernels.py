"""Each kernel against plain PyTorch, for every target. Those for ARM run under qemu."""

import threading

import kernel_runs as runs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from targets import HOST, PLAIN, TARGETS, Emulated, in_process, runs_here
from transformers.activations import ACT2FN

from workbench.kernels.encoder import int8, torch_ops
from workbench.runtime import ops
from workbench.runtime.kernels import attention
from workbench.runtime.kernels.functions import ACTIVATIONS
from workbench.runtime.kernels.program import Program
from workbench.runtime.kernels.steps import Arena
from workbench.runtime.kernels.threads import OwnThreads
from workbench.runtime.kernels.x86 import X86
from workbench.runtime.ops import Attention, Linear, Norm, Quantize, RelativeEmbeddings
from workbench.runtime.ops.panels import exact_precision, round_up

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HOST, reason="needs our kernels")]
seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)
for_each_width = pytest.mark.parametrize("target", PLAIN, ids=str)
# Without VNNI, "int8" widens its bytes, as it must for weights that were rounded on another CPU.
FORMS = [(target, form) for target in PLAIN for form in ("fp32", "bf16", "narrow")]
FORMS += [(target, "bf16" if target.is_native("bf16") else "int8") for target in TARGETS]
FORMS += [(Emulated(8, vnni=True), "narrow")] * isinstance(HOST, X86)
for_each_form = pytest.mark.parametrize(("target", "form"), FORMS, ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def on(target, function, *arguments):
    """One of `kernel_runs`, with tensors for its arrays."""

    def plain(given):
        if isinstance(given, ops.Operator):
            return given.with_arrays(plain)
        return given.numpy() if isinstance(given, torch.Tensor) else given

    arrays = [plain(argument) for argument in arguments]
    found = function(target, *arrays) if runs_here(target) else in_process(target, function, *arrays)
    return [torch.from_numpy(part) for part in found] if isinstance(found, list) else torch.from_numpy(found)


def matmul(target, form, x, weight, bias, zero_point=128, before=None, threads=1, activation=None, write="set"):
    precision, narrow = "int8" if form == "narrow" else form, form == "narrow"
    rounding = None if form == "fp32" else Quantize(precision=precision, zero_point=zero_point, narrow=narrow)
    weight, scales = int8.quantize_weights(weight, narrow) if precision == "int8" else (weight, None)
    op = Linear(weight, bias, activation=activation, scales=scales, output=ops.CHANGE if write == "add" else ops.INNER)
    return on(target, runs.matmul, x, op, rounding, before, write, threads)


def int8_matmul(x, weight, bias, zero_point, narrow):
    (a, a_scales), (b, b_scales) = int8.quantize_tokens(x, zero_point, narrow), int8.quantize_weights(weight, narrow)
    return ((a.double() @ b.double().T) * a_scales[:, None] * b_scales + bias).float()


@for_each_width
@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_weights_that_are_exact_in_16_bits_give_float32s_bits(target, dtype, name):
    weight, bias = (torch.randn(70, 900) * torch.logspace(-7, 0, 900)).to(dtype).float(), torch.randn(71)
    inexact = torch.cat([weight, torch.full((1, 900), 1 / 3)])
    assert [exact_precision(each.numpy()) for each in (weight, inexact)] == [name, "fp32"]
    for count in (1, 11, 50):
        x, before = torch.randn(count, 900), torch.randn(count, 71)
        narrow = matmul(target, "fp32", x, weight, bias[:70], before=before[:, :70], write="add")
        assert torch.equal(narrow, matmul(target, "fp32", x, inexact, bias, before=before, write="add")[:, :70])


@for_each_form
@seeded
@given(st.integers(1, 230), st.integers(1, 900), st.integers(1, 150), st.integers(32, 223), st.integers(1, 3))
def test_linear(target, form, count, width, outputs, zero_point, threads):
    torch.manual_seed(count)
    x, weight, bias = torch.randn(count, width), torch.randn(outputs, width) / width**0.5, torch.randn(outputs)
    residual = torch.randn(count, outputs)
    actual = matmul(target, form, x, weight, bias, zero_point, residual, threads, write="add") - residual
    if form in ("int8", "narrow"):
        errors = (actual - int8_matmul(x, weight, bias, zero_point, form == "narrow")).abs().amax(dim=1)
        assert errors.median() < 1e-5 and errors.max() < 0.02  # a value on a half may be rounded the other way
    else:
        x, weight = (part.bfloat16().float() if form == "bf16" else part for part in (x, weight))
        torch.testing.assert_close(actual, F.linear(x, weight, bias), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("target", "form"), [pair for pair in FORMS if pair[1] in ("int8", "narrow")], ids=str)
@pytest.mark.parametrize("zero_point", [32, 128, 223])
def test_nothing_saturates_or_wraps_even_where_tokens_are_the_weights(target, form, zero_point):
    dense, sparse = torch.randn(20, 128).sign(), torch.randn(40, 128) * (torch.rand(40, 128) < 0.1)
    neighbours = torch.eye(128)[:8] + torch.eye(128)[1:9]
    weight = torch.cat([torch.ones(1, 128), dense, sparse, neighbours, torch.randn(20, 128)])
    x, bias = torch.cat([weight, -weight]), torch.zeros(len(weight))
    expected = int8_matmul(x, weight, bias, zero_point, form == "narrow")
    scale = x.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    assert ((matmul(target, form, x, weight, bias, zero_point) - expected).abs() / scale).max() < 0.03
    assert ((expected - x @ weight.T).abs() / scale).max() < 0.03


@for_each_width
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(target, name):
    x = torch.cat([torch.linspace(-12, 12, 64 * 40), torch.tensor([-1e30, -1e4, -100, 0, 100, 1e4, 1e30, 1e-9] * 8)])
    expected = ACT2FN[name](x.double()).float()
    for exact, error in ((True, 1e-6), (False, 4e-4)):
        torch.testing.assert_close(on(target, runs.activate, x, name, exact), expected, atol=error, rtol=1e-6)


@for_each_width
@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_embeddings_start_at_their_first_row_and_stop_at_their_last(target, is_int8, adds):
    table, scales = int8.quantize_weights(torch.randn(50, 128)) if is_int8 else (torch.randn(50, 128), 1.5)
    ids, before = torch.cat([torch.randint(48, (200,)), torch.tensor([0, 47, 48, 2**31 - 1])]), torch.randn(204, 128)
    rows = (table * (scales[:, None] if is_int8 else scales))[(ids + 2).clamp(max=49)]
    actual = on(target, runs.look_up, before, ids, table, scales, 2, adds)
    torch.testing.assert_close(actual, rows + before if adds else rows, atol=1e-6, rtol=1e-6)


@for_each_width
def test_a_deep_matmul_is_set_in_parts_and_its_norm_added(target):
    x, weight, bias, residual = torch.randn(9, 1700), torch.randn(70, 1700) / 40, torch.randn(70), torch.randn(9, 70)
    scale = torch.randn(70)
    actual = on(target, runs.normed_matmul_added, x, Linear(weight, bias), Norm(scale, None, 1e-2), residual)
    expected = residual + F.rms_norm(F.linear(x, weight, bias), (70,), scale, 1e-2)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


@for_each_width
def test_a_gate(target):
    x, gate, weight = torch.randn(9, 40), torch.randn(9, 70), torch.randn(70, 40)
    actual = matmul(target, "fp32", x, weight, torch.ones(70), before=gate, activation="relu", write="multiply")
    torch.testing.assert_close(actual, (x @ weight.T + 1).relu() * gate, atol=1e-4, rtol=1e-5)


@for_each_form
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(target, form):
    x, weight, bias = torch.randn(8, 70), torch.randn(20, 70), torch.zeros(20)
    clean = matmul(target, form, x, weight, bias, activation="gelu")
    x[3, 40], x[4, 40], x[6] = torch.inf, torch.nan, 0
    x.view(torch.int32)[5, 40] = -1  # a NaN with every bit set
    actual = matmul(target, form, x, weight, bias, activation="gelu")
    assert not actual[3].isfinite().all() and actual[4:6].isnan().all() and not actual[6].any()
    assert torch.equal(actual[[0, 1, 2, 7]], clean[[0, 1, 2, 7]])


@for_each_width
def test_rounding_to_bfloat16_is_torchs_and_keeps_every_nan(target):
    nans = [0x7FC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001, 0x7FFF8000]
    others = [0x7F800000, 0xFF800000, 0x7F7FFFFF, 0x3F808000, 0x3F818000, 0x3F808001, 0x80000000]
    x = torch.randn(2, 64)
    x[1, :13] = torch.from_numpy(np.array(nans + others, np.uint32).view(np.float32))
    _, rounded = on(target, runs.prepare, x, None, Quantize(precision="bf16"))
    torch.testing.assert_close(rounded.view(torch.bfloat16)[:, :64], x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@for_each_width
@pytest.mark.parametrize("norm", [None, "rms", "layer"])
@pytest.mark.parametrize(("head", "pairs"), [(2, 1), (26, 13), (64, 8)])
def test_rotary_turns_the_neighbours_of_its_own_heads_only(target, norm, head, pairs):
    count, size = 80, round_up(head, attention.HEAD_STEP)
    x, angles = torch.randn(count, 4, head), 6 * torch.rand(count, pairs)
    weight, bias = torch.randn(head), torch.randn(head) if norm == "layer" else None
    cosines = F.pad(angles.cos().repeat_interleave(2, dim=1), (0, size - 2 * pairs), value=1)
    sines = F.pad(torch.stack([-angles.sin(), angles.sin()], dim=2).flatten(1), (0, size - 2 * pairs))
    inputs = F.pad(x, (0, size - head)).flatten(1), torch.cat([cosines, sines], dim=1)
    actual = on(target, runs.rotate, *inputs, range(size, 3 * size, size), head, norm and Norm(weight, bias, 1e-2))

    middle = x[:, 1:3]
    if norm == "rms":
        middle[:] = F.rms_norm(middle, (head,), weight, 1e-2)
    elif norm:
        middle[:] = F.layer_norm(middle, (head,), weight, bias, 1e-2)
    points = torch.view_as_complex(middle[..., : 2 * pairs].unflatten(2, (pairs, 2)).contiguous())
    middle[..., : 2 * pairs] = torch.view_as_real(points * torch.exp(1j * angles[:, None])).flatten(2)
    torch.testing.assert_close(actual.unflatten(1, (4, size)), F.pad(x, (0, size - head)), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("count", [1, 35, 36, 71, 72, 96, 97, 107, 108, 193, 1000])
def test_scratch_rows_give_what_a_row_for_each_token_gives(threads, count):
    """The counts lie either side of where threads share out tokens in place of outputs, and of a block's size."""
    x, up, down = torch.randn(count, 70), torch.randn(130, 70) / 8, torch.randn(70, 130) / 8
    block = Norm(torch.ones(70), None, 1e-2), Linear(up, None, activation="relu"), Linear(down, None)
    whole, reused = (
        on(HOST, runs.feed_forward, x, *block, threads, rows) for rows in ((), (runs.NORMED, runs.ROUNDED))
    )
    assert torch.equal(reused, whole)
    torch.testing.assert_close(reused, (F.rms_norm(x, (70,), eps=1e-2) @ up.T).relu() @ down.T, atol=2e-5, rtol=1e-5)


@for_each_width
@seeded
@given(st.integers(1, 80), st.integers(2, 300), st.booleans(), st.sampled_from([0.0, 100.0]))
def test_norms(target, count, width, is_rms, mean):
    torch.manual_seed(width)
    x, weight, bias = torch.randn(count, width) + mean, torch.randn(width), torch.randn(width)
    actual, _ = on(target, runs.prepare, x, Norm(weight, None if is_rms else bias, 1e-2), None)
    expected = F.rms_norm(x, (width,), weight, 1e-2) if is_rms else F.layer_norm(x, (width,), weight, bias, 1e-2)
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=1e-5)


@for_each_width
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
def test_attention(target, causal, window, reach, relative, lengths, head, heads, holes):
    torch.manual_seed(head)
    heads = (heads[0], heads[0]) if relative else heads
    embeddings = RelativeEmbeddings(*torch.randn(2, heads[0], 40, head), torch.arange(79) // 2) if relative else None
    bias = torch.randn(heads[0], 2 * reach + 1) if reach else None
    spec = Attention(None, bool(causal), window, bias, embeddings, heads=heads[0], key_heads=heads[1], head_width=head)
    qkv, size = 2 * torch.randn(sum(lengths), heads[0] + 2 * heads[1], head), round_up(head, attention.HEAD_STEP)
    columns = torch.cat([(1 + 7 * (torch.rand(length) < 0.1 * holes)).cumsum(0) for length in lengths])
    actual = on(target, runs.attend, F.pad(qkv, (0, size - head)), spec, lengths, columns)
    expected = torch_ops.Segments(lengths, columns).attend(*qkv.split([*heads, heads[1]], dim=1), spec)
    torch.testing.assert_close(actual.unflatten(1, (-1, size))[..., :head], expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("target", [each for each in dict.fromkeys([PLAIN[0], HOST]) if each.has_int16], ids=str)
@pytest.mark.parametrize(("window", "head", "longest"), [(None, 64, 4100), (None, 256, 129), (37, 26, 600)])
def test_attention_in_int16(target, window, head, longest):
    """One channel is far larger than the rest, and in one row every sum is as large as it can be."""
    torch.manual_seed(head)
    lengths, bias = [1, 131, 7, longest], torch.randn(2, 19) if window else None
    spec = Attention(None, False, window, bias, heads=2, key_heads=1, head_width=head)
    qkv, size = torch.randn(sum(lengths), 4, head), round_up(head, attention.HEAD_STEP)
    qkv[:, 2:, 0] *= 300
    qkv[:, :2, 0] /= 300
    qkv[1:131], qkv[131, :2], qkv[131, 2:], qkv[132, 3, 1] = 1.0, 1.0, -1.0, torch.nan
    columns = torch.cat([(1 + 7 * (torch.rand(length) < 0.02 * bool(window))).cumsum(0) for length in lengths])
    actual = on(target, runs.attend, F.pad(qkv, (0, size - head)), spec, lengths, columns, True)
    actual, expected = actual.unflatten(1, (-1, size))[..., :head], torch_ops.Segments(lengths, columns)
    expected = expected.attend(*qkv.nan_to_num().split([2, 1, 1], dim=1), spec)
    assert actual[132:139, :, 1].isnan().all() and actual.isnan().sum() == 14
    errors = (actual - expected).nan_to_num().norm(dim=0) / expected.norm(dim=0)  # of each channel
    assert 1e-5 < errors.max() < 3e-3


def test_threads_of_python_share_a_program_and_denormals_are_kept_for_others():
    arena, weight = Arena(), torch.randn(64, 64).numpy()
    steps = runs.linear_steps(arena, HOST, Linear(weight, None), (0, 1))
    program, right = Program(HOST, OwnThreads(HOST, 2), steps, {0: 64, 1: 64}, ()), []

    def work(value):
        for _ in range(200):
            with program.workspace(50) as space:
                space.rows[0][:50, :64] = value
                program.run(space, range(1), attention.segments([50], None), np.arange(50)[None])
                right.append(np.allclose(space.rows[1][:50, :64], value * weight.sum(axis=1), atol=1e-4))

    threads = [threading.Thread(target=work, args=(value,)) for value in (1.0, 2.0)]
    for thread in threads:
        thread.start()
    work(3.0)
    for thread in threads:
        thread.join()
    assert right == [True] * 600 and torch.tensor(1e-30) * 1e-10 > 0
