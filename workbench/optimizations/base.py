"""What every optimization offers to a run."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedConfig

from workbench.errors import Unsupported
from workbench.measure.parity.checker import Run
from workbench.measure.parity.layers import HiddenStates, hidden_states_of
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.records import ExportedFile, Profile
from workbench.tasks import Batch, Task

# Gives batches to calibrate on. They depend on the model alone, so a run measures what an export writes.
Calibration: TypeAlias = Callable[[], list[Batch]]


@dataclass(frozen=True)
class Support:
    ok: bool
    reason: str

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return f"{'supported' if self.ok else 'unsupported'}. {self.reason}".strip()


@dataclass(frozen=True)
class Variant:
    """An optimized model, ready to measure."""

    run: Run  # what is timed, and what the status is judged on
    describe: Callable[[], str]  # what really ran; asked after the runs
    hidden_states: HiddenStates | None = None
    lossy: bool = False
    file: ExportedFile | None = None
    profile: Callable[[Batch], Profile] | None = None  # where torch's profiler cannot see inside
    fallbacks: Callable[[], Counter[str]] = Counter  # how many calls so far fell back, by reason
    generate: Callable[..., Any] | None = None  # of a generator: `run`, with changes to its settings by name
    recompiles: bool = False  # whether a call at another shape may slow the later ones
    to_declare_lossy: str = ""  # how its author would
    kept_in_float: tuple[tuple[str, ...], ...] = ()  # for int8, the names of such linear layers in each layer
    int8_errors: tuple[dict[str, float], ...] = ()  # in each layer, what calibration found each linear layer to cost
    model: Any = None  # what a user calls in the original's place


class Optimization(ABC):
    name: str
    memory = (1.0, 1.0)  # as multiples of the weights: what its variant holds, and the most while it is built
    loads_from_original = False  # whether a saved model needs the original's weights beside what `save` writes

    @property
    def reference(self) -> str:
        """How Python code names it to `compare`."""
        return repr(self.name)

    def memory_on(self, device: torch.device, weights: int) -> tuple[float, float]:
        """`memory`, for a model with so many bytes of weights there."""
        return self.memory

    @abstractmethod
    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        """The modules to import, and an expression that makes the optimized model from `subject`."""

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        """Whether it applies, from the config alone."""
        return Support(True, "Takes any model.")

    @abstractmethod
    def build(self, subject: Subject, decoding: Decoding | None, calibration: Calibration) -> Variant:
        """Optimize a copy. `decoding` is None for a model that does not generate. May raise `Unsupported`."""

    def save(self, model: Any, folder: Path) -> None:
        """Write a variant's `model` into an empty folder, with no pickle."""
        raise Unsupported(f"A model made by {self.name} cannot be saved.")

    def load(self, folder: Path, original: Callable[[], Any], device: torch.device) -> Any:
        """What `save` wrote, as a model again."""
        raise Unsupported(f"A model made by {self.name} cannot be loaded.")


def torch_variant(model: Any, decoding: Decoding | None, describe: Callable[[], str]) -> Variant:
    """A variant from anything that is called as a transformers model is."""
    if decoding:
        return Variant(generate := partial(decoding.generate, model), describe, generate=generate, model=model)
    return Variant(lambda batch: model(**batch), describe, hidden_states_of(model), model=model)


def describe_fallbacks(reasons: Collection[str]) -> str:
    return f"It fell back to the original forward where {'; '.join(reasons)}." if reasons else ""
