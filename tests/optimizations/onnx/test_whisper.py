"""The exported search against `GenerationMixin.generate`, called here directly."""

import numpy as np
import onnxruntime
import pytest
import torch
from searches import PROMPT, reference
from small_models import features, whisper

import workbench as wb


@pytest.fixture(scope="module")
def model():
    return whisper()


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return wb.onnx.export(model, tmp_path_factory.mktemp("whisper") / "model.onnx")


@pytest.fixture(scope="module")
def runner(path):
    return wb.onnx.load(path, device="cpu")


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
@pytest.mark.slow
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
