"""Users' paths, and writing files and folders whole or not at all."""

import itertools
import os
import shutil
import signal
import socket
import tempfile
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.errors import BadArgument

_DRAFT = ".draft-"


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
    with _scratch(path.parent, path) as scratch:
        yield (draft := scratch / path.name)
        stale = [path.with_suffix(s) for s in companions if path.exists() and not draft.with_suffix(s).exists()]

        def move_in() -> None:
            for file in sorted(scratch.iterdir(), key=lambda file: file == draft):  # the draft itself last
                file.replace(path.with_name(file.name))
            for file in stale:
                file.unlink(missing_ok=True)

        _to_its_end(move_in)


@contextmanager
def staged_folder(folder: Path, manifest: str, earlier: Collection[str]) -> Iterator[Path]:
    """Yield an empty draft of `folder`. If the block ends well, its entries take the place of the `earlier` ones.

    Any other entry is the user's, and stays. The file `manifest` marks a folder as whole, so it is the last to arrive.
    """
    check_folder(folder, manifest)
    with _scratch(folder if folder.is_dir() else folder.parent, folder) as scratch:
        (draft := scratch / "new").mkdir()
        yield draft
        if not folder.is_dir():
            draft.rename(folder)
            return
        names = sorted((entry.name for entry in draft.iterdir()), key=lambda name: name == manifest)
        if taken := [name for name in names if name not in earlier and (folder / name).exists()]:
            raise BadArgument(f"{folder / taken[0]} is in the way. Move it, or choose another folder.")
        leaving = [entry for entry in folder.iterdir() if entry.name in earlier]
        leaving.sort(key=lambda entry: entry.name != manifest)
        moves = [(entry, scratch / f"earlier {entry.name}") for entry in leaving]
        moves += [(draft / name, folder / name) for name in names]

        def swap() -> None:
            while moves:
                if not os.path.lexists(moves[0][1]):  # else it moved just before an interrupt
                    moves[0][0].rename(moves[0][1])
                del moves[0]

        _to_its_end(swap)


def check_folder(folder: Path, manifest: str) -> None:
    """It must be new, or empty, or written by us before."""
    if folder.is_file() or not folder.parent.is_dir():
        cause = "it is a file" if folder.is_file() else "its parent does not exist"
        raise BadArgument(f"Cannot write {folder}: {cause}.")
    names = [entry.name for entry in folder.glob("*") if not entry.name.startswith(_DRAFT)]
    if names and manifest not in names:
        raise BadArgument(f"{folder} holds other files. Choose a new or empty folder, or one that has a {manifest}.")


def _to_its_end(steps: Callable[[], None]) -> None:
    """Finish before an interrupt takes effect. Part-way, an old graph would be left with new weights."""
    try:
        steps()
    except (KeyboardInterrupt, SystemExit):
        steps()
        raise


@contextmanager
def _scratch(parent: Path, destination: Path) -> Iterator[Path]:
    """A hidden folder for drafts. Its name says whose it is, so that one whose process was killed can be cleared."""
    import psutil

    prefix = f"{_DRAFT}{zlib.crc32(socket.gethostname().encode()):08x}-"
    try:
        for left in parent.glob(f"{prefix}*"):
            if (pid := left.name.split("-")[2]).isdecimal() and not psutil.pid_exists(int(pid)):
                shutil.rmtree(left, ignore_errors=True)
        with _unwinding_on_sigterm():
            folder = tempfile.mkdtemp(dir=parent, prefix=f"{prefix}{os.getpid()}-")
            try:
                yield Path(folder)
            finally:
                _to_its_end(lambda: shutil.rmtree(folder, ignore_errors=True))
    except OSError as error:
        raise BadArgument(f"Cannot write {destination}: {error.strerror or error}.") from error


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM ends a process with no cleaning up. In this block it unwinds the stack first, and then ends it.

    A program's own handler is left in place, and only the main thread may set one.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = False

    def unwind(number: int, _frame: object) -> None:
        nonlocal received
        if not received:
            received = True
            raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


def free_name(stem: str, suffix: str = "") -> str:
    """The first of stem, stem-2 and so on that the working directory lacks."""
    names = (f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
