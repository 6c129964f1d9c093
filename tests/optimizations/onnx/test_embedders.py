"""Encoders with rotations, windows and relative embeddings, and decoders used as encoders, as written graphs."""

import onnxruntime
import pytest
from architectures import VARIANTS, build, build_variant, inputs_for, longrope
from small_models import assert_same, ragged

import workbench as wb
from workbench.optimizations.onnx import attention

pytestmark = pytest.mark.slow
KINDS = ["deberta-v2", "modernbert", "nomic_bert", "gte", "jina_embeddings_v3", "eurobert"]
KINDS += ["qwen3", "gemma3_text", "mistral"]


def exported(model, folder, precision="fp32", **options):
    assert "traced" not in wb.check(model)["onnx"].reason
    return wb.onnx.load(wb.onnx.export(model, folder / "model.onnx", precision, **options), "cpu")


def batches(model):
    """Short rows are padded for attention, and long ones take a loop unless they have holes."""
    holes, empty = ragged(model, (70, 33, 5)), ragged(model, (40, 0, 3))
    holes["attention_mask"][:, 2::3] = 0
    return [
        ragged(model),
        ragged(model, [1]),
        ragged(model, (90, 33, 2)),
        ragged(model, (4, 50), left=True),
        holes,
        empty,
    ]


def check(runner, model, batch, tolerance=1e-4):
    actual, expected = (each(**batch).last_hidden_state for each in (runner, model))
    assert_same({"x": actual}, {"x": expected}, batch["attention_mask"], tolerance)
    assert actual.isfinite().all()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", [*KINDS, *VARIANTS])
def test_hidden_states_under_any_mask(name, device, tmp_path):
    model = build_variant(name) if name in VARIANTS else build(name)
    runner = exported(model, tmp_path, device=device)
    for batch in batches(model):
        check(runner, model, batch)


@pytest.mark.parametrize("name", ["embeddinggemma", "qwen3 with a window"])
def test_a_window_too_wide_for_bands(name, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "WIDEST_BAND", 2)
    runner = exported(model := build_variant(name), tmp_path)
    for batch in batches(model):
        check(runner, model, batch)


@pytest.mark.parametrize(
    ("kind", "auto", "changes"),
    [
        *((kind, "SequenceClassification", {}) for kind in KINDS),
        *((kind, "MaskedLM", {}) for kind in KINDS[:6]),
        *((kind, "TokenClassification", {}) for kind in ("modernbert", "eurobert", "qwen3")),
        ("modernbert", "QuestionAnswering", {}),
        ("modernbert", "SequenceClassification", {"classifier_pooling": "mean", "classifier_activation": "silu"}),
        ("eurobert", "SequenceClassification", {"classifier_pooling": "bos"}),
        ("deberta-v2", "SequenceClassification", {"pooler_hidden_act": "tanh"}),
    ],
    ids=str,
)
def test_heads(kind, auto, changes, tmp_path):
    model = build(kind, auto, **changes)
    runner = exported(model, tmp_path)
    for shape in ("right", "left")[: 1 + hasattr(model, "score")]:
        batch = inputs_for(model, shape)
        expected = {name: value for name, value in model(**batch).items() if name.endswith("logits")}
        assert_same(runner(**batch), expected, batch["attention_mask"], 1e-4)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", ["deberta-v2-xlarge", "embeddinggemma"])
@pytest.mark.filterwarnings("ignore:.*is lossy")
def test_lower_precisions(name, precision, tmp_path):
    model = build_variant(name)
    runner = exported(
        model, tmp_path, precision, **{"calibration": dict(inputs_for(model))} if precision == "int8" else {}
    )
    batch = ragged(model, (60, 7))
    actual, expected = (each(**batch).last_hidden_state[batch["attention_mask"] != 0] for each in (runner, model))
    assert 0 < (actual - expected).norm() / expected.norm() < (0.01 if precision == "fp16" else 0.1)


def test_gemmas_residual_stream_may_outgrow_half_precision(tmp_path):
    model = build("gemma3_text")
    model.layers[0].post_feedforward_layernorm.weight[0] = 2e5
    with pytest.warns(UserWarning, match="lossy"):
        check(exported(model, tmp_path, "fp16"), model, ragged(model), 0.02)


def test_longrope_ends_where_its_angles_change(tmp_path):
    model = build("phi3", **longrope(30))
    with pytest.warns(UserWarning, match="30 tokens at most"):
        runner = exported(model, tmp_path)
    check(runner, model, ragged(model, (30, 4)))
    with pytest.raises(wb.WorkbenchError, match="30"):
        runner(**ragged(model, [31]))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    with pytest.raises(Exception, match="a length of 30 at most"):
        session.run(None, {name: value.numpy() for name, value in ragged(model, [31]).items()})


def test_max_length_limits_a_written_file_too(tmp_path):
    runner = exported(model := build("modernbert"), tmp_path, max_length=9)
    check(runner, model, ragged(model, (9, 2)))
    with pytest.raises(wb.WorkbenchError, match="9"):
        runner(**ragged(model, [10]))


def test_a_head_that_the_row_lacks_is_traced():
    assert "traced" in wb.check(build("deberta-v2", "MaskedLM", legacy=False))["onnx"].reason


@pytest.mark.hub
def test_modernbert_on_real_weights_past_its_window(tmp_path):
    subject = wb.load("answerdotai/ModernBERT-base", device="cpu")
    model, texts = subject.model, ["Rain fell on the [MASK] all night. " * 18, "The capital of France is [MASK]."]
    batch = dict(subject.tokenizer(texts, padding=True, return_tensors="pt"))
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:4], 4  # both kinds, and quick
    expected = model.model(**batch)
    assert batch["input_ids"].shape[1] > 2 * model.config.sliding_window
    for fast in (wb.jagged.substitute(model.model), exported(model.model, tmp_path)):
        assert_same(fast(**batch), expected, batch["attention_mask"], 1e-3)
