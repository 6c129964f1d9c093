"""Reading audio of any length, in blocks."""

import io
import itertools
import mmap
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .errors import BadArgument

MOST_HOURS, MOST_CHANNELS = 12, 8
BLOCK = 2**18  # samples
_LOUDEST = 10  # resampling and gain take samples past 1, but not this far
_LEAST_KEPT = 0.9  # of two channels' power. If their sum has less, they cancel each other.
_MP3_TAGS = b"ID3", b"TAG", b"APETAGEX"  # between files that were joined, these come as packets
_FIRST_OGG_PAGE = b"OggS\0\2"

Note = Callable[[str], object]  # is told that a file is damaged


def read_audio(
    audio: Any, rate: int, name: str = "The input", most: int | None = None, note: Note = warnings.warn
) -> np.ndarray:
    """All of `read_blocks` at once, or its first `most` samples."""
    samples = bytearray()  # which grows in place, where joining the blocks would hold them twice
    for block in read_blocks(audio, rate, name, note):
        samples += block.tobytes()
        if most and len(samples) >= most * block.itemsize:
            break
    return np.frombuffer(samples, np.float32)[:most]


def read_blocks(audio: Any, rate: int, name: str = "The input", note: Note = warnings.warn) -> Iterator[np.ndarray]:
    """Mono float32 samples at `rate` a second, from a file, or from an array that has that rate already."""
    is_file, count = isinstance(audio, str | os.PathLike), 0
    fault = (
        f"{Path(audio).name if is_file else name} is not audio: expected a file, or an array of finite float or int16 "
        f"samples at {rate} Hz."
    )
    for block in _of_file(Path(audio).expanduser(), rate, note) if is_file else _of_array(audio, fault):
        if not np.isfinite(block).all():
            raise BadArgument(fault)
        count += len(block)
        yield block
    if not count:
        raise BadArgument(f"{fault} It has no samples.")


def _of_array(audio: Any, fault: str) -> Iterator[np.ndarray]:
    """Channels may come first or last. Floats far above 1 are integer samples that were cast and not scaled."""
    try:
        samples = np.asarray(audio.detach().cpu() if hasattr(audio, "cpu") else audio)
    except (TypeError, ValueError) as error:
        raise BadArgument(fault) from error
    has_channels = samples.ndim == 2 and 0 < min(samples.shape) <= MOST_CHANNELS
    if not (samples.ndim == 1 or has_channels) or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise BadArgument(fault)
    if not np.isfinite(peak := max(float(samples.max(initial=0)), -float(samples.min(initial=0)))):
        raise BadArgument(fault)
    samples = samples.T if has_channels and samples.shape[0] <= samples.shape[1] else samples
    full_scale = max(2**15, peak) if samples.dtype == np.int16 or peak > _LOUDEST else 1
    for start in range(0, len(samples), BLOCK):
        block = samples[start : start + BLOCK].astype(np.float32) / full_scale
        yield _mono(block.T) if has_channels else block


@contextmanager
def audio_track(path: Path, start: int = 0) -> Iterator[Any]:
    """A file's main audio stream in PyAV, from the byte `start` on."""
    import av

    try:
        with io.FileIO(path) as raw:
            raw.name = ""  # so FFmpeg goes by the content alone
            # With no protocol allowed, a playlist cannot make it open another file, or an address.
            options = {"protocol_whitelist": "none", "skip_initial_bytes": str(start)}
            with av.open(raw, "r", container_options=options, metadata_errors="ignore") as file:
                if (track := file.streams.best("audio")) is None:
                    raise BadArgument(f"{path} has no audio track.")
                yield track
    except (av.FFmpegError, OSError) as error:
        raise BadArgument(f"Cannot read {path} as audio: {error.strerror}. Save it as WAV or FLAC.") from error


def _of_file(path: Path, rate: int, note: Note) -> Iterator[np.ndarray]:
    """Files that were joined can change their rate and channels on the way, so each stretch is resampled by itself."""
    import av
    import soxr

    if not os.path.isfile(path):  # noqa: PTH113  (it takes any text)
        raise BadArgument(f"This model takes audio, and {str(path)[:200]!r} is not a file.")
    stretches = itertools.groupby(_frames(path, note), lambda frame: (frame.rate, frame.layout.name, frame.format.name))
    for (own_rate, *_), frames in stretches:
        as_floats = av.AudioResampler("flt", frame_size=BLOCK)  # interleaved, since PyAV takes only 8 planes
        resampler = soxr.ResampleStream(own_rate, rate, num_channels=1) if own_rate != rate else None
        for frame in itertools.chain.from_iterable(map(as_floats.resample, itertools.chain(frames, [None]))):
            block = _mono(frame.to_ndarray().reshape(frame.samples, -1).T)
            yield resampler.resample_chunk(block) if resampler else block
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _frames(path: Path, note: Note) -> Iterator[Any]:
    """Every frame that decodes. A header's duration is often a guess, so the length is counted."""
    seconds, is_damaged = 0.0, False
    for frame in _decoded(path):
        if frame is None:
            is_damaged = True
        elif (seconds := seconds + frame.samples / frame.rate) > MOST_HOURS * 3600:
            raise BadArgument(f"{path} lasts over {MOST_HOURS} hours, which is the limit. Cut it into parts.")
        else:
            yield frame
    if is_damaged:
        if not seconds:
            raise BadArgument(f"Cannot read {path} as audio: none of it can be decoded. Save it as WAV or FLAC.")
        note(f"{path.name} is damaged. The {seconds:.1f} s of it that can be decoded were used.")


def _decoded(path: Path) -> Iterator[Any]:
    """Frames, with None wherever something cannot be decoded, or at the end if the header promised more."""
    import av

    start = reached = 0
    while start >= 0:
        with audio_track(path, start) as track:
            # Where these two have no header, FFmpeg guesses the duration from the first frames' bit rate.
            missing = 0.0 if track.container.format.name in ("mp3", "aac") else _stated_seconds(track)
            try:
                for packet in track.container.demux(track):
                    try:
                        for frame in packet.decode():
                            missing, reached = missing - frame.samples / frame.rate, max(reached, packet.pos or 0)
                            yield frame
                    except av.FFmpegError:
                        if _next_link(path, reached, packet.pos or 0) > 0:
                            raise
                        if not bytes(packet).startswith(_MP3_TAGS):
                            yield None
                yield from [None] * (missing > 1)
                return
            except av.FFmpegError:
                start = reached = _next_link(path, reached, path.stat().st_size)
    yield None


def _next_link(path: Path, after: int, before: int) -> int:
    """The byte at which the next file of an Ogg chain starts, or -1. FFmpeg fails at one with other settings."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_FIRST_OGG_PAGE, after + 1, before)


def _stated_seconds(track: Any) -> float:
    if track.duration:
        return float(track.duration * track.time_base)
    return (track.container.duration or 0) / 1e6 if len(track.container.streams) == 1 else 0.0


def _mono(channels: np.ndarray) -> np.ndarray:
    """The mean of (channels, samples), unless a channel would cancel the others, as a miswired microphone's does.

    Such a channel is subtracted. What it has in common with the others would then cancel in turn, so that is added
    back a quarter of a cycle later, where it can cancel nothing.
    """
    mix = channels[0]
    for channel in channels[1:]:
        total = mix + channel
        if total.var() < _LEAST_KEPT * (mix.var() + channel.var()):
            total = mix - channel + np.fft.irfft(-1j * np.fft.rfft(total), len(total)).astype(np.float32)
        mix = total
    return mix / len(channels)
