"""What a folder costs to deploy, as it was measured when it was saved."""

import csv
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from workbench.units import counted, duration, size_text

WORKBENCH = "optimization-workbench"
_FOR_A_GPU = ("providers_cuda", "providers_tensorrt")  # in the names of the files that ONNX Runtime's CPU wheel lacks


@dataclass(frozen=True)
class Costs:
    packages: dict[str, int]  # the installed bytes of each that it names
    packages_bytes: int  # with all that those need in turn
    folder_bytes: int
    cold_start_s: float  # from starting Python to the first answer
    memory_bytes: int  # the peak of the whole process
    threads: int

    def __str__(self) -> str:
        """Two sentences, of which the first lacks its subject."""
        *others, last = ["the workbench" if name == WORKBENCH else name for name in self.packages]
        return (
            f"takes {size_text(self.folder_bytes)}, and needs {', '.join(others)} and {last} "
            f"({size_text(self.packages_bytes)} installed). On {counted(self.threads, 'thread')}, a new process gave "
            f"its first answer after {duration(1e3 * self.cold_start_s)}, and took {size_text(self.memory_bytes)} of "
            "memory."
        )


def folder_size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def installed_sizes(names: Iterable[str]) -> tuple[dict[str, int], int]:
    """Each package's bytes on this machine, and those of them all with everything that they need."""
    own = {name: _installed(name)[0] for name in names}
    sizes, waiting = dict[str, int](), list(own)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in sizes:
            sizes[name], needed = _installed(name)
            waiting += needed
    return own, sum(sizes.values())


def version_of(name: str) -> str | None:
    found = _distribution(name)
    return found.version.partition("+")[0] if found else None  # a build such as torch's +cpu is on no usual index


def _distribution(name: str) -> metadata.Distribution | None:
    """ONNX Runtime's GPU wheel holds its CPU wheel too, and each stands for the other."""
    for each in (name, "onnxruntime", "onnxruntime-gpu") if name.startswith("onnxruntime") else (name,):
        if found := next(iter(metadata.distributions(name=each)), None):
            return found
    return None


@functools.cache
def _installed(name: str) -> tuple[int, tuple[str, ...]]:
    """A package's size, by the list of files that its installer kept, and the packages that it needs here."""
    if not (found := _distribution(name)):
        return 0, ()
    files = csv.reader((found.read_text("RECORD") or "").splitlines())
    left_out = _FOR_A_GPU if name == "onnxruntime" else ()
    size = sum(int(row[2] or 0) for row in files if row[2:] and not any(part in row[0] for part in left_out))
    needs = map(Requirement, found.requires or ())
    return size, tuple(need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""}))
