"""A folder that `optimize` saved, as it is read: checked against its manifest, and held against later saves."""

import hashlib
import mmap
import os
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from workbench.errors import BadArgument, WorkbenchError
from workbench.files import finish_swap, parse_json
from workbench.models.loading.sentences import KINDS
from workbench.shipping.folder import MODEL, write_files, written_in

FORMAT, MANIFEST = 2, "optimized.json"


class SavedFiles:
    """A saved folder, checked against its manifest. Files are held open, so they outlast a later save to the folder."""

    def __init__(self, folder: Path) -> None:
        finish_swap(folder / MANIFEST)
        self._folder, self._open, self._held = folder.absolute(), ExitStack(), dict[str, BinaryIO]()
        weakref.finalize(self, self._open.close)
        try:
            self._manifest = (folder / MANIFEST).read_bytes()
            about = parse_json(self._manifest)
            if (number := about["format"]) > FORMAT:
                raise WorkbenchError(f"{folder} has format {number}, newer than {FORMAT}. Upgrade the workbench.")
            self.name, self.verdict, self._digests = str(about["name"]), str(about["verdict"]), dict(about["files"])
            self.format, self.no_script = number, about.get("no_script")
            self.wrapper = about["holder"] and KINDS[KINDS.index(about["holder"])]
        except OSError as error:
            raise BadArgument(
                f"{folder} is not a folder that optimize saved: it has no readable {MANIFEST}."
            ) from error
        except (ValueError, TypeError, KeyError) as error:
            raise BadArgument(f"{folder / MANIFEST} is damaged. Copy or save the folder again.") from error
        for name, digest in self._digests.items():  # transformers would fill in a missing weight or vocabulary
            if not self._hold(name) or digest_of(self._held[name]) != digest:
                raise WorkbenchError(f"{folder} is damaged: {name} is missing or has changed. Copy or save it again.")
        self._read_bundle()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_current():
            raise WorkbenchError(f"{self._folder} was saved over, and a pickle holds only its path. Use save().")
        return SavedFiles, (self._folder,)

    def is_current(self) -> bool:
        """Whether the folder still holds this save."""
        with suppress(OSError):
            return (self._folder / MANIFEST).read_bytes() == self._manifest
        return False

    def copy_model(self, draft: Path, with_variant: bool) -> None:
        """Copy what a model may not have in memory: a variant's own files, and SentencePiece's.

        The original's weights are saved from memory. They are only checked, since they may be mapped from their file.
        """
        for name, digest in self._digests.items():
            is_copied = (with_variant and name.startswith("variant/")) or name.endswith((".model", ".spm"))
            if (is_copied or name.endswith(".safetensors")) and digest_of(self._held[name]) != digest:
                raise WorkbenchError(
                    f"Another program wrote into {self._folder / name} after it was loaded, so that model is gone."
                )
            if is_copied:
                self._copy(name, draft)

    def copy_bundle(self, draft: Path) -> None:
        if self.is_current():  # then edits to run.py since it was loaded belong to this model
            self._read_bundle()
        write_files(draft, self.bundle)

    def _read_bundle(self) -> None:
        """A bundle with a model of its own is of another export. A damaged one does not keep the model from loading."""
        self.bundle = dict[str, bytes]()  # each file's content, by its path from the folder
        with suppress(BadArgument, OSError):
            if MODEL not in (names := written_in(self._folder)):
                entries = [self._folder / name for name in names]
                files = filter(Path.is_file, [*entries, *(file for entry in entries for file in entry.rglob("*"))])
                self.bundle = {file.relative_to(self._folder).as_posix(): file.read_bytes() for file in files}

    def _hold(self, name: str) -> bool:
        with suppress(OSError):
            if (self._folder / name).is_file() and not (Path(name).is_absolute() or ".." in Path(name).parts):
                self._held[name] = self._open.enter_context((self._folder / name).open("rb"))
                return True
        return False

    def _copy(self, name: str, draft: Path) -> None:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(_content(self._held[name]))


def digest_of(file: BinaryIO) -> str:
    return hashlib.sha256(_content(file)).hexdigest()


def _content(file: BinaryIO) -> mmap.mmap | bytes:
    """It is mapped and not read, since threads and forked workers share an open file's position."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
