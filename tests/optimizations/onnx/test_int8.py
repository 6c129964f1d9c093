"""A file's int8, and its attention row by row."""

import pytest
import torch
from architectures import build, reading_words
from small_models import encoder, generator, ragged

import workbench as wb
from workbench.errors import BadArgument
from workbench.models.generation import Decoding
from workbench.optimizations.onnx.export import open_file
from workbench.optimizations.onnx.int8 import plan_for


def exported(model, folder, precision="int8", **options):
    return wb.onnx.load(wb.onnx.export(model, folder / "model.onnx", precision, **options), "cpu")


def error(model, runner, batch):
    real = batch["attention_mask"] != 0
    expected, actual = (each(**batch)["last_hidden_state"][real] for each in (model, runner))
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("kind", ["bert", pytest.param("electra", marks=pytest.mark.slow)])
def test_large_channels_are_smoothed_and_no_answer_depends_on_its_batch(kind, tmp_path):
    model = build(kind, hidden_act="relu", initializer_range=0.1)
    for layer in model.encoder.layer:
        layer.intermediate.dense.weight[:2] *= 1000
        layer.intermediate.dense.bias[:2] *= 1000
        layer.output.dense.weight[:, :2] /= 1000
    runner, batch = (
        exported(model, tmp_path, calibration=dict(ragged(model, (23, 19, 20, 9)))),
        ragged(model, (9, 9, 9)),
    )
    assert runner.fused["MatMulIntegerToFloat"] >= 4 * 3
    assert 1e-4 < error(model, runner, batch) < 0.03
    alone = runner(**{name: value[:1] for name, value in batch.items()})["last_hidden_state"]
    torch.testing.assert_close(alone, runner(**batch)["last_hidden_state"][:1], atol=1e-5, rtol=0)


def test_signed_weights_do_not_saturate(tmp_path):
    model = encoder(initializer_range=0.1)
    for layer in model.encoder.layer:  # all of one sign and size, on inputs that are too
        layer.intermediate.dense.weight[:] = layer.intermediate.dense.weight[0]
        layer.output.dense.weight[:] = layer.output.dense.weight[:, :1].sign() / 20
    assert error(model, exported(model, tmp_path), ragged(model)) < 0.03


def test_a_product_that_hurts_stays_in_float_and_the_file_and_the_result_say_so(tmp_path):
    subject = reading_words("", num_hidden_layers=4, initializer_range=0.05)
    attention = subject.model.encoder.layer[1].attention
    attention.self.query.weight *= 400
    attention.output.dense.weight *= 20
    about = exported(subject, tmp_path).session.about
    assert "encoder.layer.1.attention.self.key" in about["kept_in_float"] and "signed" in about["weights"]
    result = wb.compare(subject, ["onnx:int8"], max_drop=0.5, device="cpu")["onnx:int8"]
    assert "query, key and value" in result.parity.kept_in_float[1] and "weights are signed" in result.ran


def test_a_table_that_is_tied_to_the_output_layer_is_stored_once(tmp_path):
    model = build("gpt2", "CausalLM", vocab_size=20_000)
    exported(model, tmp_path)
    assert (tmp_path / "model.onnx").stat().st_size < 0.45 * model.lm_head.weight.nbytes


def test_layers_that_read_the_encoder_share_one_smoothing():
    model = generator("bart")
    plan = plan_for(model, Decoding(model, {}), [ragged(model)])
    across = [product.modules for product in plan.products if "encoder_attn.k_proj" in str(product.modules)]
    assert [len(names) for names in across] == [2 * model.config.decoder_layers] and model.config.decoder_layers > 1


def test_only_int8_takes_calibration(tmp_path):
    with pytest.raises(BadArgument, match="calibration is for"):
        exported(encoder(), tmp_path, "fp32", calibration=["thanks"])


@pytest.mark.parametrize("shape", ["right", "holes", "left", "an empty row", "one row"])
def test_long_rows_attend_one_by_one(tmp_path, shape):
    model = encoder(max_position_embeddings=64)
    runner = exported(model, tmp_path, "fp32")
    batch = ragged(model, (50,) if shape == "one row" else (50, 1, 33, 7), left=shape == "left")
    if shape == "holes":
        batch["attention_mask"][:, 2::3] = 0
    elif shape == "an empty row":
        batch["attention_mask"][1] = 0
    assert error(model, runner, batch) < 1e-5
    traced = open_file(tmp_path / "model.onnx", torch.device("cpu"), trace=tmp_path / "t")
    traced(**batch)
    assert ("SequenceInsert" in traced.session.end_trace().read_text()) == (shape in ("right", "holes", "one row"))
