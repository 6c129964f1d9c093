"""A few small checkpoints, for truth."""

import re
import threading

import numpy as np
import onnxruntime
import pytest
import soundfile

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.models.generation import decoding_of
from workbench.runtime.audio import read_audio

pytestmark = pytest.mark.hub


def checked(*args, **kwargs):
    """A comparison that ends before its timing."""
    stop = threading.Event()
    return wb.compare(*args, **kwargs, stop=stop, watch=lambda step: step.message.startswith("Timing") and stop.set())


@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
        ("distilbert/distilbert-base-cased-distilled-squad", "question-answering"),
    ],
)
def test_encoders_match(model, task):
    report = checked(model, max_length=48, sample=8, device="cpu")
    assert report.task == task
    for result in report.results[1:]:
        assert result.status == "match", result.reason
        assert result.parity.agreement.value > 0.99999


def test_whisper_gives_generates_tokens_and_the_spoken_words_of_long_stereo_audio(tmp_path):
    fixed, directions = (read_audio(FOLDER / name, 44100) for name in ("fixed.flac", "directions.flac"))
    wave = np.concatenate([np.pad(fixed, (0, 30 * 44100 - len(fixed))), directions])  # a window for each
    soundfile.write(clips := tmp_path / "long.wav", np.stack([wave, wave], axis=1), 44100)
    result = checked("openai/whisper-tiny", ["onnx"], clips, generate={"num_beams": 4}, device="cpu")["onnx"]
    assert result.status == "match", result.reason
    spoken = "thanks that fixed it turn left at the library then take the second street on your right"
    assert [re.sub(r"[^a-z ]", "", pair.actual.lower()) for pair in result.parity.texts] == [spoken]
    assert result.recordings[0].segments[-1].end > 30


def test_whisper_from_a_waveform_in_silence_and_with_timestamps(tmp_path):
    subject = wb.load("openai/whisper-tiny", device="cpu")
    speech = read_audio(FOLDER / "rain.flac", 16000)
    waves = np.stack([speech, np.zeros_like(speech)])
    runner = wb.onnx.load(wb.onnx.export(subject, tmp_path / "model.onnx", waveform=True), "cpu")
    batch = {"input_features": subject.processor(waves, sampling_rate=16000, return_tensors="pt").input_features}
    for settings in ({"return_timestamps": True, "ban_pattern": r"\d"}, {"language": "fr", "task": "translate"}):
        decoding = decoding_of(subject.model, {"max_new_tokens": 24, **settings}, subject.tokenizer)
        expected = decoding.generate(subject.model, decoding.prompted(subject.model, batch))
        assert runner.generate(waves, **decoding.asked).tolist() == expected.tolist()

    too_long = np.zeros((1, 480001), np.float32)
    with pytest.raises(ValueError, match="Split longer audio"):
        runner.generate(too_long)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    with pytest.raises(Exception, match="ConstantOfShape"):
        session.run(None, {"waveform": too_long})


@pytest.mark.parametrize(
    ("model", "inputs", "printed"),
    [
        ("distilbert/distilgpt2", ["Thanks"], "The soup was cold."),
        pytest.param("openai/whisper-tiny", [FOLDER / "fixed.flac"], "you", marks=pytest.mark.exhaustive),
        ("sentence-transformers/all-MiniLM-L6-v2", ["Thanks"], "array"),
    ],
)
def test_the_snippet_runs(model, inputs, printed, tmp_path, monkeypatch, capsys):
    generate = None if "MiniLM" in model else {"max_new_tokens": 3, "ban_words": ['it\'s "x"']}
    file = checked(model, ["onnx"], inputs, generate=generate, device="cpu")["onnx"].file
    monkeypatch.chdir(tmp_path)
    exec(file.snippet, {})
    assert printed in capsys.readouterr().out
    assert [path.stat().st_size for path in tmp_path.glob("onnx-*/model.onnx")] == [file.size_bytes]


def test_prompts_that_are_too_long_or_empty(tmp_path):
    subject, generate = (
        wb.load("distilbert/distilgpt2", device="cpu"),
        {"max_new_tokens": np.int64(2), "ban_words": {"a"}},
    )
    report = checked(subject, ["onnx"], ["word " * 1100], generate=generate)
    assert report["onnx"].status == "match"
    assert "truncated to 1022 tokens" in " ".join(report.notes)
    assert wb.Report.load(report.save(tmp_path / "run.json")) == report
    with pytest.raises(ValueError, match="Input 2 is empty"):
        checked(subject, ["onnx"], ["Thanks", ""])
