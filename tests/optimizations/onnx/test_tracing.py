"""Text, vision and audio encoders beyond the anatomy table."""

import re

import onnxruntime
import pytest
import torch
import transformers
from architectures import build
from PIL import Image
from small_models import assert_same, encoder, ragged, shaken

import workbench as wb

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 48}


def exported(model, folder, precision="fp32"):
    return wb.onnx.load(wb.onnx.export(model, folder / "model.onnx", precision), device="cpu")


def test_text_at_any_batch_and_length(tmp_path):
    model = encoder("electra")
    assert "traced" in wb.check(model)["onnx"].reason
    runner = exported(model, tmp_path)
    for batch in (ragged(model), ragged(model, [1]), ragged(model, (70, 2))):
        assert_same(runner(**batch), model(**batch), batch["attention_mask"])
    assert runner.fused["SkipLayerNormalization"] >= 5


@pytest.mark.parametrize(("precision", "error"), [("fp32", 2e-5), ("fp16", 1e-2), ("int8", 0.1)])
def test_vision(precision, error, tmp_path):
    torch.manual_seed(0)
    model = shaken(transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, image_size=32, patch_size=8)))
    runner = exported(model, tmp_path, precision)
    for images in (torch.randn(1, 3, 32, 32), torch.randn(5, 3, 32, 32)):
        assert_same(runner(images), model(images), tolerance=error)


def test_audio_through_compare_which_names_the_fusions():
    torch.manual_seed(0)
    model = shaken(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, conv_dim=[8] * 7)))
    result = wb.compare(model, ["onnx"], {"input_values": torch.randn(3, 7001)}, batch_size=2)["onnx"]
    assert result.status == "match", result.reason
    assert "traced" in result.ran
    assert re.search("2 (MultiHead)?Attention", result.ran)


@pytest.mark.parametrize("size", [{"height": 24, "width": 24}, {"shortest_edge": 24}])
def test_a_traced_file_takes_what_the_processor_makes(size):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    processor = transformers.ViTImageProcessorPil(size=size)
    subject = wb.load(shaken(transformers.ResNetForImageClassification(config), 0.01), processor)
    pictures = [Image.effect_noise(shape, 60) for shape in ((50, 30), (30, 90))]
    result = wb.compare(subject, ["onnx"], pictures, batch_size=1)["onnx"]
    assert result.status == "match", result.reason
    assert ("24, 24" in result.file.inputs["pixel_values"]) == ("height" in size)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_file_is_limited_to_the_length_that_it_was_probed_at(precision, tmp_path):
    """Past 14 blocks, BigBird's attention turns sparse, which a short trace never sees."""
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 99, "block_size": 32, "max_position_embeddings": 640, "num_hidden_layers": 1}
    model, path = shaken(transformers.BigBirdModel(transformers.BigBirdConfig(**sizes))), tmp_path / "model.onnx"
    with pytest.warns(UserWarning, match="takes 320 tokens at most"):
        runner = exported(model, tmp_path, precision)
    assert model.attention_type == "block_sparse"
    assert runner(**ragged(model, [320])).last_hidden_state.shape == (1, 320, 32)
    with pytest.raises(wb.WorkbenchError, match="length it was probed at"):
        runner(**ragged(model, [321]))
    feeds = {name: ragged(model, [321])["attention_mask"].numpy() for name in runner.inputs}
    with pytest.raises(Exception, match="takes a length of 320 at most"):
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)
    with pytest.raises(wb.WorkbenchError, match=r"At a length of 640: .* differs"):
        wb.onnx.export(model, path, precision, max_length=640)


def test_a_file_may_be_limited_to_less_than_the_usual_probe(tmp_path):
    model = build("electra")
    runner = wb.onnx.load(wb.onnx.export(model, tmp_path / "model.onnx", max_length=8), "cpu")
    assert runner(input_ids=torch.ones(1, 8).long()).last_hidden_state.shape[:2] == (1, 8)
    with pytest.raises(ValueError, match="takes 8 tokens at most"):
        runner(input_ids=torch.ones(1, 9).long())


def test_position_embeddings_that_are_scaled_down(tmp_path):
    """As in the published DINOv2, whose processor makes smaller pictures than its positions are for."""
    model = build("dinov2", num_hidden_layers=1, image_size=48)
    subject = wb.load(model, transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}))
    images = torch.randn(3, 3, 16, 16)
    assert_same(exported(subject, tmp_path)(images), model(images))


@pytest.mark.parametrize("kind", ["detr", "yolos"])
def test_a_detector_takes_what_its_processor_makes_and_runs_in_a_pipeline(kind, tmp_path):
    changes = {"num_hidden_layers": 1, "image_size": [96, 96], "patch_size": 16}
    if kind == "detr":
        backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
        config = transformers.DetrConfig(backbone_config=backbone, num_queries=4, **sizes)
        torch.manual_seed(0)
        model = shaken(transformers.DetrForObjectDetection(config), 0.05)
    else:
        model = build(kind, "ObjectDetection", **changes)
    processor = getattr(transformers, f"{kind.title()}ImageProcessorPil")(
        size={"shortest_edge": 48, "longest_edge": 96}
    )
    assert wb.check(model)["onnx"].ok
    runner = exported(wb.load(model, processor), tmp_path)
    pictures = [Image.radial_gradient("L").convert("RGB").resize(size) for size in ((90, 60), (60, 80))]
    batch = processor(images=pictures, return_tensors="pt")
    assert not batch["pixel_mask"].all()
    for given in (batch, {"pixel_values": batch["pixel_values"]}):
        torch.testing.assert_close(runner(**given).pred_boxes, model(**given).pred_boxes, atol=1e-4, rtol=0)
    found, expected = (
        transformers.pipeline("object-detection", each, image_processor=processor, device="cpu")(
            pictures[0], threshold=0
        )
        for each in (runner, model)
    )
    assert found and [box["score"] for box in found] == pytest.approx([box["score"] for box in expected], abs=1e-4)


@pytest.mark.parametrize(("kind", "precision", "error"), [("bart", "fp32", 1e-4), ("t5", "int8", 0.1)])
def test_a_classifier_with_a_decoder_reads_pairs_and_refuses_what_the_model_does(kind, precision, error, tmp_path):
    layers = (
        {"num_layers": 1, "decoder_start_token_id": 0, "eos_token_id": 2} if kind == "t5" else {"encoder_layers": 1}
    )
    model = build(kind, "SequenceClassification", **layers)
    assert wb.check(model)[f"onnx:{precision}"].ok
    runner = wb.onnx.load(wb.onnx.export(model, tmp_path / "model.onnx", precision, max_length=24), "cpu")
    ids = torch.tensor([[5, 7, 8, 2, 2, 9, 2, model.config.pad_token_id], [5, 7, 8, 2, 2, 10, 11, 2]])
    batch = {"input_ids": ids, "attention_mask": (ids != model.config.pad_token_id).long()}
    torch.testing.assert_close(runner(**batch).logits, model(**batch).logits, atol=error, rtol=0)
    with pytest.raises(wb.WorkbenchError, match="same number of end tokens"):
        runner(input_ids=torch.tensor([[5, 7, 8, 2], [5, 2, 2, 2]]))
