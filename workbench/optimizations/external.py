"""Optimizations that are not ours: `torch.compile`, a user's function, or a package with an entry point."""

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from workbench.data.batches import copied
from workbench.errors import BadArgument, Unsupported, WorkbenchError, explain
from workbench.measure.environment import exclusive, restore, settings
from workbench.models.copies import shared_copy
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.optimizations.base import Calibration, Optimization, Support, Variant
from workbench.optimizations.packed.conversion import variant_of
from workbench.tasks import Task
from workbench.tasks.tensors import named

GROUP = "workbench.optimizations"


class Lossy:
    """What `lossy` returns. It is called as the function is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def lossy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark your own optimization as one that gives up precision, so that `max_drop` judges it, as it does int8."""
    if not callable(function):
        raise BadArgument(f"lossy takes a function, not {function!r:.100}. A named optimization knows if it is lossy.")
    return function if isinstance(function, Lossy) else Lossy(function)


class Function(Optimization):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self._is_lossy = (function.function, True) if isinstance(function, Lossy) else (function, False)
        self.name = getattr(getattr(self.function, "func", self.function), "__name__", type(self.function).__name__)

    @property
    def reference(self) -> str:
        return f"wb.lossy({self._in_code})" if self._is_lossy else self._in_code

    @property
    def _in_code(self) -> str:
        is_plain = self.name.isidentifier() and not hasattr(self.function, "func")
        return self.name if is_plain else "your_function"

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return (), f"{self._in_code}({_arguments(self.function)})"

    def build(self, subject: Subject, decoding: Decoding | None, calibration: Calibration) -> Variant:
        batches = calibration() if _takes_calibration(self.function) else []
        if decoding and decoding.whisper:  # so that the model can be called with them
            batches = [decoding.prompted(subject.model, batch) for batch in batches]
        arguments = {"calibration": batches} if batches else {}
        with exclusive(subject.device):
            before = settings()
            try:
                model = self.function(copy.deepcopy(subject.model), **arguments)
            finally:
                changed = restore(before)
        if changed:
            raise BadArgument(
                f"{self.name} changed torch's {changed[0]}, which the original shares. That was undone. "
                "Set it, and put it back, inside the model that you return."
            )
        if not callable(model):
            raise BadArgument(f"{self.name} returned {type(model).__name__}. It must return the model to measure.")
        variant = variant_of(model, decoding, f"The {type(model).__name__} that {self.name} returned.")
        advice = f"pass wb.lossy({self._in_code})"
        return replace(variant, lossy=self._is_lossy, to_declare_lossy=advice, recompiles=hasattr(model, "_orig_mod"))


class BrokenPlugin(WorkbenchError):
    """The plug-in's own code is at fault, not the model."""


class Plugin(Optimization):
    """A module with `optimize(model)`, and perhaps `LOSSY`, `refusal`, `save` and `load`. It is imported when used."""

    def __init__(self, name: str, entry: EntryPoint, is_chosen: bool) -> None:
        self.name, self._entry, self._is_chosen = name, entry, is_chosen
        self.source = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        if self._is_chosen:  # then its build decides, so that a broken one has failed, rather than being unsupported
            return super().support(config, task)
        try:
            module = self._module()
            if refusal := self._refusal(module, config):
                return Support(False, refusal)
        except BrokenPlugin as error:
            return Support(False, str(error))
        return Support(True, self._summary(module))

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        arguments = _arguments(self._module().optimize)
        return (self._entry.module,), f"{self._entry.value.replace(':', '.')}.optimize({arguments})"

    def build(self, subject: Subject, decoding: Decoding | None, calibration: Calibration) -> Variant:
        module = self._module()
        if refusal := self._refusal(module, subject.model.config):
            raise Unsupported(refusal)

        @functools.wraps(module.optimize)
        def optimize(model: Any, **arguments: Any) -> Any:
            try:
                return module.optimize(model, **arguments)
            except WorkbenchError as error:
                raise Unsupported(explain(error)) from error
            except SystemExit as error:
                raise self._broken(f"optimize() raised {explain(error)}") from error

        function = Function(lossy(optimize) if _is_lossy(module) else optimize)
        function.name = self.name
        variant = function.build(subject, decoding, calibration)
        advice = "set LOSSY = True in the plug-in"
        return replace(variant, describe=lambda: self._summary(module), to_declare_lossy=advice)

    def save(self, model: Any, folder: Path) -> None:
        self._saving().save(model, folder)

    def load(self, folder: Path, original: Callable[[], Any], device: torch.device) -> Any:
        return self._saving().load(folder)

    @property
    def can_save(self) -> bool:
        return all(callable(getattr(self._module(), name, None)) for name in ("save", "load"))

    def _saving(self) -> Any:
        if not self.can_save:
            raise Unsupported(f"The plug-in {self.name} has no save(model, folder) and load(folder).")
        return self._module()

    def _module(self) -> Any:
        module = self._call(f"importing {self._entry.value}", self._entry.load)
        if not callable(getattr(module, "optimize", None)):
            raise self._broken(f"{self._entry.value} is not a module with a function optimize(model)")
        return module

    def _refusal(self, module: Any, config: PreTrainedConfig) -> str:
        return self._call("refusal()", lambda: str(module.refusal(config) or "")) if hasattr(module, "refusal") else ""

    def _call(self, what: str, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (Exception, SystemExit) as error:
            raise self._broken(f"{what} raised {explain(error)}") from error

    def _summary(self, module: Any) -> str:
        purpose = " ".join(inspect.cleandoc(module.__doc__ or "").partition("\n\n")[0].split())
        return f"{purpose} A {'lossy ' * _is_lossy(module)}plug-in, from {self.source}.".strip()

    def _broken(self, cause: str) -> BrokenPlugin:
        return BrokenPlugin(f"The plug-in is broken: {cause.rstrip('.')}. Upgrade or uninstall {self.source}.")


def _is_lossy(module: Any) -> bool:
    return bool(getattr(module, "LOSSY", False))


def _takes_calibration(function: Callable[..., Any]) -> bool:
    """A parameter of that name with a default is the function's own business, and is left alone."""
    with suppress(TypeError, ValueError):  # a built-in may have no signature
        _, *others = inspect.signature(function).parameters.values()
        return any(other.name == "calibration" and other.default is other.empty for other in others)
    return False


def _arguments(function: Callable[..., Any]) -> str:
    return "subject.model, calibration=your_batches" if _takes_calibration(function) else "subject.model"


class Compile(Optimization):
    name, memory = "compile", (0.1, 0.1)

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        if task.generates:
            return Support(False, "compile covers one forward pass, not generate().")
        return Support(True, "Compiles the model with torch.compile, which is slow to start.")

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return ("torch",), f"torch.compile(subject.model, mode={_mode(subject)!r})"

    def build(self, subject: Subject, decoding: Decoding | None, calibration: Calibration) -> Variant:
        mode = _mode(subject)
        model = torch.compile(shared_copy(subject.model), mode=mode)
        if mode == "default":
            return Variant(lambda batch: model(**batch), lambda: "torch.compile, in its default mode.", recompiles=True)
        ran = f"torch.compile, in its {mode} mode. Its outputs are copied, since its next call overwrites them."
        return Variant(lambda batch: copied(named(model(**batch))), lambda: ran, recompiles=True)


def _mode(subject: Subject) -> str:
    return "reduce-overhead" if subject.device.type == "cuda" else "default"
