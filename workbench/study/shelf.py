"""The last model that was loaded, kept between runs."""

from collections.abc import Callable
from typing import TypeVar

from workbench.measure.environment import free_memory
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

    def keep_only(self, model: ModelLike, device: str, dtype: str) -> bool:
        """Let go of any other model, and of this one if its folder has changed. Returns whether it is held."""
        if self._subject and self._key != _key(model, device, dtype):
            self.clear()
        return self._subject is not None

    def _take(self, model: ModelLike, device: str, dtype: str) -> ModelLike:
        if not self.keep_only(model, device, dtype) and (key := _key(model, device, dtype)):
            self._subject, self._key = load(model, device=device, dtype=dtype), key
        return self._subject or model

    def clear(self) -> None:
        self._subject = None
        free_memory()


def _key(model: ModelLike, device: str, dtype: str) -> object:
    """None for a model that is already loaded."""
    return (model, device, dtype, stamp(model)) if isinstance(model, str) else None
