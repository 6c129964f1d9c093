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
from workbench.optimizations.jagged.lossy import LossyJagged
from workbench.optimizations.onnx.variant import Onnx
from workbench.records import BASELINE
from workbench.variants import DEFAULT, precisions_of

Choice: TypeAlias = str | Callable[[Any], Any]
_OWN: list[Optimization] = [BETTERTRANSFORMER, JAGGED, *map(LossyJagged, precisions_of("jagged"))]
_OWN += [Onnx(), *map(Onnx, precisions_of("onnx")), Compile()]
_BY_NAME = {optimization.name: optimization for optimization in _OWN}


def plugins(chosen: bool = False) -> dict[str, Optimization]:
    """The installed plug-ins by name; none is imported yet. One whose name is taken is named `package:name`."""
    found: dict[str, Optimization] = {}
    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value)):
        taken = entry.name in (BASELINE, *_BY_NAME, *found)
        name = f"{entry.dist.name if entry.dist else entry.module}:{entry.name}" if taken else entry.name
        found[name] = Plugin(name, entry, chosen)
    return found


def check(model: "ModelLike | PreTrainedConfig") -> dict[str, Support]:
    """Whether each variant and plug-in supports a model, and why not. It reads the config, and downloads no weights."""
    offered = _BY_NAME | plugins()
    try:
        config, task = config_of(model)
    except Unsupported as error:
        return dict.fromkeys(offered, Support(False, str(error)))
    return {name: optimization.support(config, task) for name, optimization in offered.items()}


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
    offered = _BY_NAME if isinstance(choice, str) and choice in _BY_NAME else _BY_NAME | plugins(chosen=True)
    if not (isinstance(choice, str) and choice in offered):
        raise BadArgument(f"Unknown optimization {choice!r}. Choose from {', '.join(offered)}, or give a function.")
    return offered[choice]
