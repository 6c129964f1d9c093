"""Every path of every jagged operator against the reference, and the reference against independent answers.

The Triton path runs on a GPU if there is one, and under Triton's interpreter otherwise.
"""

import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import kernel_runs
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from targets import HOST, LINUX_ON_ARM, PLAIN, in_process, machine_code, runs_here

import workbench as wb
from workbench.kernels import cpu, library, offsets, reference, threads
from workbench.kernels.cpu import launch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on masked lanes
kernels, ops = wb.kernels, torch.ops.workbench
HAS_GPU = torch.cuda.is_available()
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float64: 1e-12}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LENGTHS = st.lists(st.sampled_from([0, 0, 1, 2, 5, 16, 17, 49, 70]), max_size=5)
LIMITS = st.sampled_from([None, 0, 1, 3, 20, 2**40])


def seeded(examples):
    shared = [HealthCheck.function_scoped_fixture]  # the examples may share `device`
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=shared)


@pytest.fixture(params=[pytest.param("ours", marks=pytest.mark.slow), "triton"])
def device(request, monkeypatch):
    """Where to put tensors so that the public operators take this path."""
    if request.param == "ours":
        return "cpu"
    cuda = pytest.importorskip("workbench.kernels.cuda")
    if HAS_GPU:
        return "cuda"
    monkeypatch.setattr(library, "backend", lambda *_: cuda)
    return "cpu"


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def interpreted():
    return library.backend(torch.device("cpu"), torch.float32) is not cpu


def edges(lengths, device="cpu", dtype=torch.int64):
    return torch.tensor([0, *lengths]).cumsum(0).to(device, dtype)


def values(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def same(actual, expected, scale=1.0):
    tolerance = TOLERANCES[actual.dtype]
    expected = expected.to(actual.dtype)
    torch.testing.assert_close(actual, expected, atol=tolerance * scale, rtol=tolerance, equal_nan=True)


def same_as_reference(name, tensors, *rest, scale=1.0):
    """In its output, and in the gradient of each tensor."""
    results = []
    for module, cast in ((kernels, torch.Tensor.detach), (reference, torch.Tensor.double)):
        with torch.enable_grad():
            inputs = [cast(x).requires_grad_() for x in tensors]
            output = getattr(module, name)(*inputs, *rest)
            grad = values(*output.shape, dtype=tensors[0].dtype, seed=9).to(output)
            results.append([output, *torch.autograd.grad(output, inputs, grad)])
    assert results[0][0].dtype == tensors[0].dtype
    for actual, expected in zip(*results, strict=True):
        same(actual, expected, scale)


def usable(dtype, device, products=False):
    if dtype == torch.bfloat16 and device == "cuda":
        return torch.cuda.get_device_capability() >= (8, 0)
    return not (dtype == torch.bfloat16 and products and interpreted())  # it would multiply the bits as integers


def test_softmax_by_hand(device):
    x, cuts = torch.tensor([0.0, 0, 1, 2, 3], device=device), edges([2, 0, 3], device)
    for softmax in (kernels.jagged_softmax, reference.jagged_softmax):
        assert softmax(x, cuts).tolist() == pytest.approx([0.5, 0.5, 0.090031, 0.244728, 0.665241], abs=1e-6)
        with torch.enable_grad():
            cut = softmax(x.requires_grad_(), cuts, 2)
            (grad,) = torch.autograd.grad(cut, x, torch.tensor([1, 0, 1, 0, math.nan], device=device))
        assert cut.tolist() == pytest.approx([0.5, 0.5, 0.268941, 0.731059, 0], abs=1e-6)
        assert grad.tolist() == pytest.approx([0.25, -0.25, 0.196612, -0.196612, 0], abs=1e-6)


def test_the_other_references_by_hand():
    x, cuts = torch.tensor([[1.0], [2], [3], [4]]), edges([1, 0, 3])
    dense = reference.jagged_to_padded_dense(x, cuts, 2, -1)
    assert dense.squeeze(2).tolist() == [[1, -1], [-1, -1], [2, 3]]
    assert reference.dense_to_jagged(dense, cuts).flatten().tolist() == [1, 2, 3, 0]
    assert reference.jagged_jagged_bmm(x, x + 1, cuts, 2).flatten().tolist() == [2, 0, 18]
    blind = torch.zeros(4, 1, 1)
    assert reference.jagged_attention(blind, blind, x[:, None], cuts, True).flatten().tolist() == [1, 2, 2.5, 3]


@pytest.mark.parametrize("dtype", DTYPES)
@seeded(8)
@example(lengths=[70, 0, 5, 17], columns=(2, 2), limit=20)
@given(lengths=LENGTHS, columns=st.sampled_from([(), (1,), (2,), (3,), (8,), (2, 2), (37,), (64,)]), limit=LIMITS)
def test_softmax(device, dtype, lengths, columns, limit):
    if usable(dtype, device):
        x = values(sum(lengths), *columns, dtype=dtype, device=device)
        same_as_reference("jagged_softmax", [x], edges(lengths, device), limit, scale=0.5)


@pytest.mark.parametrize("dtype", DTYPES)
@seeded(5)
@example(lengths=[49, 0, 5], m=6, n=70, limit=None)
@given(lengths=LENGTHS, m=st.sampled_from([1, 2, 6, 33]), n=st.sampled_from([1, 16, 70]), limit=LIMITS)
def test_bmm(device, dtype, lengths, m, n, limit):
    if usable(dtype, device, products=True):
        x, y = (values(sum(lengths), width, dtype=dtype, device=device, seed=width) for width in (m, n))
        same_as_reference("jagged_jagged_bmm", [x, y], edges(lengths, device, torch.int32), limit)


@seeded(20)
@given(
    lengths=LENGTHS,
    columns=st.sampled_from([(), (3,), (2, 4), (130,)]),
    length=st.sampled_from([0, 1, 6, 75]),
    fill=st.sampled_from([0, -1.5, -math.inf]),
    dtype=st.sampled_from(DTYPES[:2] if HAS_GPU else DTYPES),
)
def test_padding_and_unpadding(device, lengths, columns, length, fill, dtype):
    x, cuts = values(sum(lengths), *columns, dtype=dtype, device=device), edges(lengths, device)
    same_as_reference("jagged_to_padded_dense", [x], cuts, length, fill, scale=0)
    dense = values(len(lengths), length, *columns, dtype=dtype, device=device)
    same_as_reference("dense_to_jagged", [dense], cuts, scale=0)


def test_ids_are_padded_exactly(device):
    ids, cuts = torch.tensor([2**62 + 1, 7, 8], device=device), edges([1, 2], device)
    dense = kernels.jagged_to_padded_dense(ids, cuts, 2, -100)
    assert dense.tolist() == [[2**62 + 1, -100], [7, 8]]
    assert kernels.dense_to_jagged(dense, cuts, 3).tolist() == ids.tolist()


@seeded(10)
@example(lengths=[3, 1, 0, 2, 1, 3, 2], causal=True, scale=None, dtype=torch.float32)  # sorted, on a CPU
@given(lengths=LENGTHS, causal=st.booleans(), scale=st.sampled_from([None, 0.1]), dtype=st.sampled_from(DTYPES))
@pytest.mark.slow
def test_attention(device, lengths, causal, scale, dtype):
    if usable(dtype, device, products=True):
        qkv = values(sum(lengths), 3, 2, 12, dtype=dtype, device=device).unbind(1)
        rest = edges(lengths, device), causal, scale
        same(kernels.jagged_attention(*qkv, *rest), reference.jagged_attention(*(x.double() for x in qkv), *rest))


@pytest.mark.parametrize("lengths", [[], [0, 0], [3, 0, 4]])
def test_strided_wide_and_empty_inputs(device, lengths):
    x = values(1000, sum(lengths), device=device).T
    cuts = edges(lengths, device, torch.int32).repeat_interleave(2)[::2]
    same_as_reference("jagged_softmax", [x], cuts)
    same_as_reference("jagged_softmax", [x[:, :0]], cuts)
    same_as_reference("jagged_jagged_bmm", [x[:, :2], x[:, 1:9:2]], cuts)
    same_as_reference("jagged_jagged_bmm", [x[:, :0], x[:, :3]], cuts)
    same_as_reference("jagged_to_padded_dense", [x], cuts, 3)


@pytest.mark.parametrize(("width", "limit"), [(7, None), (32, 700)])
@pytest.mark.slow
def test_extreme_values_stay_in_their_segment_and_column(device, width, limit):
    lengths = [3, 1300, 0, 300, 600]  # on the Triton path, the long ones are split, and 300 is over one tile
    x = values(sum(lengths), width, device=device)
    for part in filter(len, x.split(lengths)):
        part[:, 0], part[:, 1], part[:-1, 2] = part[:, 0].sign() * 1e4, -math.inf, -math.inf
        part[1, 3], part[0, 4] = math.inf, -math.inf
    x[1, 5] = x[600, 6] = math.nan
    cuts = edges(lengths, device)
    same_as_reference("jagged_softmax", [x], cuts, limit, scale=0.01)
    weights = kernels.jagged_softmax(x, cuts)
    assert weights[:, 5].isnan().nonzero().flatten().tolist() == [0, 1, 2]
    assert weights[0, 4] == 0


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.slow
def test_our_kernels_round_half_precision_as_torch_does(dtype):
    x, y = values(2, 500, 1, dtype=dtype)
    x[:3, 0] = torch.tensor([math.nan, math.inf, 1e-7])
    product = kernels.jagged_jagged_bmm(x, y, torch.arange(501))
    torch.testing.assert_close(product[:, 0], x * y, atol=0, rtol=0, equal_nan=True)


@pytest.mark.slow
def test_our_exponentials_are_accurate_over_their_range():
    x = torch.stack([torch.zeros(5000), torch.linspace(-86, 0, 5000)])
    torch.testing.assert_close(kernels.jagged_softmax(x, edges([2])), x.double().softmax(0).float(), atol=0, rtol=5e-7)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_many_segments_and_one_of_a_million_rows(where):
    x = values(1_050_000, 5, device=where)
    for length in (15, len(x)):
        cuts, dense = torch.arange(0, len(x) + 1, length, device=where), x.view(-1, length, 5)
        weights = kernels.jagged_softmax(x, cuts)
        torch.testing.assert_close(weights, dense.double().softmax(1).float().view_as(x), atol=0, rtol=1e-5)
        assert torch.equal(kernels.jagged_to_padded_dense(x, cuts, length), dense)
        assert torch.equal(kernels.dense_to_jagged(dense, cuts), x)
        same(
            kernels.jagged_jagged_bmm(weights[:, :1], x, cuts),
            weights.view_as(dense)[..., :1].mT.double() @ dense.double(),
        )


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_attention_over_many_segments(where):
    x = values(3 * 70_000, 16, device=where)[:, None]
    dense = x.view(-1, 3, 16).double()
    expected = (dense @ dense.mT / 4).softmax(2) @ dense
    same(kernels.jagged_attention(x, x, x, torch.arange(0, len(x) + 1, 3, device=where)), expected.view_as(x))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_places_past_32_bits(where):
    """Only the last rows are in a segment, so on a CPU the 4 GiB before them are never touched."""
    x = torch.empty(2**24 + 40, 128, dtype=torch.float16, device=where)
    x[-40:] = tail = values(40, 128, dtype=x.dtype, device=where)
    far, near = edges([25, 15], where) + 2**24, edges([25, 15], where)
    same(kernels.jagged_softmax(x, far, check=False)[-40:], reference.jagged_softmax(tail, near))
    same(kernels.jagged_jagged_bmm(x, x, far, check=False), reference.jagged_jagged_bmm(tail, tail, near))
    dense = kernels.jagged_to_padded_dense(x, far, 25, check=False)
    assert torch.equal(kernels.dense_to_jagged(dense, far, len(x), check=False)[-40:], tail)


def test_triton_places_past_32_bits_under_the_interpreter():
    cuda = pytest.importorskip("workbench.kernels.cuda")
    if HAS_GPU:
        pytest.skip("the test above runs on this GPU")
    x, far = torch.empty(2**24 + 40, 128, dtype=torch.float16), edges([25, 15], dtype=torch.int32) + 2**24
    x[-40:] = values(40, 128, dtype=x.dtype)
    dense = cuda.jagged_to_padded_dense(x, far, 25)
    assert torch.equal(dense, reference.jagged_to_padded_dense(x[-40:], far - 2**24, 25))
    same(cuda.jagged_jagged_bmm(x, x, far), dense.mT.float() @ dense.float())


CALLS = {
    "softmax": lambda x, cuts, **check: kernels.jagged_softmax(x, cuts, **check),
    "pad": lambda x, cuts, **check: kernels.jagged_to_padded_dense(x, cuts, 4, **check),
    "unpad": lambda x, cuts, **check: kernels.dense_to_jagged(x.view(3, 2, 4), cuts, 6, **check),
    "bmm": lambda x, cuts, **check: kernels.jagged_jagged_bmm(x, x, cuts, **check),
    "attention": lambda x, cuts, **check: kernels.jagged_attention(*[x[:, None]] * 3, cuts, **check),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("cuts", "cause"),
    [
        ([0, 2**50, 2, 6], "never fall, but offsets.1. is"),
        ([-(2**50), 2, 2, 6], "start at 0"),
        ([0, 2, 2, 2**50], "end at the number of rows, 6"),
        ([0, 2, 2, 5], "end at the number of rows, 6, not at 5"),
    ],
)
def test_wrong_offsets_are_refused_or_else_clamped(device, call, cuts, cause):
    x, cuts = values(6, 4, device=device), torch.tensor(cuts, device=device)
    with pytest.raises(ValueError, match=cause):
        CALLS[call](x, cuts)
    # Unclamped, most of these would end the process.
    assert CALLS[call](x, cuts, check=False).cpu().shape == CALLS[call](x, edges([2, 0, 4], device)).shape


def test_checked_offsets_are_read_again_only_after_a_change(monkeypatch):
    reads, read = [], offsets._read
    monkeypatch.setattr(offsets, "_read", lambda *given: reads.append(1) or read(*given))
    cuts = edges([2, 5])
    for _ in range(3):
        offsets.verify_once(cuts, 7)
    assert (len(reads), offsets.known_longest(cuts, 7)) == (1, 5)
    with pytest.raises(ValueError, match="end at"):
        offsets.verify_once(cuts, 8)
    cuts[1] = 9
    with pytest.raises(ValueError, match="never fall"):
        offsets.verify_once(cuts, 7)


def test_a_stale_longest_length_changes_no_result(device):
    x, cuts = values(900, 2, device=device), edges([450, 450], device)
    offsets.verify_once(cuts, 900)
    cuts.data[1] = 1  # which torch does not count as a write
    same(kernels.jagged_softmax(x, cuts), reference.jagged_softmax(x, cuts))


@pytest.mark.cuda
@pytest.mark.parametrize("call", CALLS)
def test_no_wait_for_the_device_and_capture_in_a_graph(call):
    x, cuts = values(6, 4, device="cuda"), edges([2, 0, 4], "cuda")
    expected, graph = CALLS[call](x, cuts), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        CALLS[call](x, cuts)
        CALLS[call](x, cuts.clone(), check=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        output = CALLS[call](x, cuts.clone())
    graph.replay()
    assert torch.equal(output, expected)


X, CUTS = torch.zeros(3, 2), torch.tensor([0, 3])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: kernels.jagged_softmax(X, [0, 3]), "int32 or int64 tensor .* not list"),
        (lambda: kernels.jagged_softmax(X, CUTS.float()), "not torch.float32 of shape"),
        (lambda: kernels.jagged_softmax(X, CUTS[:0]), r"of shape \(0,\)"),
        (lambda: kernels.jagged_softmax(X.long(), CUTS), "not torch.int64"),
        (lambda: kernels.jagged_softmax(X[0, 0], CUTS), r"values must be a tensor of shape \(rows"),
        (lambda: kernels.jagged_softmax(X.to("meta"), CUTS), "values is on meta and offsets on cpu"),
        (lambda: kernels.jagged_softmax(X, CUTS, -1), "max_length must be a whole number"),
        (lambda: kernels.jagged_softmax(X, CUTS, 2.5), "max_length must be a whole number"),
        (lambda: kernels.jagged_to_padded_dense(X, CUTS, None), "needs a max_length"),
        (lambda: kernels.jagged_to_padded_dense(X.long(), CUTS, 2, -math.inf), "cannot be padded with -inf"),
        (lambda: kernels.jagged_to_padded_dense(X.half(), CUTS, 2, -1e9), "cannot be padded with -1000000000"),
        (lambda: kernels.dense_to_jagged(X, CUTS), "dense has 3 segments, but offsets mark 1"),
        (lambda: kernels.jagged_jagged_bmm(X, X[:2], CUTS), "the same rows"),
        (lambda: kernels.jagged_jagged_bmm(X, X.half(), CUTS), "y is torch.float16"),
        (lambda: kernels.jagged_attention(X, X, X, CUTS), "rows, heads, head"),
        (lambda: kernels.jagged_attention(X[None], X[None], X[None, :1], CUTS), "one shape"),
        (lambda: kernels.jagged_attention(*[X[:, None].clone().requires_grad_()] * 3, CUTS), "no backward pass"),
    ],
)
def test_bad_arguments_name_the_cause(call, cause):
    with torch.enable_grad(), pytest.raises(wb.WorkbenchError, match=cause):
        call()


def test_softmax_of_a_nested_tensor(device):
    parts = [values(length, 3, device=device) for length in (2, 5)]
    with torch.enable_grad():
        nested = torch.nested.nested_tensor(parts, layout=torch.jagged, requires_grad=True)
        weights = kernels.jagged_softmax(nested)
        (weights * nested).values().sum().backward()  # which needs both to have one ragged dimension
    for part, actual, grad in zip(parts, weights.unbind(), nested.grad.unbind(), strict=True):
        same(actual, part.softmax(0))
        same(grad, torch.func.grad(lambda x: (x.softmax(0) * x).sum())(part))
    with pytest.raises(ValueError, match="ragged in dimension 1"):
        kernels.jagged_softmax(nested.transpose(1, 2))


@pytest.mark.parametrize("module", [reference, kernels])
@pytest.mark.slow
def test_gradients_against_finite_differences(module):
    """In float64 the public operators run the reference, under their own formulas for the gradient."""
    cuts, x = edges([2, 0, 4]), values(6, 4, dtype=torch.float64).requires_grad_()
    with torch.enable_grad():
        assert torch.autograd.gradcheck(lambda x: module.jagged_softmax(x, cuts, 3), x)
        assert torch.autograd.gradcheck(lambda x: module.jagged_to_padded_dense(x, cuts, 3, 1.0), x)
        assert torch.autograd.gradcheck(lambda x: module.dense_to_jagged(x.view(3, 2, 4), cuts), x)
        assert torch.autograd.gradcheck(lambda x: module.jagged_jagged_bmm(x[:, :1], x[:, 1:], cuts, 3), x)


@seeded(15)
@given(lengths=LENGTHS.filter(sum), width=st.integers(1, 9), limit=st.integers(1, 80))
def test_the_reference_means_what_fbgemm_does(lengths, width, limit):
    (import_module if os.environ.get("CI") else pytest.importorskip)("fbgemm_gpu")
    x, cuts, theirs = values(sum(lengths), width), edges(lengths), torch.ops.fbgemm
    within = torch.cat([torch.arange(length) < limit for length in lengths])  # it leaves later rows uninitialised
    same(reference.jagged_softmax(x, cuts, limit)[within], theirs.jagged_softmax(x, cuts, limit)[0][within])
    same(reference.jagged_jagged_bmm(x, x + 1, cuts, limit), theirs.jagged_jagged_bmm(x, x + 1, cuts, limit))
    dense = reference.jagged_to_padded_dense(x, cuts, limit, 2.0)
    same(dense, theirs.jagged_to_padded_dense(x, [cuts], [limit], 2.0))
    same(reference.dense_to_jagged(dense, cuts)[within], theirs.dense_to_jagged(dense, [cuts])[0][within])


@pytest.mark.parametrize(
    ("name", "shapes", "rest"),
    [
        ("jagged_softmax", [(6, 4)], [3]),
        ("jagged_to_padded_dense", [(6, 4)], [3, 1.0]),
        ("dense_to_jagged", [(3, 2, 4)], [6]),
        ("dense_to_jagged", [(3, 2, 4)], [None]),
        ("jagged_jagged_bmm", [(6, 2), (6, 4)], [None]),
        ("jagged_attention", [(6, 2, 4)] * 3, [True, None]),
    ],
)
@pytest.mark.slow
def test_opcheck(name, shapes, rest):
    where = "cuda" if HAS_GPU else "cpu"
    inputs = [values(*shape, device=where).requires_grad_(name != "jagged_attention") for shape in shapes]
    with torch.enable_grad():
        results = torch.library.opcheck(getattr(ops, name), (*inputs, edges([2, 0, 4], where), *rest, True))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_torch_compile_has_no_graph_break_and_still_checks():
    def model(x, cuts):
        dense = kernels.jagged_to_padded_dense(x, cuts, 5)
        mixed = kernels.jagged_attention(*[x.detach()[:, None]] * 3, cuts, causal=True)[:, 0]
        weights = kernels.jagged_softmax(kernels.dense_to_jagged(dense, cuts, x.shape[0])[:, 0], cuts, 4)
        return kernels.jagged_jagged_bmm(weights[:, None], x + mixed, cuts)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.enable_grad():
        for lengths in ([2, 0, 5], [4, 6, 1, 1, 2]):
            x, cuts = values(sum(lengths), 3).requires_grad_(), edges(lengths)
            actual, expected = compiled(x, cuts), model(x, cuts)
            same(actual, expected)
            same(*(torch.autograd.grad(output.sum(), x)[0] for output in (actual, expected)))
        with pytest.raises(ValueError, match="start at 0"):
            compiled(x, cuts + 1)


@pytest.mark.parametrize("limit", [None, 3])
def test_pooling_replaces_its_padded_twin(device, limit):
    jagged, padded = (
        kind(5, 2, limit).to(device) for kind in (kernels.AttentionPooling, kernels.PaddedAttentionPooling)
    )
    jagged.load_state_dict(padded.state_dict())
    x, cuts = values(9, 5, device=device), edges([2, 0, 7], device)
    mask = torch.arange(8, device=device) < cuts.diff()[:, None]
    with torch.enable_grad():
        actual, expected = jagged(x, cuts), padded(reference.jagged_to_padded_dense(x, cuts, 8, 3.0), mask)
        (actual.square().sum() + expected.square().sum()).backward()
    same(actual, expected)
    same(jagged.score.weight.grad, padded.score.weight.grad)
    assert not actual[1].any()


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.slow
def test_our_kernels_from_several_threads_at_once(two_threads, monkeypatch, openmp):
    monkeypatch.setattr(launch, "GRAIN", 1)
    monkeypatch.setattr(threads, "OPENMP", openmp and threads.OPENMP)
    cuts = edges([0, 300, 1, 0, 40, 7, 90, 2, 0])
    batches = [values(440, 20, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(3) as callers:
        for x, actual in zip(batches, callers.map(lambda x: kernels.jagged_softmax(x, cuts), batches), strict=True):
            same(actual, reference.jagged_softmax(x, cuts))
    same_as_reference("jagged_to_padded_dense", batches[:1], cuts, 50)
    same_as_reference("jagged_jagged_bmm", batches[:2], cuts)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("target", [each for each in PLAIN if HOST and each.lanes != HOST.lanes], ids=str)
@pytest.mark.slow
def test_our_kernels_on_other_cpus(two_threads, monkeypatch, target):
    compiled = functools.cache(lambda kernel, name: machine_code(kernel, target, LINUX_ON_ARM, name))

    def under_qemu(kernel, tensors, shared, *rest):
        name, arrays = f"operator_{hash(kernel) % 2**64}", [x.detach().view(-1).view(torch.uint8) for x in tensors]
        given = [*(array.numpy() for array in arrays), shared]
        found = in_process(target, kernel_runs.run_job, compiled(kernel, name), name, given, *rest)
        given[2][:] = found[2]

    monkeypatch.setattr(launch, "GRAIN", 1)
    monkeypatch.setattr(launch, *(("host", lambda: target) if runs_here(target) else ("execute", under_qemu)))
    cuts = edges([0, 70, 1, 0, 17, 5])
    for dtype, width in [(dtype, width) for dtype in DTYPES for width in (1, 3, 4, 37)]:
        x, y = values(93, width, dtype=dtype), values(93, 5, dtype=dtype, seed=1)
        same_as_reference("jagged_softmax", [x], cuts, 50)
        same_as_reference("jagged_to_padded_dense", [x], cuts, 20, -1.0)
        same_as_reference("jagged_jagged_bmm", [y, x], cuts, 60, scale=8)


@pytest.mark.slow
def test_a_call_through_torch_ops_cannot_reach_past_a_smaller_tensor():
    for call in (
        lambda: ops.jagged_softmax_backward(X, X[:1], CUTS, None, True),
        lambda: ops.jagged_jagged_bmm(X, X[:1], CUTS, None, True),
        lambda: ops.jagged_jagged_bmm(X, X.half(), CUTS, None, True),
        lambda: ops.jagged_dense_bmm(X, torch.zeros(1, 1, 2), CUTS, None, True),
        lambda: ops.dense_to_jagged(torch.zeros(0, 3, 2), CUTS, 3, True),
    ):
        with pytest.raises(ValueError, match=r"do not fit|0 segments"):
            call()
    assert not ops.jagged_softmax(X, CUTS, -(2**40), True).any()


def test_without_our_kernels_the_reference_runs_and_says_so(without_our_kernels, monkeypatch):
    monkeypatch.setattr(library, "failures", {})
    with pytest.warns(UserWarning, match="slow reference of jagged_softmax, as our CPU kernels do not run here: they"):
        same(kernels.jagged_softmax(X, CUTS), X.softmax(0))
    same(kernels.jagged_attention(*[X[:, None]] * 3, CUTS), X[:, None])
    assert [name for name, *_ in library.failures] == ["jagged_softmax"]
