"""All three optimizations on a GPU, from configs alone."""

import json
from pathlib import Path

import pytest
import torch
from architectures import build, inputs_for
from small_models import ENCODERS, GENERATORS, assert_same, encoder, features, generator, ragged, whisper

import workbench as wb
from workbench.models.anatomy import ANATOMY

pytestmark = pytest.mark.cuda


def needs_cuda_provider():
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.parametrize(("name", "ran"), [("bettertransformer", "fused"), ("jagged", "Triton"), ("onnx", "CUDAExec")])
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
@pytest.mark.parametrize("beams", [4, 8])  # ONNX Runtime has another kernel for multiples of 8
@pytest.mark.parametrize("kind", ["whisper", *GENERATORS])
def test_generators(kind, beams, dtype):
    needs_cuda_provider()
    model = whisper() if kind == "whisper" else generator(kind)
    result = wb.compare(model, ["onnx"], generate={"num_beams": beams}, device="cuda", dtype=dtype)["onnx"]
    assert result.status in (("match",) if dtype == "float32" else ("match", "close")), result.reason
    assert "CUDAExecutionProvider" in result.ran


def test_the_cache_stays_on_the_gpu(tmp_path):
    """The copies that ONNX Runtime places between host and device are of three axes at most, and a cache has four."""
    needs_cuda_provider()
    import onnxruntime

    model, options = whisper(), onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(
        wb.onnx.export(model, tmp_path / "m.onnx"), options, ["CUDAExecutionProvider"]
    )
    session.run(None, {"input_features": features(model).numpy()})
    nodes = [event["args"] for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"]
    assert {node["provider"] for node in nodes if node["op_name"] == "MultiHeadAttention"} == {"CUDAExecutionProvider"}
    copied = [t for node in nodes if node["op_name"] == "MemcpyToHost" for t in node["input_type_shape"]]
    assert not [tensor for tensor in copied if len(tensor.get("float", ())) == 4]


def test_a_jagged_call_is_one_graph_launch_and_follows_a_move():
    model = encoder()
    converted, model = wb.jagged.substitute(model).cuda(), model.cuda()
    batch = ragged(model)
    assert_same(converted(**batch), model(**batch), batch["attention_mask"])
    with torch.profiler.profile() as profile:
        converted(**batch)
    assert sum(event.name.startswith("cudaGraphLaunch") for event in profile.events()) == 1


def test_graphs_outlive_an_eviction_and_torch_compile(monkeypatch):
    monkeypatch.setattr("workbench.optimizations.jagged.graphed.MOST_GRAPHS", 2)
    model = encoder().cuda()
    converted = wb.jagged.substitute(model)
    for length in (5, 40, 5, 70, 5):
        batch = ragged(model, [length])
        assert_same(converted(**batch), model(**batch))
        torch.cuda.empty_cache()
    assert all(result.status == "match" and result.speedup for result in wb.compare(model, ["jagged", "compile"]))


def test_float64_says_that_it_takes_no_triton_kernel():
    model = encoder().to("cuda", torch.float64)
    converted, batch = wb.jagged.substitute(model), ragged(model)
    assert_same(converted(**batch), model(**batch), batch["attention_mask"])
    assert "do not take torch.float64" in wb.jagged.describe(converted)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", ["bert", "olmo2"])
def test_everything_runs_on_the_second_gpu(kind, tmp_path):
    needs_cuda_provider()
    model, first = build(kind).to("cuda:1"), torch.cuda.memory_allocated(0)
    batch = inputs_for(model, "holes")
    assert_same(wb.jagged.substitute(model)(**batch), model(**batch), batch["attention_mask"])
    report = wb.compare(model, [name for name, support in wb.check(model).items() if support], batch)
    assert report.device == "cuda:1" and all(result.status == "match" and result.device_ms for result in report)
    runner = wb.onnx.load(wb.onnx.export(encoder(), tmp_path / "m.onnx"), "cuda:1")
    assert runner(**ragged(encoder())).last_hidden_state.device == model.device
    assert (torch.cuda.current_device(), torch.cuda.memory_allocated(0)) == (0, first)
