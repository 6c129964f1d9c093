"""Getting a run its model: whether all its variants fit in memory, or one at a time; and the model that is kept."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import nn

from workbench.errors import WorkbenchError
from workbench.hub.checkpoints import stamp
from workbench.hub.reading import quiet
from workbench.measure.environment import exclusive, free_memory
from workbench.models.copies import model_in
from workbench.models.devices import OTHER_ACCELERATORS, choose_device, choose_dtype, free_bytes
from workbench.models.loading import ModelLike, Subject, config_of, load_once, with_float32_fallback
from workbench.optimizations.base import Optimization
from workbench.tasks import class_name
from workbench.units import size_text

WORKING_SHARE = 0.1  # of the weights, for activations; a batch that needs more fails its variant alone
T = TypeVar("T")


@dataclass(frozen=True)
class MemoryPlan:
    one_at_a_time: bool = False
    refused: dict[str, str] = field(default_factory=dict)  # the reason for each variant that does not fit
    notes: tuple[str, ...] = ()


def _loaded(model: ModelLike) -> Subject | None:
    """Enough of it to plan by: nothing is read or merged."""
    if isinstance(model, nn.Module):
        inner = model_in(model)
        return Subject(inner.name_or_path or type(inner).__name__, inner)
    return model if isinstance(model, Subject) else None


def _is_elsewhere(loaded: Subject | None, device: Any) -> bool:
    """Whether the model is on a device that we cannot measure on, such as Apple's MPS, and no other was chosen."""
    return loaded is not None and device == "auto" and loaded.device.type in OTHER_ACCELERATORS


def placement(model: ModelLike, device: Any, dtype: Any) -> tuple[torch.device, torch.dtype]:
    """Where a run will have the model. One that is loaded stays as it is, unless told otherwise."""
    loaded = _loaded(model)
    device = "cpu" if _is_elsewhere(loaded, device) else device
    place = choose_device(loaded.device if loaded and device == "auto" else device)
    return place, choose_dtype(loaded.dtype if loaded and dtype == "auto" else dtype, place)


def plan_memory(model: ModelLike, device: Any, dtype: Any, chosen: Mapping[str, Optimization]) -> MemoryPlan:
    """Estimated from the config, so before any download. Raises if the model, or every variant, does not fit."""
    config, task = config_of(model)
    loaded = _loaded(model)
    place, precision = placement(loaded or model, device, dtype)
    count = loaded.model.num_parameters() if loaded else _parameter_count(config)
    weights, free, name = count * precision.itemsize, free_bytes(place), loaded.name if loaded else model
    is_there = loaded and (loaded.device, loaded.dtype) == (place, precision)
    # Half precision is judged by a float32 copy. An encoder's run keeps one, and each probe makes its own.
    exact = 4 * count if precision.itemsize < 4 else 0
    base = int(weights * (WORKING_SHARE + (not is_there))) + (0 if task.generates else exact)

    def too_much(needed: int, where: torch.device = place, left: int = free) -> str:
        return f"needs about {size_text(needed)} on {where}, and {size_text(left)} is free"

    advice = "Free some memory, or choose a smaller model or another device."
    if base > free:
        raise WorkbenchError(f"{name} {too_much(base)}. {advice}")
    if not loaded and place.type != "cpu" and weights > (host := free_bytes(torch.device("cpu"))):
        raise WorkbenchError(f"To be loaded, {name} {too_much(weights, torch.device('cpu'), host)}. {advice}")

    shares = {n: o.memory_on(place, weights) for n, o in chosen.items() if o.support(config, task)}
    costs = {n: (int(weights * held), int(weights * peak) + exact) for n, (held, peak) in shares.items()}
    peaks = {n: base + peak for n, (_, peak) in costs.items()}
    refused = {n: f"With the model, it {too_much(peak)}." for n, peak in peaks.items() if peak > free}
    if costs and len(refused) == len(costs):
        raise WorkbenchError(f"With any of its variants, {name} {too_much(min(peaks.values()))}. {advice}")
    fitting = [cost for n, cost in costs.items() if n not in refused]
    together = base + sum(held for held, _ in fitting) + max((peak - held for held, peak in fitting), default=0)
    if together <= free:
        return MemoryPlan(False, refused)
    note = f"The variants ran one at a time, each beside the original: the whole run {too_much(together)}."
    return MemoryPlan(True, refused, (note,))


def _parameter_count(config: Any) -> int:
    """0 where the config alone cannot build the model, which leaves the run to try."""
    if getattr(config, "quantization_config", None):
        return 0
    with suppress(Exception), quiet(), torch.device("meta"):
        return getattr(transformers, class_name(config) or "")(config).num_parameters()
    return 0


class ModelCache:
    """The last model that was loaded by name, kept between runs."""

    def __init__(self) -> None:
        self._key: object = None
        self._subject: Subject | None = None

    @property
    def held_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._subject.model.parameters()) if self._subject else 0

    def get(self, model: ModelLike, device: Any, dtype: Any) -> Subject | None:
        """The model, if it is held and its folder is unchanged. Any other is freed."""
        key = (model, device, dtype, stamp(model)) if isinstance(model, str) else None
        if self._subject and key != self._key:
            self.clear()
        self._key = key
        return self._subject

    def put(self, subject: Subject) -> None:
        """Keep what the last `get` asked for."""
        self._subject = subject if self._key else None

    def clear(self) -> None:
        self._subject = None
        free_memory()


class Cached(NamedTuple):
    """What the panel gives a run for its model."""

    model: ModelLike
    cache: ModelCache


def run_on_model(
    given: "ModelLike | Cached",
    device: Any,
    dtype: Any,
    threads: int | None,
    plan: Callable[[ModelLike, Any, Any], MemoryPlan],
    run: Callable[[Subject, MemoryPlan], T],
) -> T:
    """Plan, load and run, alone in this process. A second attempt, in float32, is planned anew."""
    model, cache = given if isinstance(given, Cached) else (given, None)
    moved: tuple[str, ...] = ()
    if (loaded := _loaded(model)) and _is_elsewhere(loaded, device):
        kind, device = loaded.device.type, "cpu"
        moved = (f"The model is on {kind}, where the workbench cannot measure, so a copy of it ran on the CPU.",)

    def attempt(precision: Any, notes: tuple[str, ...]) -> T:
        if notes:  # the first attempt's model is still in memory
            cache.clear() if cache else free_memory()
        held = cache.get(model, device, dtype) if cache else None
        memory = plan(held or model, device, precision)
        subject = held or load_once(model, device, precision, notes)
        if cache:
            cache.put(subject)
        with exclusive(subject.device, threads):
            return run(replace(subject, notes=(*subject.notes, *moved)) if moved else subject, memory)

    with exclusive(torch.device("cpu")), ExitStack() as after:
        after.callback(free_memory)
        return with_float32_fallback(attempt, model, dtype)
