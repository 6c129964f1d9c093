"""Where the panel saves. It never writes over anything."""

import os
from pathlib import Path

from workbench.errors import BadArgument
from workbench.files import as_path


def new_path(typed: str, is_folder: bool = False) -> Path:
    """An empty folder counts as new."""
    if not typed.strip():
        raise BadArgument(f"Type a name for the {'folder' if is_folder else 'file'}.")
    path = as_path(typed.strip()).absolute()
    if os.path.lexists(path) and not (is_folder and path.is_dir() and not any(path.iterdir())):
        raise BadArgument(f"{path} is already there, and is left as it is. Choose another name.")
    return path
