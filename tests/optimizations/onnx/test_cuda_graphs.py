"""Files written for CUDA. The CPU provider shows their answers, and the stub what the CUDA provider does with them."""

import os
import re
import sys
from collections import Counter

import cuda_stub
import numpy as np
import pytest
import torch
from architectures import VARIANTS, build, build_variant
from small_models import GENERATORS, OTHER_GENERATORS, assert_same, encoder, features, generator, ragged, whisper
from transformers import GenerationMixin

import workbench as wb
from workbench.models.generation import decoding_for
from workbench.models.loading import wrap
from workbench.optimizations.onnx.export import write
from workbench.optimizations.onnx.runners import CUDA_OPTIONS, Session

ENCODERS = ["bert", "mpnet"]  # one for each form of mask
EMBEDDERS = ["deberta-v2-xlarge", "modernbert", "gte", "qwen3 with a window"]
FUSED = "attention_kernel_batched_impl|flash_fwd"
UNFUSED = "AddBiasTranspose|TransposeCtx"
RULES = {"no_repeat_ngram_size": 3, "forced_eos_token_id": 2, "bad_words_ids": [[4, 5]], "begin_suppress_tokens": [6]}


def model_of(kind):
    """With heads that are a multiple of 8 wide, as those of real models are."""
    if kind in [*ENCODERS, *EMBEDDERS]:
        return build_variant(kind) if kind in VARIANTS else build(kind)
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4} if kind in ("mbart", "marian") else {}
    return whisper() if kind == "whisper" else generator(kind, **heads, **({"d_kv": 8} if "t5" in kind else {}))


def exported(model, folder, precision="fp32"):
    return wb.onnx.load(wb.onnx.export(model, folder / "model.onnx", precision, device="cuda"), "cpu")


@pytest.mark.parametrize("kind", ["whisper", "t5", "bart", "gpt2", "qwen3"])
def test_a_search_gives_the_tokens_of_generate(kind, tmp_path):
    model = model_of(kind)
    runner = exported(model, tmp_path)
    if kind == "whisper":
        batch = {"input_features": features(model), "decoder_input_ids": torch.tensor([[41, 42, 45, 47]] * 6)}
    else:
        batch = ragged(model, (5, 16, 2, 11), left=not model.config.is_encoder_decoder)
    for beams in (1, 3, 16):
        expected = GenerationMixin.generate(model, **batch, num_beams=beams)
        assert runner.generate(**batch, num_beams=beams).tolist() == expected.tolist()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoder_takes_any_mask(kind, precision, tmp_path):
    model = model_of(kind)
    runner, batch = exported(model, tmp_path, precision), ragged(model, (17, 17, 17, 17, 3))
    mask = batch["attention_mask"]
    mask[0, :6] = mask[1, 2::3] = mask[2] = 0
    actual, expected = (each(**batch).last_hidden_state for each in (runner, model))
    assert_same({"x": actual}, {"x": expected}, mask, 2e-5 if precision == "fp32" else 0.02)
    assert actual.isfinite().all()


def test_heads_that_cannot_be_fused_are_named(tmp_path):
    with pytest.warns(UserWarning, match="heads are 12 wide.*unfused"):
        exported(encoder(hidden_size=48, num_attention_heads=4), tmp_path)


def test_a_whisper_from_a_config_needs_no_audio_reader(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "input_features" in exported(whisper(), tmp_path).inputs


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    if reason := cuda_stub.unavailable_reason():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    cuda_stub.build(folder := tmp_path_factory.mktemp("stub"))
    return folder


def call_of(kind, precision, folder, device="cuda", length=21):
    model, path = model_of(kind), folder / f"{kind}-{precision}-{device}.onnx"
    decoding = decoding_for(wrap(model), RULES if kind == "bart" else None)
    write(wrap(model), path, precision, decoding, device=device)
    ones = np.ones((3, length), np.int32 if decoding else np.int64)
    feeds = {"input_ids": ones, "attention_mask": ones}
    if kind == "whisper":
        cuda_stub.without_convolutions(path)
        feeds = {"input_features": features(model, 3).numpy(), "decoder_input_ids": ones[:, :3].copy()}
    if decoding:
        numbers = {"max_length": length + 9, "num_beams": 3, "num_return_sequences": 1}
        numbers |= {"logits_processor": 1} if kind == "whisper" else {}
        feeds |= {name: np.array([number], np.int32) for name, number in numbers.items()}
    packs = not decoding or (model.config.is_encoder_decoder and kind != "whisper")
    return {"path": path, "feeds": feeds, "provider_options": CUDA_OPTIONS, "steps": 3, "tokens": ones.size * packs}


CASES = [
    (kind, precision, capability)
    for kind in [*ENCODERS, "whisper", *GENERATORS]
    for precision, capability in [("fp16", 75), ("fp16", 80), ("fp16", 90), ("fp32", 80)]
]
CASES += [(kind, "fp16", 80) for kind in [*EMBEDDERS, *OTHER_GENERATORS]]


@pytest.fixture(scope="module")
def traces(stub):
    calls = {key: call_of(*key, stub) for key in dict.fromkeys(case[:2] for case in CASES)}
    results = cuda_stub.run(stub, [calls[case[:2]] | {"capability": case[2]} for case in CASES])
    return dict(zip(CASES, results, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_what_the_cuda_provider_does(traces, case):
    assert "error" not in traces[case], traces[case]["error"]
    events, nodes = traces[case]["events"], traces[case]["nodes"]

    on_host = [node for node in nodes if node["provider"] == "CPUExecutionProvider"]
    assert len(on_host) < len(nodes)
    assert not [node for node in on_host if int(node["output_size"]) > 64], "only shapes belong on the host"

    attentions = sum(node["op_name"] == "MultiHeadAttention" for node in nodes)
    assert sum(bool(re.search(FUSED, name)) for _, name in events) == attentions > 0
    assert not [name for _, name in events if re.search(UNFUSED, name)]

    if case[0] not in [*ENCODERS, *EMBEDDERS]:
        _, second, third = (index for index, (event, _) in enumerate(events) if event == "step")
        counts = Counter(event for event, _ in events[second:third])
        assert 1 <= counts["to_host"] <= 2 and counts["to_device"] <= 2, counts


@pytest.mark.slow
def test_only_a_file_for_cuda_takes_a_long_cache(stub):
    calls = [call_of("llama", "fp16", stub, device, length=12_500) | {"capability": 75} for device in ("cuda", "cpu")]
    for call in calls:
        call["steps"] = 1
        call["feeds"] = {name: value[:1] for name, value in call["feeds"].items()}
    for_cuda, for_cpu = cuda_stub.run(stub, calls)
    assert "error" not in for_cuda and "more than this GPU has" in for_cpu["error"]


def test_a_file_for_the_cpu_on_a_gpu_warns_and_refuses_a_long_search(tmp_path, monkeypatch):
    model = generator("gpt2")
    path = wb.onnx.export(model, tmp_path / "model.onnx", "fp16", device="cpu")
    monkeypatch.setattr(Session, "is_off_target", True)
    with pytest.warns(UserWarning, match="can overflow.*device='cuda'"):
        runner = wb.onnx.load(path, "cpu")
    with pytest.raises(wb.WorkbenchError, match=r"may cache 14,005 tokens.*device='cuda'"):
        runner.generate(**ragged(model, [5]), num_beams=1000)


@pytest.mark.parametrize(
    ("precision", "has_gpu", "target"),
    [("fp32", False, "cpu"), ("fp32", True, "cuda"), ("fp16", False, "cuda"), ("int8", True, "cpu")],
)
def test_auto_chooses_by_precision_and_machine(precision, has_gpu, target):
    assert wb.onnx._export.target_of("auto", precision, has_gpu) == target


def test_an_int8_file_opens_on_the_cpu_of_a_machine_with_a_gpu(tmp_path, monkeypatch):
    path = wb.onnx.export(encoder(), tmp_path / "model.onnx", "int8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert wb.onnx.load(path).provider == "CPUExecutionProvider"
    with pytest.raises(wb.WorkbenchError, match="CPU only"):
        wb.onnx.export(encoder(), path, "int8", device="cuda")
