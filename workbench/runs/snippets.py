"""Python that applies a variant in a user's own program, and that repeats a run. Their text goes in by `repr`."""

import ast
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.models.devices import dtype_name
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.optimizations.base import Optimization

MOST_INLINE = 4000  # characters of inputs; more are left to a variable
_VARIABLES = {
    "your_model": "the model that you gave",
    "your_inputs": "the inputs that you gave",
    "your_function": "the function that you gave",
    "your_batches": "a list of batches to calibrate on, each a dict of tensors",
}


def applying(optimization: Optimization, subject: Subject, decoding: Decoding | None) -> str:
    imports, expression = optimization.code(subject, decoding)
    call = "model.generate(**batch)" if decoding else "model(**batch)"
    lines = [*sorted(f"import {name}" for name in {*imports, "workbench as wb"}), ""]
    lines += [f"subject = wb.load({subject.in_code}, {_placement(subject)})", f"model = {expression}"]
    return _joined(*lines, f"# Call {call} as before, under torch.no_grad(); subject.processor makes the batch.")


def comparing(subject: Subject, chosen: Mapping[str, Optimization], inputs: Any, settings: Mapping[str, Any]) -> str:
    call = _call("compare", subject, inputs, settings, subject.in_code, _references(chosen))
    return _joined("import workbench as wb", "", f"report = {call}", "print(report)")


def sweeping(subject: Subject, chosen: Mapping[str, Optimization], inputs: Any, settings: Mapping[str, Any]) -> str:
    call = _call("sweep", subject, inputs, settings, subject.in_code, _references(chosen))
    return _joined("import workbench as wb", "", f"curves = {call}", "print(curves)")


def _references(chosen: Mapping[str, Optimization]) -> str:
    return f"[{', '.join(optimization.reference for optimization in chosen.values())}]"


def optimizing(
    subject: Subject, goal: str, inputs: Any, settings: Mapping[str, Any], others: Sequence[Any] = ()
) -> str:
    """`optimize` chooses its own variants and batches. `others` are the models after the first."""
    names = [
        repr(os.fspath(x)) if isinstance(x, str | os.PathLike) else f"your_model_{n}" for n, x in enumerate(others, 2)
    ]
    model = f"[{', '.join([subject.in_code, *names])}]" if others else subject.in_code
    call = _call("optimize", subject, inputs, {**settings, "goal": goal, "batch_size": None, "sort": None}, model)
    return _joined("import workbench as wb", "", f"best = {call}", "print(best.verdict)")


def _call(function: str, subject: Subject, inputs: Any, settings: Mapping[str, Any], *first: str) -> str:
    arguments = [*first]
    arguments += [] if inputs is None else [f"inputs={_inputs(inputs)}"]
    arguments += [
        f"{name}={value!r}"
        for name, value in settings.items()
        if value not in (None, "auto") and value is not (name == "chat_template")  # a flag at its default
    ]
    return "\n".join([f"wb.{function}(", *(f"    {line}," for line in (*arguments, _placement(subject))), ")"])


def can_spell(inputs: Any) -> bool:
    """Whether code can give these inputs again, with no variable of the user's."""
    return _inputs(inputs) != "your_inputs"


def _joined(*lines: str) -> str:
    """An object that exists only in the user's program is asked for at the top."""
    code = "\n".join(lines)
    names = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    wanted = [f"# First set {name} to {what}." for name, what in _VARIABLES.items() if name in names]
    wanted += [f"# First set {name} to model {name[11:]} of your list." for name in sorted(names) if "model_" in name]
    return "\n".join([*wanted, code])


def _placement(subject: Subject) -> str:
    return f"device={str(subject.device)!r}, dtype={dtype_name(subject.dtype)!r}"


def _inputs(inputs: Any) -> str:
    if isinstance(inputs, str | os.PathLike):
        return repr(str(Path(inputs).expanduser().absolute()))
    if isinstance(inputs, list) and (origin := getattr(inputs, "origin", None)):
        arguments = (f"{name}={value!r}" for name, value in origin.items() if value is not None)
        return f"wb.read_inputs({', '.join(arguments)})"
    if isinstance(inputs, list) and not getattr(inputs, "labels", None) and len(inputs) < MOST_INLINE:
        plain = [str(Path(item).absolute()) if isinstance(item, os.PathLike) else item for item in inputs]
        is_text = all(isinstance(part, str) for item in plain for part in (item if isinstance(item, tuple) else [item]))
        if (is_text or all(map(_is_plain_chat, plain))) and len(repr(plain)) <= MOST_INLINE:
            return repr(plain)
    return "your_inputs"


def _is_plain_chat(item: Any) -> bool:
    messages = item if type(item) is list else [None]
    return all(type(message) is dict and all(type(x) is str for x in message.values()) for message in messages)
