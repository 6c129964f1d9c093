"""A report for a folder that is shipped to others, which must give away nothing of the inputs."""

from dataclasses import replace
from typing import TypeVar

from workbench.records import BUILT_IN_SAMPLE, Comparison, Parity, Result

T = TypeVar("T", bound=Comparison)
# The fields of `Parity` and `Result` that are kept. One that is added to either stays private until it is listed here.
_PARITY = "max_abs max_rel tolerance agreement layers first_bad_layer word_error_rate ranking kept_in_float int8_errors"
_RESULT = "ran detoured quality lossy generated timing entry"
_LEFT_OUT = "The reason is left out, since it may quote an input or an answer."


def without_inputs(report: T) -> T:
    """It has no input, answer or name of their file, and none of the code, notes and reasons that may quote them."""
    inputs = report.inputs if report.inputs.source == BUILT_IN_SAMPLE else replace(report.inputs, source="")
    return replace(report, inputs=inputs, results=tuple(map(_figures_of, report)), code="", notes=())


def _figures_of(result: Result) -> Result:
    may_quote = result.status == "failed" or (result.status == "mismatch" and not result.lossy)
    return Result(
        result.name,
        result.status,
        _LEFT_OUT if may_quote else result.reason,
        parity=Parity(**{name: getattr(result.parity, name) for name in _PARITY.split()}),
        costs=replace(result.costs, file=None),
        **{name: getattr(result, name) for name in _RESULT.split()},
    )
