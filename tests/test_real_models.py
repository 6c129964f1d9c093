"""A few small checkpoints, for truth."""

import re

import pytest

import workbench as wb
from workbench.models.samples import FOLDER

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
        ("distilbert/distilbert-base-cased-distilled-squad", "question-answering"),
    ],
)
def test_encoders_match(model, task):
    report = wb.compare(model, max_length=64, device="cpu")
    assert report.task == task
    for result in report.results[1:]:
        assert result.status == "match", result.reason
        assert result.parity.agreement.value > 0.99999


def test_whisper_gives_generates_tokens_and_the_spoken_words():
    clips = [FOLDER / "fixed.flac", FOLDER / "directions.flac"]
    result = wb.compare("openai/whisper-tiny", ["onnx"], clips, generate={"num_beams": 4}, device="cpu")["onnx"]
    assert result.status == "match", result.reason
    assert [re.sub(r"[^a-z ]", "", pair.actual.lower()) for pair in result.parity.texts] == [
        "thanks that fixed it",
        "turn left at the library then take the second street on your right",
    ]
