"""Reading an image, and making it a model's pixels, with Pillow and NumPy alone."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .errors import BadArgument

_MOST_PIXELS = 2**27  # after resizing, which would make a thin strip enormous


@dataclass(frozen=True)
class ImageSteps:
    """What a transformers image processor does, in its order. Sizes are (height, width)."""

    size: Sequence[int] | None
    shortest_edge: int | None  # in place of `size`, to keep the proportions
    resample: int  # one of Pillow's filters
    crop: Sequence[int] | None  # of the centre
    scale: float
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, image: Any) -> np.ndarray:
        """An RGB picture becomes (channels, height, width) in float32."""
        if size := self._resized(image.height, image.width):
            image = image.resize((size[1], size[0]), self.resample)
        if self.crop:
            top, left = (image.height - self.crop[0]) // 2, (image.width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        scaled = np.asarray(image, np.float32) * np.float32(self.scale)
        normalized = (scaled - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return normalized.transpose(2, 0, 1)

    def _resized(self, height: int, width: int) -> Sequence[int] | None:
        if not (short := self.shortest_edge):
            return self.size
        long = int(short * max(height, width) / min(height, width))
        if short * long > _MOST_PIXELS:
            raise BadArgument(f"An image of {width} × {height} pixels is too thin to resize. Crop it.")
        return (long, short) if width <= height else (short, long)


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
        if image.mode == "RGB" and "transparency" not in image.info:
            return image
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
