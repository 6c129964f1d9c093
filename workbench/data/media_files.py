"""Which files are audio or images, and reading the images."""

import io
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data.audio import audio_track
from workbench.errors import BadArgument

# A file with one of these names is refused if it holds no audio, and never passed over. Others go by their content.
AUDIO_SUFFIXES = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".au", ".m4a", ".aac", ".mp4"}
AUDIO_SUFFIXES |= {".webm", ".wma", ".amr", ".mov", ".mkv", ".mka", ".caf", ".3gp"}
# Pillow reads HEIC only with a plug-in. It is listed so that such a photo is refused, and never passed over.
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".bmp", ".gif", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".ppm", ".pgm"}


def is_media(path: Path) -> bool:
    """Whether a file is named as audio or an image, or holds audio under any name."""
    return path.suffix.lower() in AUDIO_SUFFIXES | IMAGE_SUFFIXES or holds_audio(path)


def holds_audio(path: Path) -> bool:
    """Text is never shown to FFmpeg, which can take it for a format with a weak signature."""
    if not os.path.isfile(path):  # noqa: PTH113  (it takes any text)
        return False
    try:
        with path.open("rb") as file:
            if b"\0" not in file.read(2**16):
                return False
        with audio_track(path) as track:
            return any(packet.decode() for packet in itertools.islice(track.container.demux(track), 100))
    except (BadArgument, OSError):
        return False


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
