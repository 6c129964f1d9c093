"""`transcribe` against Whisper's own long-form `generate()`."""

import io
from dataclasses import astuple

import numpy as np
import pytest
import soundfile
from small_speech import own_generate, save_whisper, sound

import workbench as wb
from workbench.data import samples
from workbench.measure.parity import long_form as with_torch
from workbench.runtime.audio import read_audio

pytestmark = pytest.mark.filterwarnings("ignore:Speech may be missing", "ignore:The checkpoint's max_length")


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return wb.load(save_whisper(tmp_path_factory.mktemp("whisper")), device="cpu")


@pytest.fixture(scope="module")
def runner(subject, made):
    return made(subject)


def plain(transcript):
    return transcript.text, [astuple(segment) for segment in transcript.segments]


@pytest.mark.parametrize(
    ("seconds", "settings"),
    [
        (4.37, {"max_new_tokens": 12}),
        (0.6, {"language": "fr", "task": "translate", "max_new_tokens": 8}),
        (3, {"language": "en", "num_beams": 3, "max_new_tokens": 14}),
        (3, {"prompt": "ada, bo", "max_new_tokens": 12}),
    ],
    ids=str,
)
def test_the_text_and_times_are_those_of_generate(subject, runner, seconds, settings):
    expected = own_generate(subject, sound(seconds), **settings)
    assert plain(runner.transcribe(sound(seconds), **settings)) == expected and expected[0]


def test_windows_start_where_the_last_segment_ended(runner):
    seeks = [window.seek for window in runner.transcribe(sound(4.37)).windows]
    assert any(seek % 100 for seek in seeks) and len(seeks) > 4


def test_a_damaged_file_is_transcribed_with_one_note(subject, runner, tmp_path):
    soundfile.write(file := tmp_path / "a.flac", sound(2.5), 16000)
    file.write_bytes(file.read_bytes()[:-3000])
    with pytest.warns(UserWarning, match="a.flac is damaged"):
        transcript = runner.transcribe(file)
    assert transcript.segments[-1].end > 1 and sum("damaged" in note for note in transcript.notes) == 1


def test_the_language_is_reported(subject, runner):
    detected = subject.model.detect_language(with_torch.features_of(subject, sound(0.5)))
    assert f"<|{runner.transcribe(sound(0.5)).language}|>" == subject.tokenizer.decode(detected)
    assert [runner.transcribe(sound(0.5), name).language for name in ("French", "en")] == ["fr", "en"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"audio": "no such.wav"}, "is not a file"),
        ({"audio": np.zeros(0)}, "has no samples"),
        ({"audio": np.full(9, np.nan)}, "finite"),
        ({"audio": None}, "is not audio"),
        ({"audio": io.BytesIO()}, "is not audio"),
        ({"prompt": ["ada"]}, "prompt must be a text"),
        ({"prompt": "a" * 30}, "takes 19 at most"),
        ({"prompt": "<|fr|>"}, "special token"),
        ({"language": "klingon"}, "no language"),
        ({"num_beams": 0}, "num_beams must"),
        ({"max_new_tokens": -1}, "max_new_tokens must"),
        ({"return_timestamps": False}, "sets return_timestamps itself"),
        ({"num_return_sequences": 2, "num_beams": 2}, "sets num_return_sequences itself"),
    ],
)
def test_bad_arguments(runner, arguments, message):
    with pytest.raises(ValueError, match=message):
        runner.transcribe(**{"audio": sound(0.2), **arguments})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_every_variant_hears_a_full_window_again_in_halves(subject, runner, search, untimed):
    timestamps = range(subject.model.generation_config.no_timestamps_token_id + 2, subject.model.config.vocab_size)
    unending = {"suppress_tokens": [*subject.model.generation_config.suppress_tokens, *timestamps], "min_length": 40}
    with pytest.warns(UserWarning, match="reached the length limit"):
        assert runner.transcribe(sound(1), **unending).windows[0].size == 100 // 8
    report = wb.compare(subject, [search, "bettertransformer"], [sound(1.02)], generate=unending)
    assert [result.status for result in report] == ["match"] * 3, repr(report)


@pytest.fixture(scope="module")
def tiny(made):
    subject = wb.load("openai/whisper-tiny", device="cpu")
    return subject, made(subject)


def speech(name):
    return read_audio(samples.FOLDER / f"{name}.flac", 16000)


def speech_between_a_hum_and_silence():
    hum = np.sin(np.arange(40 * 16000) * 0.0236) / 40 + np.random.default_rng(1).normal(0, 0.002, 40 * 16000)
    return np.concatenate([hum, speech("rain"), np.zeros(60 * 16000)], dtype="f")


@pytest.mark.hub
def test_whisper_tiny_misses_no_speech_of_a_long_recording(tiny):
    (subject, runner), rain = tiny, speech("rain")
    wave = np.concatenate([np.pad(rain, (0, 28 * 16000 - len(rain))), speech("directions")])  # it speaks across 30 s
    transcript = runner.transcribe(wave, "en", "Library, street")
    assert plain(transcript) == own_generate(subject, wave, "Library, street", language="en")
    assert "second street on your right" in transcript.text.lower() and transcript.segments[-1].end > 30


@pytest.mark.hub
def test_whisper_tiny_writes_nothing_for_a_hum_or_silence(tiny, search):
    (subject, runner), wave = tiny, speech_between_a_hum_and_silence()
    transcript = runner.transcribe(wave)
    assert (transcript.text, transcript.language) == (runner.transcribe(speech("rain")).text, "en")
    silence = runner.transcribe(np.zeros(48000, "f"))
    assert (silence.text, silence.language) == ("", None)
    mumbled, no_languages = speech("rain")[:12000], np.ones(subject.model.config.vocab_size, int)
    no_languages[list(subject.model.generation_config.lang_to_id.values())] = 0
    if search == "onnx":
        assert runner.transcribe(mumbled, "en", vocab_mask=no_languages) == runner.transcribe(mumbled, "en")


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_original_skips_a_hum_and_silence_as_its_variants_do(tiny, search, untimed):
    (subject, runner), wave = tiny, speech_between_a_hum_and_silence()
    result = wb.compare(subject, [search], [wave], generate={"max_new_tokens": 60})[search]
    assert result.status == "match" and result.parity.texts[0].expected == runner.transcribe(speech("rain")).text
