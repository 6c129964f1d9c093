"""Image classifiers and embedders."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..backends import POOLED, Backend
from ..images import ImageSteps, read_image
from . import Answer, Pipeline, best_labels


class _Images(Pipeline):
    """An input is a file, a Pillow image, or a (height, width, channels) array of bytes."""

    at_once = 8

    def __init__(self, settings: Mapping[str, Any], tokenizer: bytes, backend: Backend, threads: int) -> None:
        super().__init__(settings, tokenizer, backend, threads)
        self._steps = ImageSteps(**settings["image_steps"])

    def _answers(self, inputs: list[Any]) -> list[Answer]:
        names = (Path(given).name if isinstance(given, str | os.PathLike) else "The input" for given in inputs)
        pixels = map(self._steps, map(read_image, inputs, names))
        batches = (np.stack(list(same)) for _, same in itertools.groupby(pixels, np.shape))
        outputs = (self.backend.on_pixels(self.settings["output"], batch) for batch in batches)
        return list(map(self._in_words, itertools.chain.from_iterable(outputs)))

    def _in_words(self, output: np.ndarray) -> Answer:
        raise NotImplementedError

    def _is_one(self, inputs: Any) -> bool:
        shape: Any = getattr(inputs, "shape", ())
        is_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
        return is_array or hasattr(inputs, "getbands") or isinstance(inputs, str | os.PathLike)


class ClassifyImage(_Images):
    def _in_words(self, output: np.ndarray) -> Answer:
        return best_labels(self.settings, output)


class EmbedImage(_Images):
    def _in_words(self, output: np.ndarray) -> Answer:
        if self.settings["output"] == POOLED:
            return {"embedding": output.ravel().tolist()}
        return {"token_embeddings": output.tolist()}
