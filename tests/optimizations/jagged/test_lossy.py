"""jagged:int8 and jagged:bf16."""

import copy
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from architectures import TWO_TOWERS, build, inputs_for, reading_words
from small_models import encoder, ragged

import workbench as wb
from workbench.data.calibration import calibration_batches
from workbench.errors import BadArgument, Unsupported
from workbench.kernels import machine
from workbench.models.anatomy import ANATOMY
from workbench.optimizations.jagged.lossy import LossyJagged
from workbench.optimizations.packed.conversion import fast_paths
from workbench.report.figures import heat_figure
from workbench.runtime.kernels.x86 import X86
from workbench.runtime.native import translation
from workbench.runtime.native.stack import NativeStack

pytestmark = [
    pytest.mark.skipif(not machine.host(), reason="needs x86-64 with AVX2"),
    pytest.mark.filterwarnings("error:.*falling back"),
]
QUICK = ("bert", "modernbert")
KINDS = [kind for kind in ANATOMY if kind != "gemma3"]


def int8(model, batch=None):
    return wb.jagged.substitute(model, "int8", dict(batch or inputs_for(model, "wide")))


def error(model, converted, batch):
    torch.manual_seed(0)
    name = "encoder_last_hidden_state" if model.config.is_encoder_decoder else "last_hidden_state"
    name = "text_embeds" if model.config.model_type in TWO_TOWERS else name
    expected, _, actual = model(**batch)[name], torch.manual_seed(0), converted(**batch)[name]
    real = actual.any(dim=-1)
    real = batch["attention_mask"] != 0 if model.config.model_type == "vilt" else real
    actual, expected = (part[:, : real.shape[1]] if real.ndim == 2 else part for part in (actual, expected))
    return float((actual - expected)[real].norm() / expected[real].norm())


@pytest.mark.parametrize("kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in KINDS])
def test_every_type_in_the_anatomy_table(kind):
    model = build(kind)
    assert wb.check(model)["jagged:int8"].ok
    converted = int8(model)
    assert "our own int8 kernels" in wb.jagged.describe(converted)
    assert 1e-5 < error(model, converted, inputs_for(model, "holes")) < 0.1


@pytest.mark.slow
def test_each_tower_is_calibrated_proved_and_saved(tmp_path, monkeypatch):
    model = build("clip")
    converted, batch = int8(model), inputs_for(model)
    assert wb.jagged.describe(converted).count("our own int8 kernels") == 2
    expected, exact = converted(**batch).image_embeds, model(**batch).image_embeds
    assert 1e-5 < (expected - exact).norm() / exact.norm() < 0.1
    LossyJagged("int8").save(converted, tmp_path)
    assert torch.equal(LossyJagged("int8").load(tmp_path, lambda: model, None)(**batch).image_embeds, expected)
    (tmp_path / "calibration_vision_model.safetensors").unlink()  # as in a folder from when only texts were rounded
    torch.testing.assert_close(LossyJagged("int8").load(tmp_path, lambda: model, None)(**batch).image_embeds, exact)

    def faulty(self, inputs, *others, sound=NativeStack.run, **options):
        hidden = sound(self, inputs, *others, **options)
        return hidden if self.stack.attention.causal else hidden[:, ::-1].copy()

    monkeypatch.setattr(NativeStack, "run", faulty)
    with pytest.raises(Unsupported, match="more than its rounding explains"):
        int8(model)


def test_calibration_sees_the_tokens_and_not_debertas_relative_embeddings():
    model = build("deberta-v2")
    batch = ragged(model, [16])  # as many as that table has rows
    group = fast_paths(int8(model, batch))[0].conversion.products[0]
    assert [name.rpartition(".")[2] for name in group.modules] == ["query_proj", "key_proj", "value_proj"]
    torch.testing.assert_close(group.center, model.embeddings(batch["input_ids"])[0].mean(dim=0))


def test_no_answer_depends_on_its_batch_or_on_the_threads():
    model = encoder()
    converted, batch = int8(model), ragged(model, (19, 3, 11) * 9)
    together, before = converted(**batch).last_hidden_state, torch.get_num_threads()
    torch.set_num_threads(3)
    alone = converted(input_ids=batch["input_ids"][2:3, :11]).last_hidden_state
    torch.set_num_threads(before)
    assert torch.equal(alone[0], together[2, :11])


@pytest.mark.slow
def test_it_stays_an_ordinary_model():
    model = encoder()
    converted, batch = int8(model), ragged(model)
    expected = converted(**batch).last_hidden_state
    for other in (pickle.loads(pickle.dumps(converted)), copy.deepcopy(converted)):
        assert torch.equal(other(**batch).last_hidden_state, expected)
    assert torch.equal(converted(**batch, output_hidden_states=True).hidden_states[-1], expected)
    assert torch.equal(wb.jagged.revert(converted)(**batch)[0], model(**batch)[0])
    assert converted.state_dict().keys() == model.state_dict().keys()
    converted.load_state_dict({name: 0.5 * value for name, value in model.state_dict().items()})
    assert error(wb.jagged.revert(converted), converted, batch) < 0.1
    with pytest.warns(UserWarning, match="falling back.*float32 weights on a CPU"):
        converted.double()(**batch)
    assert wb.jagged.describe(converted).startswith("The original forward runs.")


def with_outliers(model):
    """The same function, with one channel of each down projection's input a thousand times as large."""
    for layer in model.base_model.encoder.layer:
        layer.intermediate.dense.weight[:2] *= 1000
        layer.intermediate.dense.bias[:2] *= 1000
        layer.output.dense.weight[:, :2] /= 1000
    return model


def test_smoothing_takes_care_of_large_channels():
    model = with_outliers(encoder(hidden_act="relu", initializer_range=0.1))
    converted = int8(model)
    assert error(model, converted, ragged(model)) < 0.03


@pytest.mark.slow
def test_a_layer_that_hurts_stays_in_float_and_the_result_says_so(tmp_path):
    subject = reading_words("", num_hidden_layers=4, initializer_range=0.05)
    attention = subject.model.encoder.layer[1].attention
    attention.self.query.weight *= 400  # its softmax is now so sharp that any rounding flips it
    attention.output.dense.weight *= 20
    result = wb.compare(subject, ["jagged:int8"], max_drop=0.5)["jagged:int8"]
    assert result.status == "close" and result.lossy
    assert "query, key and value" in result.parity.kept_in_float[1]
    assert "the query, key and value of layer" in result.ran
    assert "in float" in heat_figure(result.parity).layout.yaxis.ticktext[2]
    assert "in float" not in heat_figure(result.parity).layout.yaxis.ticktext[4]


def test_the_predicted_error_is_near_the_real_one():
    """It errs high, since an error that all tokens share counts for more."""
    model = encoder(hidden_size=96, intermediate_size=128, initializer_range=0.1)
    batch = ragged(model, (19, 12, 17, 9) * 6)
    converted = int8(model, batch)
    predicted = sum(p.error for p in fast_paths(converted)[0].conversion.products if not p.in_float)
    assert 0.15 < error(model, converted, batch) ** 2 / predicted < 2.5


@pytest.mark.slow
def test_calibration_takes_texts_or_the_sample_and_says_when_it_had_neither(bert_folder):
    model = wb.load(bert_folder).model
    products = [
        fast_paths(wb.jagged.substitute(model, "int8", texts))[0].conversion.products for texts in (None, ["the soup"])
    ]
    assert not torch.equal(products[0][0].center, products[1][0].center)
    with pytest.warns(UserWarning, match="calibrated on random tensors"):
        wb.jagged.substitute(encoder(), "int8")
    with torch.inference_mode():
        assert "int8" in wb.jagged.describe(int8(encoder()))


def test_a_fault_far_under_the_size_of_the_output_is_refused(monkeypatch):
    def linear(arena, target, op, *others, sound_linear=translation.linear):
        wrong = replace(op, scales=op.scales * 0.8) if op.scales is not None else op
        return sound_linear(arena, target, wrong, *others)

    monkeypatch.setattr(translation, "linear", linear)
    with pytest.raises(Unsupported, match="more than its rounding explains"):
        int8(encoder(initializer_range=0.1))


@pytest.mark.slow
def test_the_printed_code_gives_the_model_that_was_measured():
    subject, namespace = reading_words(""), {}
    made = LossyJagged("int8").build(subject, None, lambda: calibration_batches(subject)).model
    exec(wb.compare(subject, ["jagged:int8"], ["thanks"])["jagged:int8"].code, {"your_model": subject}, namespace)
    batch = ragged(subject.model)
    assert torch.equal(namespace["model"](**batch)[0], made(**batch)[0])


@pytest.mark.slow
def test_refusals(monkeypatch):
    model = encoder()
    with pytest.raises(BadArgument, match="Unknown precision 'int4'"):
        wb.jagged.substitute(model, "int4")
    with pytest.raises(BadArgument, match="calibration is for"):
        wb.jagged.substitute(model, calibration=["a"])
    with pytest.raises(BadArgument, match="no inputs"):
        wb.jagged.substitute(model, "int8", [])
    with pytest.raises(Unsupported, match="take float32 weights"):
        int8(encoder().bfloat16())
    assert "lossy" in wb.check(encoder())["onnx:int8"].reason
    assert "needs our own kernels" in wb.check(build("gpt_neox"))["jagged:int8"].reason
    assert "lack the activation mish" in wb.check(encoder(hidden_act="mish"))["jagged:int8"].reason
    assert "do not run, as they lack the activation" in wb.jagged.describe(
        wb.jagged.substitute(encoder(hidden_act="mish"))
    )
    monkeypatch.setattr(machine, "host", lambda: X86(8))
    assert "no bfloat16 instructions" in wb.check(model)["jagged:bf16"].reason
    monkeypatch.setattr(machine, "host", lambda: None)
    assert "need x86-64 with AVX2, or 64-bit ARM" in wb.compare(model, ["jagged:int8"])["jagged:int8"].reason


@dataclass(frozen=True)
class SaysItHasBf16(X86):
    def is_native(self, precision):
        return precision == "bf16" or super().is_native(precision)


@pytest.fixture
def with_bf16(monkeypatch):
    """Where this CPU lacks the instruction, its kernels widen the values."""
    if not (target := machine.host()).is_native("bf16"):
        monkeypatch.setattr(machine, "host", lambda: SaysItHasBf16(**vars(target)))


@pytest.mark.slow
def test_bf16(with_bf16):
    model = build("modernbert")
    converted = wb.jagged.substitute(model, "bf16")
    assert "our own bf16 kernels" in wb.jagged.describe(converted) and converted.dtype == torch.float32
    assert 1e-5 < error(model, converted, inputs_for(model)) < 0.02
    sharp = build("bert", num_hidden_layers=4)
    sharp.encoder.layer[1].attention.self.query.weight *= 400
    sharp.encoder.layer[1].attention.output.dense.weight *= 20
    assert "Kept in bf16" in wb.jagged.describe(int8(sharp))


@pytest.mark.slow
def test_with_the_instruction_set_capped_at_avx2(bert_folder):
    code = f"import workbench as wb; r = wb.compare({bert_folder!r}, ['jagged', 'jagged:int8']); print(r.results[1:])"
    code = f"import workbench.measure.timing as t; t.BUDGET_S = 0; {code}"
    capped = os.environ | {"ATEN_CPU_CAPABILITY": "avx2", "CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.run([sys.executable, "-c", code], env=capped, capture_output=True, text=True, check=True).stdout
    assert "status='match'" in said and "status='close'" in said and "int8 kernels for AVX2" in said


def test_float32_packs_no_weights_that_would_not_fit(monkeypatch):
    assert "our own fp32 kernels" in wb.jagged.describe(wb.jagged.substitute(encoder()))
    monkeypatch.setattr("workbench.optimizations.jagged.free_bytes", lambda _: 1000)
    assert "do not run, as too little memory is free" in wb.jagged.describe(wb.jagged.substitute(encoder()))
