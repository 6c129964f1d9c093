"""The notebooks that the wheel installs, inside the launcher extension that serves them."""

from importlib import metadata
from pathlib import Path

from workbench.errors import WorkbenchError


def installed(pattern: str) -> list[Path]:
    """Those whose names match, in order."""
    listed = metadata.files("optimization-workbench") or ()
    found = sorted(Path(file.locate()) for file in listed if file.match(pattern))
    if not found or not all(path.is_file() for path in found):
        raise WorkbenchError(f"The installation lacks {pattern}. Install the workbench again with pip.")
    return found
