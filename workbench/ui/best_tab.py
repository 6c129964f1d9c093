"""The "Find the best" tab: `optimize` for a goal and a limit on quality, and saving its winner."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.files import free_name
from workbench.report import identity
from workbench.report.api import Report
from workbench.report.verdict import WORK
from workbench.runs.optimize import optimize
from workbench.runs.optimized import Optimized
from workbench.ui.parts import Text, guarded, row, show, styled
from workbench.ui.results import Results
from workbench.ui.saving import new_path
from workbench.ui.tab import ModelTab, Shared

_ABOUT = "Tries all that suit this machine, and picks the fastest within the limit."


class BestTab(ModelTab):
    uses = frozenset({"inputs", "labels", "sample", "generate", "chat_template", "device", "dtype", "max_drop"})

    def __init__(self, shared: Shared, on_report: Callable[[Report], None]) -> None:
        self.best: Optimized | None = None
        goals = [(f"{goal.title()}: {work}", goal) for goal, work in WORK.items()]
        self._goal = styled(widgets.Dropdown(options=goals, description="Goal"), "wb-field")
        about = Text("wb-muted", "wb-wide", text=_ABOUT)
        self._folder = styled(widgets.Text(description="New folder for the winner"), "wb-field", "wb-wide")
        self._save = styled(widgets.Button(icon="save", button_style="success"), "wb-fitted")
        self._saving = styled(row(self._folder, self._save), "wb-bottom", "wb-save")
        self._saved, self._refusal = widgets.HTML(), Text("wb-error")
        form = styled(row(styled(self._goal, "wb-wide"), about), "wb-bottom")
        super().__init__(shared, on_report, form, Results(shared.painter, self._saving, self._refusal, self._saved))
        styled(self, "wb-best")
        self.follow(self._goal)
        self._save.on_click(self._ask_to_save)
        self._folder.observe(lambda _: self._refusal.say(""), "value")
        self.forget()

    def own_arguments(self) -> dict[str, Any]:
        return {"goal": self._goal.value}

    def work(self) -> None:
        self.best = best = self.run_with(optimize)
        self.draw(best.report)
        if best.report.winner:
            stem = f"{identity.short_name(best.report.model)} {best.name}"
            self._folder.value = free_name(re.sub(r"[^\w.]+", "-", stem))
            self._save.description = f"Save {best.name}"
            show(self._saving, True)

    def clear(self) -> None:
        super().clear()
        self.forget()
        self._saved.value = ""

    def forget(self) -> None:
        """Let go of the winner's model."""
        self.best = None
        self._refusal.say("")
        show(self._saving, False)

    def _ask_to_save(self, _: object) -> None:
        if self.best and not self._save.disabled:
            self._save.disabled = True
            self._refusal.say("")
            self._saved.value = '<p class="wb-muted">Saving and proving the folder, after any run…</p>'
            write = partial(self._write, self.best, self._folder.value)
            self.shared.worker.submit(partial(guarded, write, self._refusal.say))

    def _write(self, best: Optimized, name: str) -> None:
        html = ""
        try:
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notes:
                folder = best.save(new_path(name, is_folder=True))
            code, said = f"import workbench as wb\n\nbest = wb.Optimized.load({str(folder)!r})", []
            if (folder / "run.py").exists():
                code += "\nanswers = best.predict(your_inputs)"
                said += [best.verdict.removeprefix(best.report.verdict).strip(), "Its README.md shows how to run it."]
            said += [str(note.message) for note in notes]
            words = " ".join([f"✓ Saved {best.name} in {folder}.", *said, "In a notebook, open it with:"])
            html = f'<p class="wb-saved">{escape(words)}</p><pre class="wb-code">{escape(code)}</pre>'
        finally:
            self._saved.value, self._save.disabled = html, False
