"""A transformers image processor, as steps that Pillow and NumPy take alone."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from workbench.data import samples
from workbench.data.preprocessing import from_images
from workbench.errors import Unsupported
from workbench.models.loading import Subject
from workbench.runtime.backends import HIDDEN_STATES, POOLED
from workbench.runtime.images import ImageSteps

_PROBE_SIZES = ((333, 241), (120, 301), (640, 480))  # wide and tall, odd and even, to be shrunk and enlarged
_MEAN_ERROR = 0.5  # in levels of a byte. torchvision rounds as it resizes, and not quite as Pillow does.
_BILINEAR = 2
_LEAST_WARPED = 384  # from this size on, a processor with `crop_pct` stretches the picture and crops nothing


def probe_pictures() -> list[Any]:
    return [picture.resize(size) for picture, size in zip(samples.pictures(), _PROBE_SIZES, strict=False)]


def image_reading(subject: Subject) -> dict[str, Any]:
    """The pipeline's settings. They have given the processor's pixels on a probe."""
    pictures, steps = probe_pictures(), _steps_of(subject.processor)
    batches = from_images(subject, pictures, 1, "").batches
    for picture, batch in zip(pictures, batches, strict=True):
        if batch.keys() != {"pixel_values"} or not _are_same(steps, steps(picture), batch["pixel_values"][0].numpy()):
            raise Unsupported(
                f"{type(subject.processor).__name__} does more than resize, crop and normalize, so its pixels cannot "
                "be made without transformers. Call the model with what the processor gives."
            )
    if subject.task.has_head:
        return {"image_steps": asdict(steps)}
    with torch.no_grad():
        outputs = subject.model(batches[0]["pixel_values"].to(subject.device, subject.dtype), return_dict=True)
    return {"image_steps": asdict(steps), "output": POOLED if POOLED in outputs else HIDDEN_STATES}


def _steps_of(processor: Any) -> ImageSteps:
    def setting(name: str, switch: str, otherwise: Any = None) -> Any:
        return getattr(processor, name, otherwise) if getattr(processor, switch, False) else otherwise

    def height_and_width(sizes: Any) -> list[int] | None:
        return [sizes.get("height"), sizes.get("width")] if sizes and sizes.get("height") else None

    sizes = setting("size", "do_resize")
    size, shortest = height_and_width(sizes), sizes and sizes.get("shortest_edge")
    crop = height_and_width(setting("crop_size", "do_center_crop"))
    if shortest and (share := getattr(processor, "crop_pct", None)):  # as for ConvNeXt and ResNet
        square, is_warped = [shortest, shortest], shortest >= _LEAST_WARPED
        size, shortest, crop = (square, None, None) if is_warped else (None, int(shortest / share), square)
    resample = getattr(processor, "resample", None)
    return ImageSteps(
        size,
        shortest or None,
        int(resample) if isinstance(resample, int) else _BILINEAR,
        crop,
        float(setting("rescale_factor", "do_rescale", 1)),
        np.ravel(setting("image_mean", "do_normalize", 0.0)).tolist(),
        np.ravel(setting("image_std", "do_normalize", 1.0)).tolist(),
    )


def _are_same(steps: ImageSteps, ours: np.ndarray, theirs: np.ndarray) -> bool:
    level = steps.scale / min(steps.std)
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).mean() <= _MEAN_ERROR * level)
