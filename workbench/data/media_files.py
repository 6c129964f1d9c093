"""Reading users' audio and images."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import BadArgument

_FFMPEG_SUFFIXES = {".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr"}  # of phones and browsers; libsndfile lacks these
AUDIO_SUFFIXES = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".au", *_FFMPEG_SUFFIXES}
# Pillow reads HEIC only with a plug-in. It is listed so that such a photo is refused, and never passed over.
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".bmp", ".gif", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".ppm", ".pgm"}
MOST_AUDIO_HOURS = 12


def read_audio(path: str | os.PathLike[str], rate: int) -> np.ndarray:
    """Mono float32 samples at `rate` per second."""
    import soxr

    path = Path(path).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113  (it takes any text)
        raise BadArgument(f"This model takes audio, and {str(path)[:200]!r} is not a file.")
    samples, own_rate = (_by_ffmpeg if path.suffix.lower() in _FFMPEG_SUFFIXES else _by_libsndfile)(path)
    return soxr.resample(samples, own_rate, rate)


def _by_libsndfile(path: Path) -> tuple[np.ndarray, int]:
    import soundfile

    try:
        with soundfile.SoundFile(path) as file:
            _check_length(path, file.frames / file.samplerate)
            return file.read(dtype="float32", always_2d=True).mean(axis=1), file.samplerate
    except soundfile.LibsndfileError as error:
        raise BadArgument(f"Cannot read {path} as audio: {error.error_string} Save it as WAV or FLAC.") from error


def _by_ffmpeg(path: Path) -> tuple[np.ndarray, int]:
    import av

    try:
        with av.open(str(path.absolute())) as file:
            if not file.streams.audio:
                raise BadArgument(f"{path} has no audio track.")
            _check_length(path, (file.duration or 0) / av.time_base)
            track, as_floats = file.streams.audio[0], av.AudioResampler("fltp")
            frames = (frame for decoded in file.decode(track) for frame in as_floats.resample(decoded))
            pieces, rate = [frame.to_ndarray().mean(axis=0) for frame in frames], track.rate
    except av.FFmpegError as error:
        raise BadArgument(f"Cannot read {path} as audio: {error.strerror}. Save it as WAV or FLAC.") from error
    return np.concatenate([np.empty(0, np.float32), *pieces]), rate


def _check_length(path: Path, seconds: float) -> None:
    if (hours := seconds / 3600) > MOST_AUDIO_HOURS:
        raise BadArgument(f"{path} lasts {hours:.0f} hours, and the limit is {MOST_AUDIO_HOURS}. Cut it into parts.")


def read_image(image: Any, name: str) -> Any:
    """An upright RGB picture, from a file, a Pillow image, or a (height, width, channels) array of bytes."""
    from PIL import Image, ImageOps

    if isinstance(image, str | os.PathLike) and not os.path.isfile(Path(image).expanduser()):  # noqa: PTH113
        raise BadArgument(f"This model takes images, and {str(image)[:200]!r} is not a file.")
    try:
        if isinstance(image, str | os.PathLike):
            image = Image.open(io.BytesIO(Path(image).expanduser().read_bytes()))
        elif not isinstance(image, Image.Image):
            image = Image.fromarray(np.asarray(image))
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_as_bytes(np.asarray(image)))
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except Image.UnidentifiedImageError as error:
        raise BadArgument(f"{name} is not an image that Pillow reads. Save it as PNG or JPEG.") from error
    except (OSError, TypeError, ValueError, IndexError, Image.DecompressionBombError) as error:
        raise BadArgument(f"Cannot read {name} as an image: {error}") from error


def _as_bytes(values: np.ndarray) -> np.ndarray:
    """Pillow would clip deep greys to 0..255. White is the least of the usual ranges that holds the values."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    usual = {"u": [65535], "i": [255, 65535], "f": [1, 255, 65535]}[values.dtype.kind]
    black, top = min(0.0, float(values.min())), float(values.max())
    white = next((limit for limit in usual if top <= limit), top)
    return np.rint((values - black) * (255 / (white - black))).astype(np.uint8)
