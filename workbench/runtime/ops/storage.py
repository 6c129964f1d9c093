"""An operator list as two files: its records in JSON, and its arrays in safetensors.

The JSON holds each operator once, and each section as the numbers of its operators. Tied weights are stored once too.
"""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from .. import ops
from ..errors import BadArgument, explain

FORMAT = 1
RECORDS, ARRAYS = "operators.json", "operators.safetensors"
_KINDS: dict[str, Any] = {name: kind for name, kind in vars(ops).items() if is_dataclass(kind)}


def save(stack: ops.OperatorList, folder: Path) -> None:
    """Into a folder that exists. To replace an older one safely, write into a draft from `files.staged_folder`."""
    numbers, names, arrays = {op: n for n, op in enumerate(dict.fromkeys(stack))}, dict[int, str](), {}

    def plain(value: Any) -> Any:
        if is_dataclass(value):
            return {"kind": type(value).__name__} | {f.name: plain(getattr(value, f.name)) for f in fields(value)}
        if not hasattr(value, "shape"):
            return value
        if id(value) not in names:
            arrays[names.setdefault(id(value), str(len(names)))] = _as_numpy(value)
        return {"array": names[id(value)]}

    sections = vars(stack.map(lambda section: [numbers[op] for op in section]))
    records = {"format": FORMAT, "operators": list(map(plain, numbers)), "sections": sections}
    save_file(arrays, folder / ARRAYS)
    (folder / RECORDS).write_text(json.dumps(records), encoding="utf-8")


def load(folder: Path, convert: Callable[[np.ndarray], ops.Array] = np.asarray) -> ops.OperatorList:
    """`convert` makes each array what a back end takes, as `torch.from_numpy` does."""

    def rebuilt(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(value) if isinstance(value, list) else value
        if "array" in value:
            return arrays[value["array"]]
        return _KINDS[value.pop("kind")](**{name: rebuilt(part) for name, part in value.items()})

    try:
        records = json.loads((folder / RECORDS).read_text(encoding="utf-8"))
        if records["format"] == FORMAT:
            arrays = {name: convert(array) for name, array in load_file(folder / ARRAYS).items()}
            operators, sections = list(map(rebuilt, records["operators"])), records["sections"]
            numbered = ops.OperatorList(**sections | {"layers": tuple(map(tuple, sections["layers"]))})
            return numbered.map(lambda section: map(operators.__getitem__, section))  # type: ignore[arg-type]
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise BadArgument(f"{folder} holds no whole operator list ({explain(error)}). Save it again.") from error
    raise BadArgument(f"{folder} has format {records['format']}, and this workbench reads {FORMAT}. Upgrade it.")


def _as_numpy(array: ops.Array) -> np.ndarray:
    """A tensor is copied first, since torch cannot watch memory for writes once NumPy has seen it."""
    if str(array.dtype) == "torch.bfloat16":
        raise BadArgument("NumPy has no bfloat16, so this list cannot be saved. Load the model in float32.")
    return np.ascontiguousarray(array if isinstance(array, np.ndarray) else array.detach().cpu().clone().numpy())
