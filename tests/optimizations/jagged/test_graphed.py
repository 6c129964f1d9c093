"""The CUDA engines. With no GPU, Triton is interpreted, and graphs and varlen attention have stand-ins."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from architectures import build, inputs_for
from small_models import assert_same, encoder, ragged
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from workbench.kernels.encoder import torch_ops
from workbench.models.anatomy import ANATOMY
from workbench.models.anatomy.lowering import encoder_of
from workbench.optimizations.jagged import cuda, graphed
from workbench.optimizations.packed import override
from workbench.optimizations.packed.conversion import fast_paths
from workbench.optimizations.packed.packing import pack
from workbench.runtime.ops import Attention

triton_ops = pytest.importorskip("workbench.kernels.encoder.triton_ops")
RECORDER = graphed.Recorder
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about filler tokens
without_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="with a GPU, the real capture shows this")


class Rerun:
    def __init__(self, device):
        pass

    def capture(self, run):
        return run

    def take_turn(self):
        pass


def varlen_on_cpu(q, k, v, bias, starts, key_starts, longest, _, dropout, mask_type, keeps=False, *, scale=None, **__):
    """What PyTorch's CUDA kernel demands and computes."""
    assert q.shape == k.shape == v.shape and len(q) == 1 and q.shape[3] % 8 == 0
    assert all(x.stride(3) == 1 and x.stride(1) % 8 == x.stride(2) % 8 == 0 for x in (q, k, v))
    assert starts.dtype == torch.int32 and torch.equal(starts, key_starts)
    assert starts.diff().min() >= 0 and starts.diff().max() <= longest
    out, lengths, count = torch.full(q.shape, torch.nan), [n for n in starts.diff().tolist() if n], int(starts[-1])
    spec = Attention(scale, causal=mask_type == 1)
    out[0, :count] = torch_ops.Segments(lengths).attend(q[0, :count], k[0, :count], v[0, :count], spec)
    return out, *[torch.empty(0)] * 3, longest, longest


@pytest.fixture
def substitute(monkeypatch):
    """Its second argument is why Triton does not run."""
    if DEVICE == "cpu":
        monkeypatch.setattr(graphed, "Recorder", Rerun)
    monkeypatch.setattr("workbench.optimizations.jagged.make_engine", cuda.cuda_engine)

    def convert(model, reason=None):
        monkeypatch.setattr(cuda, "triton_unsupported_reason", lambda *_: reason)
        return wb.jagged.substitute(model)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_efficient_attention_forward", varlen_on_cpu, "CPU")
        yield convert


@pytest.mark.parametrize("reason", [pytest.param(None, marks=pytest.mark.slow), "this is a T4"])
def test_replays_give_each_calls_own_result(substitute, reason):
    model = encoder(num_hidden_layers=1).to(DEVICE)
    converted = substitute(model, reason)
    shapes = [(9, 20), (3, 2), (70, 1), (2, 2, 2, 2, 2), (9, 20)]
    batches = [ragged(model, lengths, seed=seed) for seed, lengths in enumerate(shapes)]
    outputs = [converted(**batch) for batch in batches]
    for batch, output in zip(batches, outputs, strict=True):
        assert_same(output, model(**batch), batch["attention_mask"])
        assert not output.last_hidden_state[batch["attention_mask"] == 0].any()
    assert [size for size, *_ in converted.forward.engine()._graphs] == [32, 128, 96]  # a power of two comes first
    assert (reason or "Triton") in wb.jagged.describe(converted)


@pytest.mark.parametrize("kind", ["mpnet", "modernbert", "roformer", "t5", "qwen3", "mbart", "deberta-v2"])
@pytest.mark.slow
def test_biases_windows_rotations_and_given_states(substitute, kind):
    model = build(kind).to(DEVICE)
    converted, batch = substitute(model), inputs_for(model, "holes")
    options = {"use_cache": False} if kind == "qwen3" else {}
    assert_same(converted(**batch, **options), model(**batch, **options), batch["attention_mask"])
    assert fast_paths(converted)[0].engine()._graphs


@pytest.mark.parametrize(("kind", "ran"), [("qwen3", "variable-length"), ("mpnet", "without CUDA graphs")])
def test_before_ampere_attention_is_pytorchs_own(substitute, kind, ran):
    model = build(kind).to(DEVICE)
    converted, batch = substitute(model, "this is a T4"), inputs_for(model, "holes")
    for options in ({"use_cache": False}, {"use_cache": False, "output_hidden_states": True}):
        assert_same(converted(**batch, **options), model(**batch, **options), batch["attention_mask"])
    assert ran in wb.jagged.describe(converted) and "this is a T4" in wb.jagged.describe(converted)


def test_a_write_through_data_reaches_the_graphs(substitute):
    converted = substitute(encoder(num_hidden_layers=1).to(DEVICE), "this is a T4")
    batch, layer = ragged(converted), converted.encoder.layer[0]
    for dense in (layer.attention.self.value, layer.output.dense):
        converted(**batch)
        dense.weight.data[16:] = 0
        assert_same(converted(**batch), wb.jagged.revert(converted)(**batch), batch["attention_mask"])


def test_a_failed_compile_falls_back_and_says_so(substitute, monkeypatch):
    def fail(*_):
        raise RuntimeError("PassManager::run failed")

    monkeypatch.setattr(triton_ops.Tiles, "attend", fail)
    model = encoder().to(DEVICE)
    with pytest.warns(UserWarning, match="Falling back to PyTorch's own attention.*PassManager"):
        converted = substitute(model)
    batch = ragged(model)
    assert_same(converted(**batch), model(**batch), batch["attention_mask"])
    assert all(words in wb.jagged.describe(converted) for words in ("PassManager", "replay a CUDA graph"))


@pytest.fixture
def streams(monkeypatch):
    """What the real `Recorder` needs of CUDA, but for the capture itself."""
    for name in ("graph_pool_handle", "Stream", "current_stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", Mock(), raising=False)


@without_gpu
def test_two_models_never_capture_at_once(streams, monkeypatch):
    meeting, met = threading.Barrier(2), []

    @contextlib.contextmanager
    def graph(*_, **__):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(meeting.wait(0.3))
        yield

    monkeypatch.setattr(torch.cuda, "graph", graph)
    with ThreadPoolExecutor(2) as pool:
        replays = list(pool.map(lambda _: RECORDER(torch.device("cpu")).capture(list), range(2)))
    assert all(replays) and not met


@without_gpu
def test_after_a_failed_capture_it_runs_without_graphs_and_says_so(substitute, streams, monkeypatch):
    model = encoder(num_hidden_layers=1)
    converted, batches = substitute(model, "this is a T4"), [ragged(model, (70, 1)), ragged(model, (79, 79, 9))]
    converted.forward.engine()._recorder = RECORDER(torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=RuntimeError("operation not permitted")))
    with pytest.warns(UserWarning, match="without CUDA graphs.*not permitted") as caught:
        for batch in batches:
            assert_same(converted(**batch), model(**batch), batch["attention_mask"])
    assert len(caught) == torch.cuda.graph.call_count == 1
    assert "not permitted" in wb.jagged.describe(converted) and "replay" not in wb.jagged.describe(converted)


@pytest.mark.slow
def test_hidden_states_and_half_precision(substitute):
    model = encoder(num_hidden_layers=1).to(DEVICE, torch.float16)
    converted, batch = substitute(model), ragged(model, (4, 7))
    for options in ({}, {"output_hidden_states": True}):
        assert_same(converted(**batch, **options), model(**batch, **options), batch["attention_mask"], 2e-2)
    assert "tanh GELU" in converted.forward.engine().describe()


@pytest.mark.parametrize("engine", [cuda.TritonEngine, lambda stack: cuda.VarlenEngine(stack, "")])
def test_changing_batches_soon_capture_nothing(engine, monkeypatch):
    captures, draws = [], np.random.default_rng(0)
    monkeypatch.setattr(graphed, "Recorder", Rerun)
    monkeypatch.setattr(Rerun, "capture", lambda *_: captures.append(call))
    engine = engine(encoder_of(encoder(hidden_size=3)))
    for call in range(6000):  # noqa: B007
        lengths = np.clip(draws.lognormal(4.5, 0.8, draws.integers(1, 65)), 2, 512).astype(int)
        engine._graph(graphed.bucket(int(lengths.sum())), engine.needs(lengths), False, True)
    assert 0 < sum(call >= 3000 for call in captures) < 0.01 * 3000
    assert len(engine._graphs) <= 128


def test_buckets_waste_little_and_are_few():
    sizes = {count: graphed.bucket(count) for count in range(1, 2**16)}
    assert all(0 <= size - count < max(32, count / 16) for count, size in sizes.items())
    assert len(set(sizes.values())) <= 128


class HostReads(TorchDispatchMode):
    """Finds the operators that a capture cannot hold: those whose result or shape the host must wait for, and those
    that bring a tensor from the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits or operator is torch.ops.aten.lift_fresh.default:
            self.found.append(str(operator))
        return operator(*args, **kwargs or {})


class HostCopies(TorchFunctionMode):
    """The same for the methods that are no operator on a CPU."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.found += [function.__name__] * (function.__name__ in ("cpu", "numpy", "tolist"))
        return function(*args, **kwargs or {})


def host_reads(run):
    with HostReads() as mode, HostCopies(mode.found):
        run()
    return mode.found


def test_the_search_for_host_reads_finds_them():
    x = torch.ones(3)
    for run in (lambda: x[x > 0], lambda: bool(x.max()), x.nonzero, x.tolist, lambda: x + torch.tensor([1, 2, 3])):
        assert host_reads(run)
    assert not host_reads(lambda: x[torch.arange(2)] + 1)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}
PACKED = [kind for kind in ANATOMY if kind != "gemma3"]  # it takes images, and its text stack is gemma3_text


@without_gpu
@pytest.mark.parametrize(("kind", "changes"), [*((kind, {}) for kind in PACKED), ("llama", DYNAMIC_ROPE)], ids=str)
@pytest.mark.slow
def test_no_operator_breaks_a_capture(kind, changes, monkeypatch):
    """The kernels themselves are left out: interpreted, they read everything on the host."""
    captured, model = [], build(kind, **changes)
    monkeypatch.setattr(graphed, "Recorder", Rerun)
    monkeypatch.setattr(Rerun, "capture", lambda _, run: captured.append(run) or run)
    monkeypatch.setattr(triton_ops.Tiles, "attend", lambda _, q, *__: q.clone())
    monkeypatch.setattr(triton_ops, "add_norm", torch_ops.add_norm)
    monkeypatch.setattr("workbench.optimizations.jagged.make_engine", cuda.TritonEngine)
    if not wb.check(model)["jagged"]:
        assert changes, "only a setting may be refused"
        return
    wb.jagged.JAGGED.install(model)
    for path in fast_paths(model):
        engine = path.engine()
        whole = type(path).__name__ == "WholeForward"
        engine.encode(pack((2, 5), None), None if whole else torch.zeros(2, 5, engine.width), whole)
    assert captured and not [found for run in captured for found in host_reads(run)]


class OnDevice(torch.Tensor):
    """Stands for a tensor on a GPU: its values cannot be read until it has been copied."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("cpu", "numpy", "tolist", "item", "__bool__", "equal"), function
        return super().__torch_function__(function, types, args, kwargs)


@without_gpu
@pytest.mark.parametrize("names", [("attention_mask", "token_type_ids"), ("position_ids",)])
def test_a_call_waits_for_the_device_once(substitute, names, monkeypatch):
    model, waits = encoder("bert", "SequenceClassification"), []
    converted, batch = substitute(model, "this is a T4"), ragged(model)
    batch |= {"token_type_ids": batch["input_ids"] % 2, "position_ids": torch.arange(17)[None]}
    snapshot = fast_paths(converted)[0]._cache
    monkeypatch.setattr(snapshot, "sample", lambda: type(snapshot).sample(snapshot).as_subclass(OnDevice))

    def on_host(*tensors):
        waits.append(len(tensors))
        return [None if tensor is None else tensor.as_subclass(torch.Tensor) for tensor in tensors]

    monkeypatch.setattr(override, "on_host", on_host)
    given = {name: batch[name] for name in ("input_ids", *names)}
    assert_same(converted(**{name: value.as_subclass(OnDevice) for name, value in given.items()}), model(**given))
    assert len(waits) == 1
