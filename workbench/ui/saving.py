"""Saving from the panel, which never writes over anything."""

import os
import re
import warnings
from functools import partial
from html import escape
from pathlib import Path

import ipywidgets as widgets

from workbench.errors import BadArgument
from workbench.files import as_path, free_name
from workbench.records import title_of
from workbench.report import identity
from workbench.runs.optimized import Optimized
from workbench.ui.parts import Text, guarded, row, show, styled
from workbench.ui.worker import Worker


def new_path(typed: str, is_folder: bool = False) -> Path:
    """An empty folder counts as new."""
    if not typed.strip():
        raise BadArgument(f"Type a name for the {'folder' if is_folder else 'file'}.")
    path = as_path(typed.strip()).absolute()
    if os.path.lexists(path) and not (is_folder and path.is_dir() and not any(path.iterdir())):
        raise BadArgument(f"{path} is already there, and is left as it is. Choose another name.")
    return path


class SaveWinner(widgets.VBox):
    """A name and a button. Under them, each folder that this winner was saved as, with the code that opens it."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._best: Optimized | None = None
        self._folder = styled(widgets.Text(description="New folder for the winner"), "wb-field", "wb-wide")
        self._button = styled(widgets.Button(icon="save", button_style="success"), "wb-fitted")
        self._asking = styled(row(self._folder, self._button), "wb-bottom", "wb-save")
        self._busy, self._refusal, self._saved = Text("wb-muted"), Text("wb-error"), widgets.HTML()
        super().__init__([self._asking, self._busy, self._refusal, self._saved])
        styled(self, "wb-stack")
        self._button.on_click(self._ask)
        self._folder.observe(lambda _: self._refusal.say(""), "value")
        self._tell_of("")

    def offer(self, best: Optimized | None) -> None:
        """With None, nothing more can be saved, but what was saved stays listed."""
        self._best = best if best and best.report.winner else None
        self._refusal.say("")
        show(self._asking, self._best)
        if best:
            entry = best.report.entry_of(best.name)
            stem = f"{identity.short_name(entry.model)} {title_of(entry.variant)}"
            self._folder.value = free_name(re.sub(r"[^\w.]+", "-", stem))
            self._button.description = f"Save {title_of(best.name)}"
            self._tell_of("")

    def _ask(self, _: object) -> None:
        if self._best and not self._button.disabled:
            self._button.disabled = True
            self._refusal.say("")
            self._busy.say("Saving the folder and testing it in a new process, after any run…")
            self._worker.submit(
                partial(guarded, partial(self._write, self._best, self._folder.value), self._refusal.say)
            )

    def _write(self, best: Optimized, name: str) -> None:
        try:
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notes:
                folder = best.save(new_path(name, is_folder=True))
        finally:
            self._button.disabled = False
            self._busy.say("")
        code, said = f"import workbench as wb\n\nbest = wb.Optimized.load({str(folder)!r})", []
        if (folder / "run.py").exists():
            code += "\nanswers = best.predict(your_inputs)"
            said += [best.verdict.removeprefix(best.report.verdict).strip(), "Its README.md shows how to run it."]
        said += [str(note.message) for note in notes]
        words = " ".join([f"✓ Saved {title_of(best.name)} in {folder}.", *said, "In a notebook, open it with:"])
        self._tell_of(
            f'<p class="wb-saved">{escape(words)}</p><pre class="wb-code">{escape(code)}</pre>{self._saved.value}'
        )

    def _tell_of(self, html: str) -> None:
        self._saved.value = html
        show(self._saved, html)
