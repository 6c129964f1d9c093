"""From audio and images to batches."""

import inspect
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import BadArgument
from workbench.models.loading import Subject
from workbench.models.media_files import read_audio, read_image
from workbench.models.workload import Batch, Workload

WINDOW_S = 30  # attention is quadratic in the length of a clip
MOST_CHANNELS = 8


def from_audio(subject: Subject, items: list[Any], batch_size: int, source: str) -> Workload:
    extractor, fixed = getattr(subject.processor, "feature_extractor", subject.processor), subject.task.generates
    rate, window = extractor.sampling_rate, extractor.n_samples if fixed else WINDOW_S * extractor.sampling_rate
    workload, windows, owners = Workload([], [], source), [], []
    for number, item in enumerate(items, 1):
        if isinstance(item, str | os.PathLike):
            label, wave = Path(item).name, read_audio(item, rate)
        else:
            label, wave = f"clip {number}", _mono(np.asarray(item))
        if wave.ndim != 1 or wave.dtype.kind != "f" or not len(wave) or not np.isfinite(wave).all():
            raise BadArgument(
                f"{label} is not audio: expected a file, or an array of finite float or int16 samples at {rate} Hz."
            )
        for start in range(0, len(wave), window):
            piece = wave[start : start + window]
            windows.append(np.pad(piece, (0, max(0, rate // 10 - len(piece)))))  # a convolution needs some samples
            owners.append(number - 1)
            workload.labels.append(label if len(wave) <= window else f"{label} from {start // rate} s")
    if len(windows) > len(items):
        workload.notes.append(f"Audio over {window // rate} s was split, giving {len(windows)} windows in all.")
    workload.owners, workload.keys = owners, [hash(piece.tobytes()) for piece in windows]
    options = {"sampling_rate": rate, "return_tensors": "pt"} | ({} if fixed else {"padding": True})

    def encode(rows: Sequence[int]) -> Batch:
        features = extractor([windows[row] for row in rows], **options)
        return {"input_features": features["input_features"]} if fixed else dict(features)

    return workload.fill(encode, batch_size)


def _mono(samples: np.ndarray) -> np.ndarray:
    """Channels may come first or last."""
    samples = samples / np.float32(2**15) if samples.dtype == np.int16 else samples
    has_channels = samples.ndim == 2 and samples.dtype.kind == "f" and 0 < min(samples.shape) <= MOST_CHANNELS
    return samples.mean(axis=int(np.argmin(samples.shape))) if has_channels else samples


def from_images(subject: Subject, items: list[Any], batch_size: int, source: str) -> Workload:
    is_file = [isinstance(item, str | os.PathLike) for item in items]
    names = [Path(item).name if is_file[row] else f"image {row + 1}" for row, item in enumerate(items)]
    keys: list[Hashable] = [item if is_file[row] else id(item) for row, item in enumerate(items)]
    taken = inspect.signature(subject.model.forward).parameters

    def encode(rows: Sequence[int]) -> Batch:
        tensors = subject.processor(images=[read_image(items[row], names[row]) for row in rows], return_tensors="pt")
        return {name: value for name, value in tensors.items() if name in taken}

    return Workload([], names, source, keys=keys).fill(encode, batch_size)
