import errno
import json
import pickle
from contextlib import nullcontext

import onnx
import onnxruntime
import pytest
import torch
from small_models import ENCODERS, HEADS, assert_same, encoder, features, generator, ragged, whisper

import workbench as wb
from workbench.optimizations.onnx.export import open_file
from workbench.optimizations.onnx.runners import CUDA_OPTIONS


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def exported(model, path, **options):
    return wb.onnx.load(wb.onnx.export(model, path, **options), device="cpu")


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("kind", ENCODERS)
def test_every_architecture_and_head_at_any_shape(kind, head, path):
    model = encoder(kind, head)
    runner = exported(model, path)
    holes = ragged(model)
    holes["attention_mask"][:, 2::3] = 0
    for batch in (ragged(model), ragged(model, left=True), ragged(model, [1]), ragged(model, (3, 9), width=78), holes):
        assert_same(runner(**batch), model(**batch), batch["attention_mask"])


@pytest.mark.parametrize("left", [False, True])
def test_padding_stays_hidden_when_scores_lie_hundreds_apart(left, path):
    model = encoder(num_hidden_layers=1)
    model.encoder.layer[0].attention.self.query.weight.data *= 300
    batch = ragged(model, (2, 17, 1, 3), left=left)
    assert_same(exported(model, path)(**batch), model(**batch), batch["attention_mask"], tolerance=1e-3)


def test_plain_onnxruntime_runs_it_with_or_without_token_types(path):
    model = encoder(head="SequenceClassification")
    onnx.checker.check_model(wb.onnx.export(model, path))
    session, batch = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), ragged(model)
    for feeds in (batch, {**batch, "token_type_ids": batch["input_ids"] % 2}):
        (logits,) = session.run(["logits"], {name: value.numpy() for name, value in feeds.items()})
        torch.testing.assert_close(torch.from_numpy(logits), model(**feeds).logits)


@pytest.mark.parametrize("activation", ["relu", "gelu_new", "quick_gelu", "silu"])
def test_activations(activation, path):
    model = encoder(hidden_act=activation, layer_norm_eps=0.1)
    batch = ragged(model, (6, 0, 3))
    output = exported(model, path)(**batch)
    assert output.pooler_output.isfinite().all()
    assert not output.last_hidden_state[batch["attention_mask"] == 0].any()
    real = batch["attention_mask"] == 1
    torch.testing.assert_close(output.last_hidden_state[real], model(**batch).last_hidden_state[real])


@pytest.mark.parametrize(("precision", "share", "error"), [("fp16", 0.65, 0.02), ("int8", 0.6, 0.2)])
def test_lower_precisions_are_smaller_and_near(precision, share, error, path):
    model = encoder()
    batch, full = ragged(model), wb.onnx.export(model, path).stat().st_size
    assert_same(exported(model, path, precision=precision)(**batch), model(**batch), batch["attention_mask"], error)
    assert path.stat().st_size < share * full


def test_a_converted_model_is_exported_from_its_original(path):
    model = encoder()
    plain = wb.onnx.export(model, path).read_bytes()
    assert wb.onnx.export(wb.jagged.substitute(model), path).read_bytes() == plain


def test_weights_past_the_size_limit_go_beside_the_file(path, monkeypatch):
    monkeypatch.setattr("workbench.optimizations.onnx.storage.ONE_FILE_BYTES", 1000)
    model = encoder()
    batch = ragged(model)
    for _ in range(2):
        assert_same(exported(model, path)(**batch), model(**batch), batch["attention_mask"])
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt(), None])
def test_a_failed_export_leaves_the_old_file_and_no_other(fault, path, monkeypatch):
    path.write_bytes(b"old")
    model = encoder()

    def half_written(graph, draft, about):
        draft.write_bytes(b"half")
        raise fault

    if fault:
        monkeypatch.setattr("workbench.optimizations.onnx.export.save", half_written)
    else:
        model.encoder.layer[0].register_forward_hook(lambda module, args, output: output * 1.01)
    with pytest.raises((wb.WorkbenchError, KeyboardInterrupt), match=r"No space|probe|^$"):
        wb.onnx.export(model, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_cuda_that_does_not_load_is_an_error(path, monkeypatch):
    from workbench.optimizations.onnx.runners import Session

    wb.onnx.export(encoder(), path)
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(  # what ONNX Runtime does when it lacks a library
        onnxruntime, "InferenceSession", lambda file, options, _, **__: real(file, options, ["CPUExecutionProvider"])
    )
    with pytest.raises(wb.WorkbenchError, match="CUDA provider"):
        Session(path, torch.device("cuda", 0))


def test_the_second_gpu_is_the_one_that_onnx_runtime_is_given(path, monkeypatch):
    wb.onnx.export(encoder(), path)
    asked, current = [], []

    def refuse(path, options, providers, **_):
        asked.append((providers[0], [*current]))
        raise RuntimeError("no driver")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", lambda device: current.append(str(device)) or nullcontext())
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", refuse)
    with pytest.raises(wb.WorkbenchError, match="on cuda:1"):
        wb.onnx.load(path, "cuda:1")
    assert asked == [(("CUDAExecutionProvider", {"device_id": 1, **CUDA_OPTIONS}), ["cuda:1"])]
    with pytest.raises(ValueError, match="the last GPU here is cuda:1"):
        wb.onnx.load(path, "cuda:2")


def test_bad_arguments(path):
    model = encoder()
    runner = exported(model, path)
    path.write_text("not a model")
    calls = {
        "from 0 to 98": lambda: runner([[4, 99]]),
        "80 tokens at most": lambda: runner([[4] * 81]),
        "attention_mask is": lambda: runner([[4, 5]], [[1]]),
        "Unknown precision": lambda: wb.onnx.export(model, path, "fp8"),
        "does not generate": lambda: wb.onnx.export(model, path, generate={"num_beams": 2}),
        "Cannot write": lambda: wb.onnx.export(model, path / "model.onnx"),
        "is not a file": lambda: wb.onnx.load(path.parent),
        "cannot open": lambda: wb.onnx.load(path),
    }
    for message, call in calls.items():
        with pytest.raises(wb.WorkbenchError, match=message):
            call()


def test_mpnet_is_written_from_its_weights_with_its_relative_positions(tmp_path):
    model = encoder("mpnet")
    runner = wb.onnx.load(wb.onnx.export(model, tmp_path / "model.onnx"), device="cpu")
    assert "traced" not in wb.check(model)["onnx"].reason and runner.fused["MultiHeadAttention"] == 3
    for batch in (ragged(model), ragged(model, [1]), ragged(model, (70, 2))):
        assert_same(runner(**batch), model(**batch), batch["attention_mask"])


def test_token_types_are_taken_as_the_model_takes_them(path):
    model = encoder()
    runner, batch, types = exported(model, path), ragged(model, (9, 9)), torch.arange(9)[None] % 2
    assert_same(runner(**batch, token_type_ids=types), model(**batch, token_type_ids=types))
    for wrong in (torch.zeros(2, 12).long(), torch.zeros(2, 9), types - 1, types + 1):
        with pytest.raises(wb.WorkbenchError, match="token_type_ids must be"):
            runner(**batch, token_type_ids=wrong)


def test_a_lossy_export_says_what_was_not_checked(path):
    with pytest.warns(UserWarning, match="costs on your inputs, run compare"):
        exported(encoder(), path, precision="int8")


def test_a_pickled_runner_opens_its_file_again_from_any_folder(tmp_path, monkeypatch):
    model = encoder()
    monkeypatch.chdir(tmp_path)
    runner, batch = exported(model, "model.onnx"), ragged(model)
    monkeypatch.chdir(tmp_path.parent)
    pickled = pickle.dumps(runner)
    assert len(pickled) < 1000
    assert_same(pickle.loads(pickled)(**batch), runner(**batch), tolerance=0)


@pytest.mark.parametrize("model", [encoder, lambda: generator("t5"), whisper])
@pytest.mark.slow
def test_no_missing_key_of_the_metadata_is_a_raw_error(model, path):
    model = model()
    batch = ragged(model) if model.main_input_name == "input_ids" else {"input_features": features(model, 1)}
    file, refused = onnx.load(wb.onnx.export(model, path)), set()
    whole = json.loads(file.metadata_props[0].value)
    for key in whole:
        file.metadata_props[0].value = json.dumps({name: value for name, value in whole.items() if name != key})
        onnx.save(file, path)
        try:
            runner = open_file(path, torch.device("cpu"), brief=True)
            getattr(runner, "generate", runner)(**batch)
        except wb.WorkbenchError as error:
            assert "is damaged" in str(error), key
            refused.add(key)
    assert refused >= {"format", "precision", "vocabulary"} - ({"vocabulary"} if "whisper" in whole else set())
