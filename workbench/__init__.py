"""Does this optimization make my model faster, and does the model still give the same answers?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench import saved  # noqa: F401 - it lets older pickles open
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench import bettertransformer, jagged, kernels, onnx, tensorizer
    from workbench.data.readers import read_inputs
    from workbench.models.loading import load
    from workbench.optimizations.external import lossy
    from workbench.report.api import Capacity, Curves, Report
    from workbench.report.theme import figure
    from workbench.runs.capacity import capacity
    from workbench.runs.catalog import check
    from workbench.runs.compare import compare
    from workbench.runs.optimize import optimize
    from workbench.runs.optimized import Optimized
    from workbench.runs.sweep import sweep
    from workbench.ui.panel import Workbench

# torch and transformers take seconds to import, so each name is loaded on first use.
_HOMES = {
    "Capacity": "report.api",
    "Curves": "report.api",
    "Optimized": "runs.optimized",
    "Report": "report.api",
    "Workbench": "ui.panel",
    "capacity": "runs.capacity",
    "check": "runs.catalog",
    "compare": "runs.compare",
    "figure": "report.theme",
    "load": "models.loading",
    "lossy": "optimizations.external",
    "optimize": "runs.optimize",
    "read_inputs": "data.readers",
    "sweep": "runs.sweep",
}
__all__ = ["Report", "Workbench", "WorkbenchError", "check", "compare", "load", "lossy", "read_inputs", "sweep"]
__all__ += ["Curves", "Optimized", "bettertransformer", "figure", "jagged", "kernels", "onnx", "optimize", "tensorizer"]
__all__ += ["Capacity", "capacity"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"workbench.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"workbench.{name}")
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
