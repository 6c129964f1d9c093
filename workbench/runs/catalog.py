"""The optimizations by name, and which of them apply to a model."""

from collections.abc import Callable, Iterable
from importlib import metadata
from typing import Any, TypeAlias

from transformers import PreTrainedConfig

from workbench.errors import BadArgument, Unsupported
from workbench.models.loading import ModelLike, config_of
from workbench.optimizations.base import Optimization, Support
from workbench.optimizations.bettertransformer import BETTERTRANSFORMER
from workbench.optimizations.external import GROUP, Compile, Function, Plugin
from workbench.optimizations.jagged import JAGGED
from workbench.optimizations.jagged.lossy import PRECISIONS as JAGGED_PRECISIONS
from workbench.optimizations.jagged.lossy import LossyJagged
from workbench.optimizations.onnx.blocks import PRECISIONS
from workbench.optimizations.onnx.variant import Onnx
from workbench.report.data import BASELINE

Choice: TypeAlias = str | Callable[[Any], Any]
DEFAULT = ("bettertransformer", "jagged", "onnx")
LOSSY_JAGGED = {each.name: each for each in map(LossyJagged, JAGGED_PRECISIONS)}
_BY_NAME = {
    optimization.name: optimization
    for optimization in (BETTERTRANSFORMER, JAGGED, *LOSSY_JAGGED.values(), Onnx(), *map(Onnx, PRECISIONS), Compile())
}


def plugins(chosen: bool = False) -> dict[str, Optimization]:
    """The installed plug-ins by name; none is imported yet. One whose name is taken is named `package:name`."""
    found: dict[str, Optimization] = {}
    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value)):
        taken = entry.name in (BASELINE, *_BY_NAME, *found)
        name = f"{entry.dist.name if entry.dist else entry.module}:{entry.name}" if taken else entry.name
        found[name] = Plugin(name, entry, chosen)
    return found


class Supports(dict[str, Support]):
    """It iterates over the optimizations. Their lossy precisions, which depend on the machine, are found by name."""

    precisions: dict[str, Support]

    def __missing__(self, name: str) -> Support:
        return self.precisions[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.precisions

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __repr__(self) -> str:
        return repr(dict(self) | self.precisions)


def check(model: "ModelLike | PreTrainedConfig") -> Supports:
    """Which optimizations and plug-ins support a model, and why not. It reads the config, and downloads no weights."""
    try:
        described, refusal = config_of(model), ""
    except Unsupported as error:
        described, refusal = None, str(error)

    def supports(offered: dict[str, Any]) -> dict[str, Support]:
        return {
            name: each.support(*described) if described else Support(False, refusal) for name, each in offered.items()
        }

    found = Supports(supports({name: _BY_NAME[name] for name in DEFAULT} | plugins()))
    found.precisions = supports(LOSSY_JAGGED | {"onnx:int8": _BY_NAME["onnx:int8"]})
    return found


def resolve(choices: Iterable[Choice] | Choice | None) -> dict[str, Optimization]:
    """By the name that each will have in the report. A name that is taken gets a number."""
    if choices is not None and (isinstance(choices, str) or callable(choices) or not isinstance(choices, Iterable)):
        choices = [choices]
    chosen: dict[str, Optimization] = {}
    for choice in DEFAULT if choices is None else choices:
        optimization = _find(choice)
        name, number = optimization.name, 1
        while name in chosen or name == BASELINE:
            number += 1
            name = f"{optimization.name} {number}"
        chosen[name] = optimization
    return chosen


def _find(choice: Choice) -> Optimization:
    if callable(choice):
        return Function(choice)
    if isinstance(choice, str) and choice in _BY_NAME:
        return _BY_NAME[choice]
    installed = plugins(chosen=True)
    if isinstance(choice, str) and choice in installed:
        return installed[choice]
    names = ", ".join([*_BY_NAME, *installed])
    raise BadArgument(f"Unknown optimization {choice!r}. Choose from {names}, or give a function.")
