"""Reading audio of any length, in blocks. A bundle ships this file, so it imports neither torch nor transformers."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import BadArgument

FFMPEG_SUFFIXES = {".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr"}  # of phones and browsers; libsndfile lacks these
MOST_HOURS, MOST_CHANNELS = 12, 8
_LOUDEST = 10  # resampling and gain take samples past 1, but not this far
BLOCK = 2**18  # samples

_Blocks = Iterator[tuple[np.ndarray, int]]  # mono samples, and how many of them make a second


def read_audio(audio: Any, rate: int, name: str = "The input", most: int | None = None) -> np.ndarray:
    """All of `read_blocks` at once, or its first `most` samples."""
    samples = bytearray()  # which grows in place, where joining the blocks would hold them twice
    for block in read_blocks(audio, rate, name):
        samples += block.tobytes()
        if most and len(samples) >= most * block.itemsize:
            break
    return np.frombuffer(samples, np.float32)[:most]


def read_blocks(audio: Any, rate: int, name: str = "The input") -> Iterator[np.ndarray]:
    """Mono float32 samples at `rate` a second, from a file, or from an array that has that rate already."""
    is_file, count = isinstance(audio, str | os.PathLike), 0
    fault = (
        f"{Path(audio).name if is_file else name} is not audio: expected a file, or an array of finite float or int16 "
        f"samples at {rate} Hz."
    )
    for block in _of_file(Path(audio).expanduser(), rate) if is_file else _of_array(audio, fault):
        if not np.isfinite(block).all():
            raise BadArgument(fault)
        count += len(block)
        yield block
    if not count:
        raise BadArgument(f"{fault} It has no samples.")


def _of_array(audio: Any, fault: str) -> Iterator[np.ndarray]:
    """Channels may come first or last."""
    try:
        samples = np.asarray(audio.detach().cpu() if hasattr(audio, "cpu") else audio)
    except (TypeError, ValueError) as error:
        raise BadArgument(fault) from error
    has_channels = samples.ndim == 2 and 0 < min(samples.shape) <= MOST_CHANNELS
    if not (samples.ndim == 1 or has_channels) or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise BadArgument(fault)
    samples = samples.T if has_channels and samples.shape[0] <= samples.shape[1] else samples
    if samples.dtype.kind == "f" and (peak := samples.max(initial=0)) > _LOUDEST:
        advice = "If they were int16, divide them by 32768."
        warnings.warn(f"Float samples lie between -1 and 1, and these reach {peak:,.0f}. {advice}", stacklevel=2)
    for start in range(0, len(samples), BLOCK):
        block = samples[start : start + BLOCK].astype(np.float32) / (2**15 if samples.dtype == np.int16 else 1)
        yield _mono(block.T) if has_channels else block


def _of_file(path: Path, rate: int) -> Iterator[np.ndarray]:
    if not os.path.isfile(path):  # noqa: PTH113  (it takes any text)
        raise BadArgument(f"This model takes audio, and {str(path)[:200]!r} is not a file.")
    resampler = None
    for block, own_rate in (_by_ffmpeg if path.suffix.lower() in FFMPEG_SUFFIXES else _by_libsndfile)(path):
        if own_rate != rate and resampler is None:
            import soxr

            resampler = soxr.ResampleStream(own_rate, rate, num_channels=1)
        yield resampler.resample_chunk(block) if resampler else block
    if resampler:
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _by_libsndfile(path: Path) -> _Blocks:
    import soundfile

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:  # or it would seek after each block, which leaves a click in an MP3
            return False

    try:
        with Stream(path) as file:
            _check_length(path, file.frames / file.samplerate)
            while len(block := file.read(BLOCK, dtype="float32", always_2d=True)):
                yield _mono(block.T), file.samplerate
    except soundfile.LibsndfileError as error:
        raise BadArgument(f"Cannot read {path} as audio: {error.error_string} Save it as WAV or FLAC.") from error


def _by_ffmpeg(path: Path) -> _Blocks:
    import av

    try:
        with av.open(str(path.absolute())) as file:
            if not file.streams.audio:
                raise BadArgument(f"{path} has no audio track.")
            _check_length(path, (file.duration or 0) / av.time_base)
            as_floats = av.AudioResampler("fltp", frame_size=BLOCK)
            for decoded in file.decode(file.streams.audio[0]):
                yield from ((_mono(frame.to_ndarray()), frame.rate) for frame in as_floats.resample(decoded))
            yield from ((_mono(frame.to_ndarray()), frame.rate) for frame in as_floats.resample(None))
    except av.FFmpegError as error:
        raise BadArgument(f"Cannot read {path} as audio: {error.strerror}. Save it as WAV or FLAC.") from error


def _mono(channels: np.ndarray) -> np.ndarray:
    """From (channels, samples). NumPy's mean takes ten times as long where the channels are interleaved."""
    return sum(channels[1:], channels[0]) / len(channels)


def _check_length(path: Path, seconds: float) -> None:
    if (hours := seconds / 3600) > MOST_HOURS:
        raise BadArgument(f"{path} lasts {hours:.0f} hours, and the limit is {MOST_HOURS}. Cut it into parts.")
