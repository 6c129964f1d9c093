"""Optimizations that other packages offer through an entry point. A broken one is reported, and stops nothing else."""

import inspect
from dataclasses import replace
from importlib.metadata import EntryPoint
from typing import Any

from transformers import PreTrainedConfig

from workbench.errors import Unsupported, WorkbenchError, explain
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.tasks import Task
from workbench.optimizations.base import Optimization, Support, Variant
from workbench.optimizations.functions import Function

GROUP = "workbench.optimizations"


class BrokenPlugin(WorkbenchError):
    """The plug-in's own code is at fault, not the model."""


class Plugin(Optimization):
    """A module with `optimize(model)`, and perhaps `LOSSY` and `refusal(config)`. It is imported on first use."""

    def __init__(self, name: str, entry: EntryPoint) -> None:
        self.name, self._entry = name, entry
        self.source = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        try:
            module = self._module()
            if refusal := self._refusal(module, config):
                return Support(False, refusal)
        except BrokenPlugin as error:
            return Support(False, str(error))
        return Support(True, self._summary(module))

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return (self._entry.module,), f"{self._entry.value.replace(':', '.')}.optimize(subject.model)"

    def build(self, subject: Subject, decoding: Decoding | None) -> Variant:
        module = self._module()
        if refusal := self._refusal(module, subject.model.config):
            raise Unsupported(refusal)

        def optimize(model: Any) -> Any:
            try:
                return module.optimize(model)
            except WorkbenchError as error:
                raise Unsupported(explain(error)) from error
            except SystemExit as error:
                raise self._broken(f"optimize() raised {explain(error)}") from error

        function = Function(optimize)
        function.name = self.name
        variant = function.build(subject, decoding)
        return replace(variant, describe=lambda: self._summary(module), lossy=_is_lossy(module))

    def _module(self) -> Any:
        try:
            module = self._entry.load()
        except (Exception, SystemExit) as error:
            raise self._broken(f"importing {self._entry.value} raised {explain(error)}") from error
        if not callable(getattr(module, "optimize", None)):
            raise self._broken(f"{self._entry.value} is not a module with a function optimize(model)")
        return module

    def _refusal(self, module: Any, config: PreTrainedConfig) -> str:
        try:
            return str(module.refusal(config) or "") if hasattr(module, "refusal") else ""
        except (Exception, SystemExit) as error:
            raise self._broken(f"refusal() raised {explain(error)}") from error

    def _summary(self, module: Any) -> str:
        purpose = " ".join(inspect.cleandoc(module.__doc__ or "").partition("\n\n")[0].split())
        return f"{purpose} A {'lossy ' * _is_lossy(module)}plug-in, from {self.source}.".strip()

    def _broken(self, cause: str) -> BrokenPlugin:
        return BrokenPlugin(f"The plug-in is broken: {cause.rstrip('.')}. Upgrade or uninstall {self.source}.")


class Chosen(Optimization):
    """A plug-in in a run. Its build decides, so that a broken one has failed, rather than being unsupported."""

    def __init__(self, plugin: Optimization) -> None:
        self.name, self._plugin = plugin.name, plugin

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return self._plugin.code(subject, decoding)

    def build(self, subject: Subject, decoding: Decoding | None) -> Variant:
        return self._plugin.build(subject, decoding)


def _is_lossy(module: Any) -> bool:
    return bool(getattr(module, "LOSSY", False))
