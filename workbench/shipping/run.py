"""Answers raw inputs with the model in this folder. README.md says what it takes and gives.

python run.py INPUT...              one line of JSON for each input; see --help
python run.py < inputs.txt          the same for each line
import run; run.answers([...])      a list of dicts
"""

import importlib
import importlib.util
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent


def _runtime(module: str) -> Any:
    """A module of the package beside this file. The package is named after its folder, so that several can be open."""
    name = f"workbench_runtime_{zlib.crc32(bytes(FOLDER)):08x}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, FOLDER / "workbench_runtime" / "__init__.py")
        spec.loader.exec_module(package := importlib.util.module_from_spec(spec))
        sys.modules.setdefault(name, package)
    return importlib.import_module(f"{name}.{module}")


MODEL = _runtime("folder").Folder(FOLDER)


def load(threads: int | None = None) -> None:
    """Open the model now, and not at the first answer. `threads` defaults to OMP_NUM_THREADS, or its cores."""
    MODEL.load(threads)


def answer(input: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
    """It raises a ValueError for an input that cannot be used."""
    return MODEL.answers([input], *arguments, **options)[0]


def answers(inputs: Iterable[Any], *arguments: Any, **options: Any) -> list[dict[str, Any]]:
    """One for each input, in their order. Many inputs are faster this way, since they are batched by length."""
    return MODEL.answers(inputs, *arguments, **options)


def stream(input: Any, **options: Any) -> Iterator[str]:
    """A generator's text for one input, in pieces as it is written."""
    return MODEL.stream(input, **options)


def main(arguments: Sequence[str]) -> int:
    return _runtime("command").main(MODEL, arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
