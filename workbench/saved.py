"""The names that pickles hold, so that a model saved whole with `torch.save` opens wherever our code has moved since.

A new pickle names only this module. Older ones name the modules of `_FORMER`, which exist for them alone.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")

# Where each stable name is today. A name is never removed: if it changes, the old one goes in `_RENAMED`.
_HOMES = {
    "optimizations.packed.forwards": "WholeForward LayeredForward LayerForward TaskForward VocabularyForward",
    "optimizations.packed.front_forward": "FrontForward",
    "optimizations.packed.conversion": "Switch",
    "optimizations.jagged": "Jagged",
    "optimizations.jagged.generation": "NativeGenerate",
    "optimizations.jagged.lossy": "LossyJagged",
    "optimizations.jagged.saving": "RoundedWeights",
    "optimizations.quantization": "LinearGroup",
    "optimizations.bettertransformer": "BetterTransformer",
    "optimizations.bettertransformer.torchtext": "TorchtextEncoder TorchtextLayer",
    "kernels.pooling": "AttentionPooling PaddedAttentionPooling",
    "models.copies": "unshare",
    "runs.optimized": "open_backend",  # for the run.py of a folder that needs the workbench
}
_RENAMED = {"Product": "LinearGroup"}
_ENGINE_MAKERS = ("_engine", "GeneralEngine")  # older pickles name them, and nothing reads them
# Modules of version 0.1.0 that its pickles name, and where their classes went.
_FORMER = {
    "optimizations.whole": "optimizations.packed.forwards",
    "optimizations.layered": "optimizations.packed.forwards",
    "optimizations.heads": "optimizations.packed.forwards",
    "optimizations.override": "optimizations.packed.override",
    "optimizations.conversion": "optimizations.packed.conversion",
    "optimizations.bettertransformer.fused": "optimizations.bettertransformer",
    "optimizations.jagged.general": "optimizations.jagged.own_layers",
    "models.reading": "data.readers",
    "measure.findings": "records",
    "study.report": "records",
    "study.curves": "records",
    "report.data": "records",
}


def stable(definition: T) -> T:
    """Make pickles name a class or function by this module. List it in `_HOMES` too."""
    definition.__module__ = __name__
    return definition


def __getattr__(name: str) -> Any:
    name = _RENAMED.get(name, name)
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"workbench.{home}"), name)
    raise AttributeError(f"This workbench has no {name}. If a newer one saved the file, upgrade it.")


class _FormerFastPath:
    """Turns into today's class as it is unpickled. Its state held a whole anatomy row, and the engine's maker."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        site, name = state["site"], type(self).__name__
        conversion = __getattr__("Jagged" if state["name"] == "jagged" else "BetterTransformer")()
        place = {"root": site.root, "layers": None if hasattr(site, "attention") else site.layers}
        self.__class__ = __getattr__(name)
        self.__setstate__(state | place | {"conversion": conversion, "reads": state["reads"].name})


def _former(home: str, name: str) -> Any:
    if name.startswith("__"):  # tools that walk sys.modules ask for these
        raise AttributeError(name)
    if name in ("WholeForward", "LayeredForward"):
        return type(name, (_FormerFastPath,), {})
    if name == "Score":  # its result turns it into a quality
        return SimpleNamespace
    home = "report.api" if name in ("Report", "Curves") else home
    return object if name in _ENGINE_MAKERS else getattr(import_module(f"workbench.{home}"), name)


for _name in ("study", *_FORMER):
    sys.modules[f"workbench.{_name}"] = _module = ModuleType(f"workbench.{_name}")
    vars(_module).update({"__getattr__": partial(_former, _FORMER[_name])} if _name in _FORMER else {})
