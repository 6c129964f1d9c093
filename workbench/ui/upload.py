"""A button that brings files of any size from the browser into a temporary folder. upload.js draws it."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from workbench.errors import BadArgument
from workbench.ui.parts import styled


@dataclass(eq=False)
class Uploaded:
    """Files that were chosen together, under their own names, in one folder."""

    folder: Path
    files: list[Path] = field(default_factory=list)
    problem: str = ""
    complete: bool = False

    @property
    def name(self) -> str:
        more = f" and {len(self.files) - 1} more" if self.files[1:] else ""
        return f"{self.files[0].name}{more}"

    def check(self) -> None:
        if not self.complete:
            raise BadArgument("The upload has not finished. Wait for it, or remove it.")
        if self.problem:
            raise BadArgument(self.problem)

    @contextmanager
    def short_names(self) -> Iterator[None]:
        """Errors name a file as its owner knows it, without our temporary folder."""
        try:
            yield
        except BadArgument as error:
            raise BadArgument(str(error).replace(f"{self.folder}{os.sep}", "")) from error


class Upload(anywidget.AnyWidget):
    """The files stay until the kernel ends: a run may still be reading those that a later upload replaced."""

    _esm = Path(__file__).with_suffix(".js")
    label = traitlets.Unicode().tag(sync=True)
    accept = traitlets.Unicode().tag(sync=True)
    multiple = traitlets.Bool().tag(sync=True)

    def __init__(self, on_begin: Callable[[Uploaded], None], on_end: Callable[[Uploaded], None], **traits: Any) -> None:
        super().__init__(**traits)
        self._on_begin, self._on_end = on_begin, on_end
        self._folders: list[tempfile.TemporaryDirectory[str]] = []
        styled(self, "wb-upload")
        self.on_msg(self._receive)

    def _receive(self, _: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
        try:
            if message["step"] == "begin":
                self._folders.append(tempfile.TemporaryDirectory(prefix="workbench-"))
                self._arriving = Uploaded(Path(self._folders[-1].name))
                self._on_begin(self._arriving)
            elif message["step"] == "piece":
                self._write(Path(message["name"]).name, message["start"], b"".join(buffers))
            else:
                if unread := message.get("unread"):
                    self._arriving.problem = f"The browser could not read {unread}. Choose it again."
                self._arriving.complete = True
                self._on_end(self._arriving)
        finally:
            self.send({})  # the browser waits for this before it sends more

    def _write(self, name: str, start: int, piece: bytes) -> None:
        path = self._arriving.folder / name
        try:
            with path.open("ab" if start else "xb") as file:
                file.write(piece)
        except OSError as error:
            self._arriving.problem = f"Cannot keep {name}: {error.strerror}."
        if not start:
            self._arriving.files.append(path)
