"""The list that a converted model ships computes what was measured, and gives the model back."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from architectures import build, build_variant, inputs_for
from small_models import encoder, ragged

import workbench as wb
from workbench.errors import BadArgument
from workbench.kernels import machine
from workbench.models.pooling import Pooling
from workbench.optimizations.jagged import JAGGED, saving
from workbench.optimizations.jagged.lossy import LossyJagged
from workbench.runtime import ops
from workbench.runtime.kernels import host
from workbench.runtime.kernels.x86 import X86
from workbench.runtime.native import NativeModel, own_threads

pytestmark = [pytest.mark.skipif(not machine.host(), reason="needs our kernels"), pytest.mark.slow]
OTHERS = ["roberta", "mpnet", "deberta-v2", "modernbert", "nomic_bert", "qwen3"]
MODELS = {"bert": encoder, "narrow heads": lambda: encoder(hidden_size=52, num_attention_heads=2)}
MODELS |= {kind: lambda kind=kind: build(kind) for kind in OTHERS}
MODELS["convolution"] = lambda: build_variant("deberta-v2-xlarge")


def rows_of(batch):
    return [ids[mask != 0].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


def saved(model, precision, folder):
    """The converted model, the batch that it was calibrated on, and what loads it."""
    batch = ragged(model, (19, 23, 12, 1))
    batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
    converted = wb.jagged.substitute(model, precision, batch if precision == "int8" else None)
    (optimization := LossyJagged(precision) if precision else JAGGED).save(converted, folder)
    return converted, batch, optimization


def emptied(model):
    """As it comes from a checkpoint that lacks the list's matrices."""
    kept, blank = saving.without_matrices(model).state_dict(), copy.deepcopy(model)
    for name, parameter in blank.named_parameters():
        parameter.copy_(kept.get(name, torch.nan))
    assert sum(weight.numel() for weight in kept.values()) < 0.5 * model.num_parameters()
    return blank


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("name", MODELS)
def test_the_list_and_the_reloaded_model_give_what_was_measured(name, precision, tmp_path):
    converted, batch, optimization = saved(model := MODELS[name](), precision, tmp_path)
    expected = converted(**batch).last_hidden_state
    shipped = torch.from_numpy(np.concatenate(NativeModel.load(tmp_path, 2)(rows_of(batch))))
    error = 2e-6 * (name == "qwen3")  # a decoder's last norm runs in torch in the one, and on our kernels in the other
    torch.testing.assert_close(shipped, expected[batch["attention_mask"] != 0], atol=error, rtol=error)

    loaded = optimization.load(tmp_path, lambda: emptied(model), torch.device("cpu"))
    if precision or "deberta" not in model.config.model_type:  # whose relative embeddings are torch's matmuls
        assert torch.equal(loaded(**batch).last_hidden_state, expected)
    for own, restored in zip(model.parameters(), loaded.parameters(), strict=True):
        assert (own - restored).norm() <= (0.03 if precision else 0) * own.norm()


def test_a_loaded_model_keeps_its_rounded_weights_until_they_are_changed(tmp_path):
    converted, batch, optimization = saved(model := encoder(), "int8", tmp_path)
    loaded, expected = optimization.load(tmp_path, lambda: emptied(model), None), converted(**batch)[0]
    (again := tmp_path / "again").mkdir()
    optimization.save(loaded, again)
    assert np.array_equal(NativeModel.load(again)(rows_of(batch))[1], expected[1])
    for other in (pickle.loads(pickle.dumps(loaded)), copy.deepcopy(loaded)):
        assert torch.equal(other(**batch)[0], expected)
    loaded.encoder.layer[0].output.dense.weight.neg_()
    actual, plain = loaded(**batch)[0][1], wb.jagged.revert(loaded)(**batch)[0][1]
    assert (actual - plain).norm() < 0.2 * (expected[1] - plain).norm()


@pytest.mark.skipif(not isinstance(machine.host(), X86), reason="needs x86")
@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_weights_that_were_rounded_here_run_on_the_least_cpu(precision, tmp_path, monkeypatch):
    if reason := machine.unsupported_reason(precision):
        pytest.skip(reason)
    converted, batch, _ = saved(model := encoder(), precision, tmp_path)
    monkeypatch.setattr(host, "host", lambda: X86(8))
    shipped, expected = NativeModel.load(tmp_path), converted(**batch)[0][1]
    assert f"{precision} kernels for AVX2," in shipped.describe()
    errors = (torch.from_numpy(shipped(rows_of(batch))[1]) - expected).norm(dim=1)
    assert errors.median() < 0.3 * (model(**batch)[0][1] - expected).norm(dim=1).median()


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM"])
def test_heads(head, tmp_path):
    _, batch, _ = saved(model := encoder("roberta", head), None, tmp_path)
    outputs = model(**batch)
    expected = torch.stack(outputs[:2], dim=-1) if head == "QuestionAnswering" else outputs.logits
    for row, own in zip(NativeModel.load(tmp_path)(rows_of(batch)), expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(row), own[: len(row)], atol=1e-4, rtol=1e-4)


def test_poolings_bad_rows_and_threads_that_share_a_model(tmp_path):
    _, batch, _ = saved(model := encoder(), None, tmp_path)
    hidden, rows = model(**batch)[0], rows_of(batch)
    modes = ("cls", "mean", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens")
    dense = ops.Linear(torch.randn(9, hidden.shape[2]) / 7, torch.randn(9), activation="tanh")
    steps = dense, ops.Norm(torch.randn(9), torch.randn(9), 1e-5), ops.Truncate(7), ops.TopK(3), ops.Normalize()
    plain = Pooling(modes, ())
    for pooling in (plain, replace(plain, prompt_length=2), Pooling(("sum",), (), 0, 2), Pooling(("mean",), steps)):
        shipped = NativeModel.load(tmp_path, 2, tuple(op.with_arrays(np.asarray) for op in pooling.operators))
        expected = pooling(hidden, batch["attention_mask"])
        torch.testing.assert_close(torch.from_numpy(np.stack(shipped(rows))), expected, atol=1e-4, rtol=1e-4)
    with ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(lambda row: shipped([row])[0], rows * 50))
    assert np.array_equal(alone, shipped(rows) * 50)
    for message, call in (("token id", ([[-1]],)), ("token type", ([[5]], [[9]])), ("from 1 to", ([[5], []],))):
        with pytest.raises(BadArgument, match=message):
            shipped(*call)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_whispers_encoder_goes_from_features_to_hidden_states(precision):
    model = build("whisper")
    features = inputs_for(model)["input_features"]
    converted = wb.jagged.substitute(model, precision, {"input_features": features} if precision else None)
    shipped = NativeModel(saving.encoder_operators(converted), *own_threads(2))
    hidden = torch.from_numpy(np.stack(shipped.on_arrays(features.numpy())))
    assert torch.equal(hidden, converted.encoder(features)[0])
    torch.testing.assert_close(hidden, model.encoder(features)[0], atol=0.1 if precision else 1e-4, rtol=1e-4)
    for message, bad in (("12 positions", features[:, :, :20]), (r"as \(8, frames\)", features[:, :7])):
        with pytest.raises(BadArgument, match=message):
            shipped.on_arrays(bad.numpy())
    with pytest.raises(ValueError, match="Whisper expects"):
        converted.encoder(features[:, :, :20])


def test_a_model_that_needs_its_own_code_has_no_list():
    assert saving.operators_of(wb.jagged.substitute(build("tapas"))) is None
    assert saving.operators_of(wb.jagged.substitute(encoder(hidden_act="mish"))) is None
