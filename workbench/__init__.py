"""Does this optimization make my model faster, and does the model still give the same answers?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench import bettertransformer, jagged, kernels, onnx, tensorizer
    from workbench.models.loading import load
    from workbench.models.reading import read_inputs
    from workbench.study.catalog import check
    from workbench.study.compare import compare
    from workbench.study.report import Report
    from workbench.study.sweep import sweep
    from workbench.ui.panel import Workbench

__all__ = [
    "Report",
    "Workbench",
    "WorkbenchError",
    "bettertransformer",
    "check",
    "compare",
    "jagged",
    "kernels",
    "load",
    "onnx",
    "read_inputs",
    "sweep",
    "tensorizer",
]

# torch and transformers take seconds to import, so each name is loaded on first use.
_HOMES = {
    "Report": "study.report",
    "Workbench": "ui.panel",
    "check": "study.catalog",
    "compare": "study.compare",
    "load": "models.loading",
    "read_inputs": "models.reading",
    "sweep": "study.sweep",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"workbench.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"workbench.{name}")
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
