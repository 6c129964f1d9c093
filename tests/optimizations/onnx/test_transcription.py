"""A recording's features and windows, and the comparisons that take whole recordings."""

import tracemalloc
import warnings
from dataclasses import astuple

import numpy as np
import pytest
import soundfile
import torch
from small_models import generator
from small_speech import own_generate, save_whisper, sound
from transformers import GenerationMixin

import workbench as wb
from workbench.data.readers import Inputs
from workbench.data.recordings import Clip
from workbench.measure.parity import long_form as with_torch
from workbench.models.generation import decoding_of
from workbench.models.generation.followed import for_our_search
from workbench.models.generation.whisper_tokens import feature_extractor
from workbench.optimizations.jagged.generation import backend_of
from workbench.runtime import long_form

pytestmark = pytest.mark.filterwarnings("ignore:Speech may be missing", "ignore:The checkpoint's max_length")


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return wb.load(save_whisper(tmp_path_factory.mktemp("whisper")), device="cpu")


@pytest.fixture(scope="module")
def runner(subject, tmp_path_factory):
    return wb.onnx.load(wb.onnx.export(subject, tmp_path_factory.mktemp("whisper") / "model.onnx"), "cpu")


def config(mels=80):
    return long_form.Config(mels, 3000, 448, 0, 1, [], [], 448, None)


@pytest.mark.parametrize(("mels", "count"), [(80, 1), (80, 480_000), (128, 480_159), (80, 2 * 2**18 + 77)])
def test_the_features_are_the_extractors_at_any_window(mels, count):
    wave = sound(count / 16000)
    whole = {"truncation": False, "padding": "longest"} if count > 480_000 else {}
    expected = feature_extractor(mels)(wave, sampling_rate=16000, **whole).input_features[0]
    source = long_form.Source(wave, config(mels))
    assert source.frames == expected.shape[1]
    for seek in (0, 2, 2998):
        window = np.pad(expected, ((0, 0), (0, 3000)))[None, :, seek : seek + 3000]
        np.testing.assert_allclose(source.window(seek, 3000)["input_features"], window, atol=2e-3)


def test_with_no_room_for_a_temporary_file_the_features_are_the_same(monkeypatch, tmp_path):
    expected = long_form.Source(wave := sound(70), config()).window(3500, 3000)["input_features"]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert np.array_equal(long_form.Source(wave, config()).window(3500, 3000)["input_features"], expected)


def test_the_originals_features_are_the_same_in_parts(subject, monkeypatch):
    whole = with_torch.features_of(subject, wave := sound(5.51))
    monkeypatch.setattr(with_torch, "FRAMES_AT_ONCE", 110)
    torch.testing.assert_close(with_torch.features_of(subject, wave), whole)


def test_a_file_and_arrays_of_any_layout_agree(runner, tmp_path):
    wave = (sound(2.5) * 2**15).astype(np.int16)
    soundfile.write(tmp_path / "a.flac", np.stack([wave, wave], axis=1), 16000)
    forms = [tmp_path / "a.flac", wave, np.stack([wave, wave]), torch.tensor(wave / 2**15), (wave / 2**15).tolist()]
    first, *others = (runner.transcribe(form) for form in forms)
    assert first.text and all(other == first for other in others)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_length(tmp_path):
    def peak(minutes):
        soundfile.write(tmp_path / "a.wav", np.zeros((minutes * 60 * 8000, 2), np.int16), 8000)
        tracemalloc.start()
        decoder = long_form.ExportedDecoder(tmp_path / "a.wav", config(8), lambda **_: (np.zeros((1, 1)), [0]), str)
        windows = list(long_form.transcribe(decoder, config(8)))
        assert len(windows) == 2 * minutes
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(6)[0] < 1.2 * peak(2)[0]


@pytest.mark.parametrize("beams", [1, 2])
def test_the_searches_probabilities_are_the_originals(subject, runner, beams):
    settings = {"return_timestamps": True, "num_beams": beams, "length_penalty": 0.5}
    decoding, wave = decoding_of(subject.model, settings), sound(2)
    transcription = with_torch.Transcription(subject, decoding)
    generate = with_torch.whispers_generate(subject, decoding, subject.model)
    original = with_torch._Decoder(transcription, generate, Clip("a", wave, 2, 1), {})

    def search(**inputs):
        return runner.generate(**settings | inputs, return_dict_in_generate=True).to_tuple()

    native = backend_of(wb.jagged.substitute(subject), for_our_search(decoding))
    decoders = [long_form.ExportedDecoder(wave, transcription.config, search, str)]
    for decoder in decoders + ([native.decoder(wave, transcription.config, str)[0]] if native else []):
        with warnings.catch_warnings(action="ignore"):
            expected, found = (each.generate(20, 50, transcription.config.start, 15) for each in (original, decoder))
        assert found == (expected[0], pytest.approx(expected[1], abs=1e-3))
        assert decoder.after_start(20, 50) == pytest.approx(original.after_start(20, 50), abs=1e-3)


def test_what_can_drop_speech_says_so(subject, runner):
    with pytest.warns(UserWarning, match="Speech may be missing: 2 of 2 windows reached the length limit"):
        assert runner.transcribe(sound(2), max_new_tokens=2).notes
    wave = sound(4.37)
    seek = next(window.seek for window in runner.transcribe(wave).windows[1:] if window.seek % 100)
    features = with_torch.features_of(subject, wave).unfold(2, 100, 2)[0, :, : seek // 2].transpose(0, 1)
    with pytest.warns(UserWarning, match=r"transcribe\(\) goes on"):
        runner.generate(features, return_timestamps=True, max_new_tokens=12)
    with warnings.catch_warnings(action="error"):
        runner.generate(features[:2])
    tensors, timestamps = {"input_features": features[:1]}, {"return_timestamps": True}
    assert "speech may be missing on both sides" in repr(wb.compare(subject, [], tensors, generate=timestamps))
    fixed = wb.compare(subject, [], wave, generate={"return_timestamps": False})
    assert fixed.inputs.count == 5 and "split at pauses" in repr(fixed)


def test_only_whisper_transcribes(tmp_path):
    assert not hasattr(wb.onnx.load(wb.onnx.export(generator("gpt2"), tmp_path / "model.onnx"), "cpu"), "transcribe")


@pytest.mark.slow
def test_a_comparison_takes_whole_recordings(subject, tmp_path):
    def by_windows(model):
        own = model.generate
        model.generate = lambda *given, **named: GenerationMixin.generate(own.__self__, *given, **named)
        return model

    def nudged(model):
        model.proj_out.weight.mul_(1 + 0.2 * torch.randn_like(model.proj_out.weight))
        return model

    def translating(model):
        model.generation_config.forced_decoder_ids = [[1, None], [2, model.generation_config.task_to_id["translate"]]]
        return model

    waves, settings = [sound(2.3), sound(0.5, seed=1)], {"max_new_tokens": 10}
    expected = [own_generate(subject, wave, **settings) for wave in waves]
    inputs = Inputs(waves, [text for text, _ in expected])
    report = wb.compare(subject, ["onnx", by_windows, nudged, translating], inputs, generate=settings, sort=True)
    assert [result.status for result in report] == ["match", "match", "match", "mismatch", "mismatch"], repr(report)
    assert "not a tie" in report["nudged"].reason and "<|translate|>" in report["translating"].reason
    assert "transcribe()" in report["onnx"].ran and "long-form generate()" in report["baseline"].ran
    assert [pair.actual for pair in report["onnx"].parity.texts] == inputs.labels and report["onnx"].quality.value == 0
    for result in wb.Report.load(report.save(tmp_path / "run.json")).results[:3]:
        assert [list(map(astuple, each.segments)) for each in result.recordings] == [found for _, found in expected]
        assert result.tokens_per_s and result.first_token_ms


@pytest.mark.slow
def test_a_whole_recording_is_shown_without_its_bans(subject):
    wave, settings = sound(2.3), {"max_new_tokens": 10}
    free, _ = own_generate(subject, wave, **settings)
    (pair,) = wb.compare(subject, ["onnx"], [wave], generate=settings | {"ban_pattern": free[0]})["onnx"].parity.texts
    assert pair.without_bans == free and free[0] not in pair.expected
