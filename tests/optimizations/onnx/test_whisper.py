"""The exported search against `GenerationMixin.generate`, called here directly."""

import numpy as np
import onnxruntime
import pytest
import torch
from small_models import features, whisper
from transformers import GenerationMixin
from transformers.generation import WhisperTimeStampLogitsProcessor

import workbench as wb

PROMPT = [41, 42, 45, 47]


@pytest.fixture(scope="module")
def model():
    return whisper()


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return wb.onnx.export(model, tmp_path_factory.mktemp("whisper") / "model.onnx")


@pytest.fixture(scope="module")
def runner(path):
    return wb.onnx.load(path, device="cpu")


def reference(model, prompt=PROMPT, **settings):
    prompts = torch.as_tensor(prompt).expand(6, -1)
    return GenerationMixin.generate(model, features(model), decoder_input_ids=prompts, **settings)


def test_the_inputs_end_at_different_steps(model):
    assert len(set((reference(model, num_beams=3) != 40).sum(dim=1).tolist())) > 2


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("beams", range(1, 9))
def test_beams_and_length_penalty(model, runner, beams, penalty):
    settings = {"num_beams": beams, "length_penalty": penalty, "num_return_sequences": min(beams, 3)}
    actual = runner.generate(features(model), language="en", return_dict_in_generate=True, **settings)
    expected = reference(model, return_dict_in_generate=True, output_scores=True, **settings)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    if beams > 1:
        torch.testing.assert_close(actual.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize(
    "settings",
    [{"max_length": 5}, {"max_new_tokens": 7}, {"min_length": 12}, {"min_new_tokens": 9}, {"repetition_penalty": 1.7}],
    ids=str,
)
def test_settings_that_are_inputs(model, runner, beams, settings):
    actual = runner.generate(features(model), language="en", num_beams=beams, **settings)
    assert actual.tolist() == reference(model, num_beams=beams, **settings).tolist()
    assert actual.tolist() != reference(model, num_beams=beams).tolist()


@pytest.mark.parametrize("beams", [1, 4])
def test_timestamps(model, runner, beams):
    rules = WhisperTimeStampLogitsProcessor(model.generation_config, begin_index=3)
    settings = {"num_beams": beams, "min_length": 20, "max_length": 30}
    expected = reference(model, PROMPT[:3], logits_processor=[rules], **settings)
    actual = runner.generate(features(model), language="en", return_timestamps=True, **settings)
    assert actual.tolist() == expected.tolist()
    assert (expected[:, 4:] > 47).any()


def test_language_is_detected_for_each_row_or_given(model, runner):
    prompts = torch.tensor([41, 42, 47]).repeat(6, 1)  # with no language asked for, generate() names no task
    prompts[:, 1] = model.detect_language(features(model))
    assert runner.generate(features(model), num_beams=2).tolist() == reference(model, prompts, num_beams=2).tolist()
    translated = runner.generate(features(model), language="french", task="translate")
    assert translated.tolist() == reference(model, [41, 43, 46, 47]).tolist()


def test_a_checkpoint_that_forces_its_language(tmp_path):
    model = whisper()
    model.generation_config.forced_decoder_ids = [[1, 44], [2, 46]]
    runner = wb.onnx.load(wb.onnx.export(model, tmp_path / "model.onnx"), "cpu")
    assert runner.generate(features(model))[:, :4].tolist() == [[41, 44, 46, 47]] * 6


def test_english_only_with_128_mel_bins(tmp_path):
    model = whisper(multilingual=False, num_mel_bins=128)
    runner = wb.onnx.load(wb.onnx.export(model, tmp_path / "model.onnx", generate={"num_beams": 3}), "cpu")
    assert runner.generate(features(model)).tolist() == reference(model, [41, 47], num_beams=3).tolist()
    with pytest.raises(ValueError, match="English-only"):
        runner.generate(features(model), language="fr")


def test_masks(model, runner):
    plain = reference(model, num_beams=3)
    common, first = int(plain[:, 4:6].flatten().mode().values), int(plain[2, 4])
    mask = torch.ones(64).index_fill(0, torch.tensor(common), 0)
    suppressed = [*model.generation_config.suppress_tokens, common]
    actual = runner.generate(features(model), language="en", num_beams=3, vocab_mask=mask)
    assert actual.tolist() == reference(model, num_beams=3, suppress_tokens=suppressed).tolist()

    prefix = torch.ones(6, 64)
    prefix[2, first] = 0
    actual = runner.generate(features(model), language="en", num_beams=3, prefix_vocab_mask=prefix)
    assert actual[2, 4] != first
    assert all(actual[row][actual[row] != 40].tolist() == plain[row][plain[row] != 40].tolist() for row in (0, 1, 3))


def test_plain_onnxruntime_needs_only_the_features(model, path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {"input_features": features(model).numpy()}
    sequences, scores = session.run(["sequences", "sequence_scores"], feeds)
    assert (sequences.shape, sequences.dtype, scores.shape, scores.dtype) == ((6, 1, 18), "int32", (6, 1), "float32")

    whole = {"max_length": 11, "min_length": 0, "num_beams": 4, "num_return_sequences": 2, "logits_processor": 0}
    feeds |= {name: np.int32([value]) for name, value in whole.items()}
    feeds |= {"length_penalty": np.float32([1]), "repetition_penalty": np.float32([1])}
    feeds |= {"vocab_mask": np.ones(64, "int32"), "prefix_vocab_mask": np.ones((6, 64), "int32")}
    sequences, _ = session.run(None, feeds | {"decoder_input_ids": np.int32([PROMPT] * 6)})
    assert (
        sequences.reshape(12, 11).tolist()
        == reference(model, max_length=11, num_beams=4, num_return_sequences=2).tolist()
    )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lower_precisions_take_float32_features(model, precision, tmp_path):
    path = wb.onnx.export(model, tmp_path / "model.onnx", precision, {"language": "en"}, False, False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert not {"vocab_mask", "prefix_vocab_mask"} & {value.name for value in session.get_inputs()}
    sequences, scores = session.run(None, {"input_features": features(model).numpy()})
    assert scores.dtype == "float32"
    assert (sequences[:, 0, 4] == reference(model)[:, 4].numpy()).sum() >= 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_mask": [1, 1]}, r"shape \(64,\)"),
        ({"vocab_mask": [0] * 64}, "all zeros"),
        ({"vocab_mask": [0, 1] + [0] * 62}, "leave no tokens"),
        ({"prefix_vocab_mask": [[1] * 64]}, r"shape \(6, 64\)"),
        ({"max_length": 41}, "40 positions"),
        ({"max_length": 3}, "counts a prompt of 3"),
        ({"num_beams": 0}, "num_beams must"),
        ({"num_return_sequences": 2}, "more than num_beams"),
        ({"language": "klingon"}, "no language"),
        ({"num_beam": 2}, "no setting 'num_beam'"),
        ({"min_new_tokens": "3"}, "min_new_tokens must"),
        ({"bad_words_ids": [5]}, "list of lists"),
        ({"return_timestamps": "word"}, "True or False"),
        ({"input_features": "hello"}, "array of numbers"),
        ({"do_sample": True}, "not an input"),
        ({"decoder_input_ids": [[41]]}, "one row for each"),
        ({"input_features": torch.zeros(1, 8, 30)}, "Split longer audio"),
    ],
)
def test_bad_arguments(model, runner, settings, message):
    with pytest.raises(ValueError, match=message):
        runner.generate(**{"input_features": features(model), **settings})


def test_a_setting_that_the_graph_cannot_follow_is_refused_by_name(model, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="cannot follow sequence_bias"):
        wb.onnx.export(model, tmp_path / "model.onnx", generate={"sequence_bias": [[[5], 1.0]]})
