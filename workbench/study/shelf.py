"""The last model that was loaded, kept between runs."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from workbench.measure.reference import Overflow
from workbench.models.checkpoints import stamp
from workbench.models.loading import ModelLike, Subject, load

T = TypeVar("T")


class Shelf:
    def __init__(self) -> None:
        self._key: object = None
        self._subject: Subject | None = None

    @property
    def held_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._subject.model.parameters()) if self._subject else 0

    def use(self, model: ModelLike, device: str, dtype: str, work: Callable[[ModelLike], T]) -> T:
        try:
            return work(self._take(model, device, dtype))
        except Overflow:
            if dtype != "auto" or self._subject is None:
                raise
        self.clear()
        return work(model)  # by its name, which leaves a run free to fall back to float32

    def _take(self, model: ModelLike, device: str, dtype: str) -> ModelLike:
        """A folder that has changed is loaded again."""
        if not isinstance(model, str):
            self.clear()
            return model
        key = model, device, dtype, stamp(model)
        if self._subject is None or key != self._key:
            self.clear()
            self._subject, self._key = load(model, device=device, dtype=dtype), key
        return self._subject

    def clear(self) -> None:
        self._subject = None
        gc.collect()
        torch.cuda.empty_cache()
