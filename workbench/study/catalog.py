"""The optimizations by name, and which of them apply to a model."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from transformers import PreTrainedConfig

from workbench.errors import BadArgument
from workbench.models.loading import ModelLike, config_of
from workbench.optimizations.base import Optimization, Support
from workbench.optimizations.bettertransformer import BETTERTRANSFORMER
from workbench.optimizations.compile import Compile
from workbench.optimizations.functions import Function
from workbench.optimizations.jagged import JAGGED
from workbench.optimizations.onnx.blocks import PRECISIONS
from workbench.optimizations.onnx.variant import Onnx
from workbench.study.report import BASELINE

Choice: TypeAlias = str | Callable[[Any], Any]
DEFAULT = ("bettertransformer", "jagged", "onnx")
_BY_NAME = {
    optimization.name: optimization
    for optimization in (BETTERTRANSFORMER, JAGGED, Onnx(), *map(Onnx, PRECISIONS), Compile())
}


def check(model: "ModelLike | PreTrainedConfig") -> dict[str, Support]:
    """Which optimizations support a model, and why not. It reads the config, and downloads no weights."""
    config, task = config_of(model)
    return {name: _BY_NAME[name].support(config, task) for name in DEFAULT}


def resolve(choices: Iterable[Choice] | Choice | None) -> dict[str, Optimization]:
    """By the name that each will have in the report. A name that is taken gets a number."""
    if isinstance(choices, str) or callable(choices):
        choices = [choices]
    chosen: dict[str, Optimization] = {}
    for choice in DEFAULT if choices is None else choices:
        optimization = (
            _BY_NAME.get(choice) if isinstance(choice, str) else Function(choice) if callable(choice) else None
        )
        if optimization is None:
            raise BadArgument(
                f"Unknown optimization {choice!r}. Choose from {', '.join(_BY_NAME)}, or give a function."
            )
        name, number = optimization.name, 1
        while name in chosen or name == BASELINE:
            number += 1
            name = f"{optimization.name} {number}"
        chosen[name] = optimization
    return chosen
