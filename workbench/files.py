"""Users' paths, and writing files and folders whole or not at all."""

import errno
import itertools
import json
import os
import shutil
import signal
import socket
import threading
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workbench.errors import BadArgument

_DRAFT = ".draft-"
_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def as_path(given: Any) -> Path:
    """A path that a user gave, with `~` expanded."""
    try:
        path = Path(given).expanduser()
        path.exists()  # raises for a name that the system cannot take
    except (TypeError, OSError, RuntimeError) as error:
        raise BadArgument(f"{given!r:.100} cannot be used as a path: {getattr(error, 'strerror', error)}.") from error
    return path


def parse_json(text: str | bytes) -> Any:
    """Whatever is wrong with it is a `ValueError` that gives the cause."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text") from error
    except RecursionError as error:
        raise ValueError("its brackets are nested too deeply") from error
    except ValueError as error:
        raise ValueError("it has a number with thousands of digits") from error


@contextmanager
def writing(destination: Path | str) -> Iterator[None]:
    """Say why a write failed. safetensors, tokenizers and torch quote a full disk in errors of their own."""
    try:
        yield
    except Exception as error:
        if cause := next((cause for cause in _NO_ROOM if cause in str(error)), None):
            raise BadArgument(f"Cannot write {destination}: {cause}. Make room, or use another disk.") from error
        if isinstance(error, OSError):
            raise BadArgument(f"Cannot write {destination}: {error.strerror or error}.") from error
        raise


@contextmanager
def staged(path: Path, companions: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a draft of `path`. If the block ends well, it and any file written beside it move into place.

    Files with the `companions` suffixes belong to `path`: an old one that is not written again is removed.
    """
    finish_swap(path)
    check_parents(path)
    if path.is_dir():
        raise BadArgument(f"{path} is a folder. Give the name of a file.")
    with _draft(path.parent, path) as draft:
        yield draft / path.name
        written = _names(draft)
        earlier = [other.name for other in map(path.with_suffix, companions) if path.exists() and other.is_file()]
        if taken := [name for name in written if path.with_name(name).is_dir()]:
            raise BadArgument(f"{path.with_name(taken[0])} is in the way. Move it, or choose another name.")
        if earlier or len(written) > 1:
            _swap(draft, path, earlier)
        else:
            (draft / path.name).replace(path)


@contextmanager
def staged_folder(folder: Path, manifest: str, earlier: Collection[str]) -> Iterator[Path]:
    """Yield an empty draft of `folder`. If the block ends well, its entries take the place of the `earlier` ones.

    Any other entry is the user's, and stays. The file `manifest` marks a folder as whole.
    """
    check_folder(folder, manifest)
    with _draft(folder if folder.is_dir() else folder.parent, folder) as draft:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):  # safetensors lets no other user read, such as a server's
            with suppress(OSError):  # a disk that has no permissions
                file.chmod(draft.stat().st_mode & 0o666)
        if not folder.is_dir():
            draft.rename(folder)
        elif taken := [name for name in _names(draft) if name not in earlier and (folder / name).exists()]:
            raise BadArgument(f"{folder / taken[0]} is in the way. Move it, or choose another folder.")
        else:
            _swap(draft, folder / manifest, earlier)


def _swap(draft: Path, main: Path, earlier: Iterable[str]) -> None:
    """One rename decides the swap, by putting the draft and the names that it replaces where `finish_swap` looks."""
    plan = draft.parent
    for part in ("names", "leaving"):
        (plan / part).mkdir()
    for name in (*earlier, *_names(draft)):
        (plan / "names" / name).touch()

    def steps() -> None:
        if plan.exists():
            plan.rename(_plan_of(main))
        finish_swap(main)

    _to_its_end(steps)


def finish_swap(main: Path) -> None:
    """Complete a save that was killed while its files moved. Call it before reading `main`, a manifest or a model.

    All that is old leaves, `main` first, and then all that is new arrives, `main` last, so no reader sees a mix.
    Any number of processes may do this at once: a move that another has made has lost its source or its target.
    """
    plan, folder = _plan_of(main), main.parent
    with writing(main), suppress(FileNotFoundError):
        if not os.path.isdir(plan) or any(map(Path.is_symlink, [plan, *plan.iterdir()])):  # noqa: PTH112
            return
        leaving = sorted(_names(folder) & _names(plan / "names"), key=lambda name: name != main.name)
        arriving = sorted(_names(plan / "new"), key=lambda name: name == main.name)
        moves = [(folder / name, plan / "leaving" / name) for name in leaving]
        moves += [(plan / "leaving", plan / "left")]  # from now on, nothing can leave
        moves += [(plan / "new" / name, folder / name) for name in arriving]
        moves += [(plan, spent := _scratch_in(folder))]
        try:
            for source, target in moves:
                with suppress(FileNotFoundError):
                    source.rename(target)
        finally:
            shutil.rmtree(spent, ignore_errors=True)


def _names(folder: Path) -> set[str]:
    return {entry.name for entry in folder.iterdir()}


def _plan_of(main: Path) -> Path:
    return main.parent / f"{_DRAFT}of-{zlib.crc32(os.fsencode(main.name)):08x}"


def check_folder(folder: Path, manifest: str) -> None:
    """It must be new, or empty, or written by us before."""
    finish_swap(folder / manifest)
    check_parents(folder)
    if folder.is_file():
        raise BadArgument(f"Cannot write {folder}: it is a file.")
    names = [entry.name for entry in folder.glob("*") if not entry.name.startswith(_DRAFT)]
    if names and manifest not in names:
        raise BadArgument(f"{folder} holds other files. Choose a new or empty folder, or one that has a {manifest}.")


def check_parents(path: Path) -> None:
    """A save makes the folders above `path` that are missing. This says beforehand if it could not."""
    nearest = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)) and not path.is_dir():
        raise BadArgument(f"Cannot write {path}: {nearest} is {'read-only' if nearest.is_dir() else 'not a folder'}.")


def _to_its_end(steps: Callable[[], None]) -> None:
    """Finish before an interrupt takes effect. Part-way, an old graph would be left with new weights."""
    try:
        steps()
    except (KeyboardInterrupt, SystemExit):
        steps()
        raise


def _scratch_in(parent: Path) -> Path:
    """A new hidden name. It tells the machine and the process, so that what a killed one left can be cleared."""
    return parent / f"{_DRAFT}{zlib.crc32(socket.gethostname().encode()):08x}-{os.getpid()}-{uuid.uuid4().hex[:8]}"


@contextmanager
def _draft(parent: Path, destination: Path) -> Iterator[Path]:
    """An empty folder on the disk of `parent`, of which nothing is left after the block unless it was moved."""
    import psutil

    scratch = _scratch_in(parent)
    with writing(destination), _unwinding_on_sigterm():
        for left in parent.glob(f"{scratch.name.rsplit('-', 2)[0]}-*"):
            if (pid := left.name.split("-")[2]).isdecimal() and not psutil.pid_exists(int(pid)):
                shutil.rmtree(left, ignore_errors=True)
        try:
            scratch.mkdir(parents=True)
            (draft := scratch / "new").mkdir()
            yield draft
        finally:
            _to_its_end(lambda: shutil.rmtree(scratch, ignore_errors=True))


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
