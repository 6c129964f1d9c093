"""Users' paths, and writing files whole or not at all."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.errors import BadArgument


def as_path(given: Any) -> Path:
    """A path that a user gave, with `~` expanded."""
    try:
        path = Path(given).expanduser()
        path.exists()  # raises for a name that the system cannot take
    except (TypeError, OSError, RuntimeError) as error:
        raise BadArgument(f"{given!r:.100} cannot be used as a path: {getattr(error, 'strerror', error)}.") from error
    return path


@contextmanager
def staged(path: Path, companions: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a draft of `path`. If the block ends well, it and any file written beside it move into place.

    Files with the `companions` suffixes belong to `path`: an old one that is not written again is removed.
    """
    if path.is_dir():
        raise BadArgument(f"{path} is a folder. Give the name of a file.")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
            draft = Path(folder, path.name)
            yield draft
            stale = [path.with_suffix(s) for s in companions if path.exists() and not draft.with_suffix(s).exists()]
            try:
                _move_in(draft, path, stale)
            except KeyboardInterrupt:  # part-way, an old graph would be left with new weights
                _move_in(draft, path, stale)
                raise
    except OSError as error:
        raise BadArgument(f"Cannot write {path}: {error.strerror or error}.") from error


def _move_in(draft: Path, path: Path, stale: Iterable[Path]) -> None:
    for file in sorted(draft.parent.iterdir(), key=lambda file: file == draft):  # the draft itself last
        file.replace(path.with_name(file.name))
    for file in stale:
        file.unlink(missing_ok=True)
