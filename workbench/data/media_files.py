"""Which files are audio or images."""

import itertools
import os
from pathlib import Path

from workbench.errors import BadArgument
from workbench.runtime.audio import audio_track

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
