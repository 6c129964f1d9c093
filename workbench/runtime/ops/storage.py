"""An operator list as two files: its records in JSON, and its arrays in safetensors.

The JSON holds each operator once, and each section as the numbers of its operators. Tied weights are stored once too.
The arrays are mapped and not read, so that processes share their memory. The safetensors package can neither do that
for NumPy nor start an array on a cache line, so its format is written and read here.
"""

import json
import math
import mmap
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import ops
from ..errors import BadArgument, explain
from .panels import Panels

FORMAT = 1
RECORDS, ARRAYS = "operators.json", "operators.safetensors"
_KINDS: dict[str, Any] = {name: kind for name, kind in vars(ops).items() if is_dataclass(kind)} | {"Panels": Panels}
_DTYPES = {"F64": "<f8", "I64": "<i8", "F32": "<f4", "I32": "<i4", "F16": "<f2", "I8": "|i1"}
_ALIGNMENT, _LENGTH_BYTES = 64, 8


def save(stack: ops.OperatorList, folder: Path) -> None:
    """Into a folder that exists. To replace an older one safely, write into a draft from `files.staged_folder`."""
    records, arrays = flattened(stack)
    _write_arrays(arrays, folder / ARRAYS)
    (folder / RECORDS).write_text(records, encoding="utf-8")


def load(folder: Path, convert: Callable[[np.ndarray], ops.Array] = np.asarray) -> ops.OperatorList:
    """`convert` makes each array what a back end takes, as `torch.from_numpy` does."""
    try:
        if (number := json.loads(records := (folder / RECORDS).read_bytes())["format"]) == FORMAT:
            return rebuilt(records, {name: convert(array) for name, array in _map_arrays(folder / ARRAYS).items()})
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadArgument(f"{folder} holds no whole operator list ({explain(error)}). Save it again.") from error
    raise BadArgument(f"{folder} has format {number}, and this workbench reads {FORMAT}. Upgrade it.")


def flattened(stack: ops.OperatorList) -> tuple[str, dict[str, np.ndarray]]:
    """Its records as JSON, and the arrays that those name."""
    numbers, names, arrays = {op: n for n, op in enumerate(dict.fromkeys(stack))}, dict[int, str](), {}

    def plain(value: Any) -> Any:
        if is_dataclass(value):
            return {"kind": type(value).__name__} | {f.name: plain(getattr(value, f.name)) for f in fields(value)}
        if not hasattr(value, "shape"):
            return list(map(plain, value)) if isinstance(value, tuple) else value
        if id(value) not in names:
            arrays[names.setdefault(id(value), str(len(names)))] = _as_numpy(value)
        return {"array": names[id(value)]}

    sections = vars(stack.map(lambda section: [numbers[op] for op in section]))
    return json.dumps({"format": FORMAT, "operators": list(map(plain, numbers)), "sections": sections}), arrays


def rebuilt(records: str | bytes, arrays: Mapping[str, ops.Array]) -> ops.OperatorList:
    """From `flattened`."""

    def record(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(record, value)) if isinstance(value, list) else value
        if "array" in value:
            return arrays[value["array"]]
        return _KINDS[value.pop("kind")](**{name: record(part) for name, part in value.items()})

    content = json.loads(records)
    operators, sections = list(map(record, content["operators"])), content["sections"]
    numbered = ops.OperatorList(**sections | {"layers": tuple(map(tuple, sections["layers"]))})
    return numbered.map(lambda section: map(operators.__getitem__, section))  # type: ignore[arg-type]


def _write_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    """The format allows no gaps. So the arrays that fill whole cache lines come first, and then each starts on one."""
    names = sorted(arrays, key=lambda name: -math.gcd(arrays[name].nbytes, _ALIGNMENT))
    header, end, dtypes = {}, 0, {code: name for name, code in _DTYPES.items()}
    for name in names:
        place = [end, end := end + arrays[name].nbytes]
        header[name] = {"dtype": dtypes[arrays[name].dtype.str], "shape": arrays[name].shape, "data_offsets": place}
    text = json.dumps(header).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(_LENGTH_BYTES, "little"), text, *(arrays[name].data for name in names)])


def _map_arrays(path: Path) -> dict[str, np.ndarray]:
    """A write to one of them changes only this process's copy."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    start = _LENGTH_BYTES + int.from_bytes(memory[:_LENGTH_BYTES], "little")
    return {
        name: np.ndarray(about["shape"], _DTYPES[about["dtype"]], memory, start + about["data_offsets"][0])
        for name, about in json.loads(memory[_LENGTH_BYTES:start]).items()
    }


def _as_numpy(array: ops.Array) -> np.ndarray:
    """A tensor is copied first, since torch cannot watch memory for writes once NumPy has seen it."""
    if str(array.dtype) == "torch.bfloat16":
        raise BadArgument("NumPy has no bfloat16, so this list cannot be saved. Load the model in float32.")
    return np.ascontiguousarray(array if isinstance(array, np.ndarray) else array.detach().cpu().clone().numpy())
