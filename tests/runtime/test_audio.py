"""Audio is decoded whole and by its content, and its channels are mixed without loss."""

import gzip
import io

import av
import numpy as np
import pandas as pd
import pytest
import soundfile

from workbench.data.media_files import is_media
from workbench.runtime.audio import read_audio

RATE = 16000
pytestmark = pytest.mark.filterwarnings("error")


def tone(hertz, seconds=1, rate=RATE):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate).astype(np.float32)


def level(wave, hertz):
    """The amplitude of one frequency."""
    return 2 * abs(np.mean(wave * np.exp(2j * np.pi * hertz * np.arange(len(wave)) / RATE)))


class Pipe(io.BytesIO):
    """A writer cannot go back in it to put the length in the header."""

    def seekable(self):
        return False


def encoded(container, codec, wave, rate=RATE, layout="mono", sink=io.BytesIO, **options):
    with av.open(written := sink(), "w", container) as file:
        file.metadata["title"] = "A call"
        track = file.add_stream(codec, rate, layout=layout, options=options)
        frame = av.AudioFrame.from_ndarray(wave[None], "fltp", "mono")
        frame.rate, frame.pts = RATE, 0
        file.mux([*track.encode(frame), *track.encode()])
    return written.getvalue()


def saved(folder, content, name="upload"):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize("name", ["upload", "a.wav", "a.txt", "a.jpg"])
@pytest.mark.parametrize(
    "kind", [("mov", "aac"), ("matroska", "flac"), ("webm", "libopus"), ("mp3", "libmp3lame"), ("avi", "pcm_s16le")]
)
def test_the_content_decides_and_not_the_name(kind, name, tmp_path):
    file = saved(tmp_path, encoded(*kind, tone(440)), name)
    wave = read_audio(file, RATE)
    assert is_media(file) and len(wave) == pytest.approx(RATE, rel=0.1) and level(wave, 440) > 0.25


def test_other_files_are_not_taken_for_audio(tmp_path):
    table = pd.DataFrame({"text": [f"Order {number} is late." for number in range(3000)]})
    text = table.to_csv().encode()
    for content in (b"", text, gzip.compress(text), text.decode().encode("utf-16"), table.to_parquet(), b"#!AMR\nyes"):
        assert not is_media(saved(tmp_path, content))
    assert not is_media(tmp_path) and not is_media(tmp_path / "missing")


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, encoded("wav", "pcm_s16le", tone(440)), "other.wav")
    with pytest.raises(ValueError, match="Cannot read"):
        read_audio(saved(tmp_path, b"ffconcat version 1.0\nfile other.wav\n", "a.wav"), RATE)


@pytest.mark.parametrize(
    ("kind", "second"),
    [
        (("mp3", "libmp3lame"), {}),
        (("mp3", "libmp3lame"), {"rate": 44100, "layout": "stereo"}),
        (("adts", "aac"), {"rate": 44100, "layout": "stereo"}),
        (("ogg", "libopus"), {}),
        (("ogg", "libopus"), {"layout": "stereo"}),
        (("ogg", "flac"), {"rate": 44100}),
    ],
    ids=str,
)
def test_joined_files_are_read_to_the_end(kind, second, tmp_path):
    content = encoded(*kind, tone(440, 2)) + encoded(*kind, tone(1000, 2), **second)
    wave = read_audio(saved(tmp_path, content), RATE)
    assert len(wave) == pytest.approx(4 * RATE, rel=0.1)
    assert level(wave[:RATE], 440) > 0.15 and level(wave[-RATE:], 1000) > 0.15


@pytest.mark.parametrize(
    ("kind", "options"),
    [(("flac", "flac"), {}), (("mp3", "libmp3lame"), {"flags": "+qscale", "global_quality": "200"})],
)
def test_a_file_with_no_length_in_its_header_is_read_to_the_end(kind, options, tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, RATE).astype(np.float32)
    content = encoded(*kind, np.pad(noise, (0, 5 * RATE)), sink=Pipe, **options)
    assert len(read_audio(saved(tmp_path, content), RATE)) == pytest.approx(6 * RATE, rel=0.03)


@pytest.mark.parametrize("kind", [("flac", "flac"), ("adts", "aac"), ("matroska", "flac")])
def test_what_precedes_a_damaged_end_is_kept(kind, tmp_path):
    content = encoded(*kind, tone(440, 5) + tone(1234.5, 5))
    whole = read_audio(saved(tmp_path, content), RATE)
    with pytest.warns(UserWarning, match=r"upload is damaged\. The 3\.\d s"):
        kept = read_audio(saved(tmp_path, content[: len(content) * 73 // 100]), RATE)
    assert len(kept) > 3 * RATE
    np.testing.assert_array_equal(kept, whole[: len(kept)])


def test_what_follows_damage_is_kept(tmp_path):
    content = bytearray(encoded("mp3", "libmp3lame", np.concatenate([tone(440, 4), tone(1000, 2)])))
    content[len(content) // 2 : len(content) // 2 + 300] = b"\1" * 300
    with pytest.warns(UserWarning, match="is damaged"):
        wave = read_audio(saved(tmp_path, content), RATE)
    assert len(wave) > 5 * RATE and level(wave[-RATE:], 1000) > 0.25


A, B = tone(440), tone(1000)


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        pytest.param([A, A], A, id="the same"),
        pytest.param([A + B, A], A + B / 2, id="ordinary stereo"),
        pytest.param([A, B], (A + B) / 2, id="a speaker on each"),
        pytest.param([A, -A], A, id="one inverted"),
        pytest.param([A + 0.5, 0.5 - A], A, id="one inverted, on an offset"),
        pytest.param([A, B, -A, 0 * A], None, id="one of four inverted"),
        pytest.param([A / 2 + B, A / 2 - B], None, id="a quiet voice in the middle of a wide sound"),
    ],
)
def test_channels_do_not_cancel(channels, expected, as_file, tmp_path):
    audio = np.stack(channels, axis=1)
    soundfile.write(tmp_path / "a.wav", audio, RATE, "FLOAT")
    wave = read_audio(tmp_path / "a.wav" if as_file else audio, RATE)
    if expected is None:
        assert level(wave, 440) > 0.07 and level(wave, 1000) > 0.07
    else:
        np.testing.assert_allclose(wave, expected, atol=1e-5)


def test_a_file_may_have_many_channels(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.tile(A[:, None], 16), RATE, "FLOAT")
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav", RATE), A, atol=1e-6)


def test_floats_on_the_scale_of_int16_are_scaled():
    np.testing.assert_allclose(read_audio(A * 2**15, RATE), A)
