"""All three optimizations on a GPU, from configs alone."""

import pytest
import torch
from architectures import build, inputs_for
from small_models import ENCODERS, GENERATORS, assert_same, encoder, generator, ragged, whisper

import workbench as wb
from workbench.models.anatomy import ANATOMY
from workbench.variants import DEFAULT

pytestmark = pytest.mark.cuda


def needs_cuda_provider():
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.parametrize(
    ("name", "ran"), [("bettertransformer", "fused"), ("jagged", "CUDA graph"), ("onnx", "CUDAExec")]
)
def test_encoders(name, ran, kind, dtype):
    if name == "onnx":
        needs_cuda_provider()
    model = encoder(kind, hidden_size=128, num_attention_heads=2)
    result = wb.compare(model, [name], batch_size=4, device="cuda", dtype=dtype)[name]
    assert result.status == "match", result.reason
    assert ran in result.ran
    assert ("tanh GELU" in result.ran) == (dtype == "float16" and name != "onnx")
    assert result.device_ms > 0 and bool(result.operators) == (name != "onnx")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", [*ANATOMY, "olmo2"])
def test_every_architecture(kind, dtype):
    model = build(kind)
    names = [name for name in ("bettertransformer", "jagged") if wb.check(model)[name]]
    for result in wb.compare(model, names, inputs_for(model, "holes"), device="cuda", dtype=dtype):
        assert result.status == "match", result.reason


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("beams", [4, 16])  # with filler queries, and with none
@pytest.mark.parametrize("kind", ["whisper", *GENERATORS])
def test_generators(kind, beams, dtype):
    needs_cuda_provider()
    model = whisper() if kind == "whisper" else generator(kind)
    result = wb.compare(model, ["onnx"], generate={"num_beams": beams}, device="cuda", dtype=dtype)["onnx"]
    assert result.status in (("match",) if dtype == "float32" else ("match", "close")), result.reason
    assert "CUDAExecutionProvider" in result.ran


def test_a_jagged_call_waits_for_the_device_once():
    model = encoder().cuda()
    converted, batch = wb.jagged.substitute(model), ragged(model)
    converted(**batch)
    with torch.profiler.profile() as profile:
        converted(**batch)
    assert sum(event.name.startswith("cudaStreamSynchronize") for event in profile.events()) == 1


def test_a_jagged_call_is_one_graph_launch_and_follows_a_move():
    model = encoder()
    converted, model = wb.jagged.substitute(model).cuda(), model.cuda()
    batch = ragged(model)
    assert_same(converted(**batch), model(**batch), batch["attention_mask"])
    with torch.profiler.profile() as profile:
        converted(**batch)
    assert sum(event.name.startswith("cudaGraphLaunch") for event in profile.events()) == 1


def test_graphs_outlive_their_neighbours_and_torch_compile():
    model = encoder().cuda()
    converted = wb.jagged.substitute(model)
    for lengths in ([5], [40], [2] * 9, [70], [5]):
        batch = ragged(model, lengths)
        assert_same(converted(**batch), model(**batch))
        torch.cuda.empty_cache()
    assert all(result.status == "match" and result.speedup for result in wb.compare(model, ["jagged", "compile"]))


def test_float64_says_that_it_takes_no_triton_kernel():
    model = encoder().to("cuda", torch.float64)
    converted, batch = wb.jagged.substitute(model), ragged(model)
    assert_same(converted(**batch), model(**batch), batch["attention_mask"])
    assert "without CUDA graphs" in wb.jagged.describe(converted)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", ["bert", "olmo2"])
def test_everything_runs_on_the_second_gpu(kind, tmp_path):
    needs_cuda_provider()
    model, first = build(kind).to("cuda:1"), torch.cuda.memory_allocated(0)
    batch = inputs_for(model, "holes")
    assert_same(wb.jagged.substitute(model)(**batch), model(**batch), batch["attention_mask"])
    report = wb.compare(model, list(filter(wb.check(model).get, DEFAULT)), batch)
    assert report.device == "cuda:1" and all(result.status == "match" and result.device_ms for result in report)
    runner = wb.onnx.load(wb.onnx.export(encoder(), tmp_path / "m.onnx"), "cuda:1")
    assert runner(**ragged(encoder())).last_hidden_state.device == model.device
    assert (torch.cuda.current_device(), torch.cuda.memory_allocated(0)) == (0, first)
