"""The "Find the best" tab: `optimize` for a goal and a limit on quality, then its winner's folder and capacity."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.errors import BadArgument, WorkbenchError
from workbench.files import free_name
from workbench.hub.checkpoints import weights_of
from workbench.report import identity, sections
from workbench.report.api import Capacity, Report
from workbench.report.verdict import WORK
from workbench.runs.capacity import capacity
from workbench.runs.model_choice import check_alike
from workbench.runs.optimize import optimize
from workbench.runs.optimized import Optimized
from workbench.runs.work import Progress
from workbench.ui.fields import Number
from workbench.ui.parts import Text, guarded, row, show, styled
from workbench.ui.picker import download_telling
from workbench.ui.results import Results, Sections
from workbench.ui.saving import new_path
from workbench.ui.tab import ModelTab, Shared

_ABOUT = "Tries all that suit this machine, and picks the fastest within the limit."
_ABOUT_LOAD = "Runs the winner's folder under random requests, drawn from these inputs, for about a minute and a half"


class BestTab(ModelTab):
    uses = frozenset({"inputs", "labels", "sample", "generate", "chat_template", "device", "dtype", "max_drop"})
    uses |= {"models"}

    def __init__(self, shared: Shared, on_report: Callable[[Report | Capacity], None]) -> None:
        self.best: Optimized | None = None
        goals = [(f"{goal.title()}: {work}", goal) for goal, work in WORK.items()]
        self._goal = styled(widgets.Dropdown(options=goals, description="Goal"), "wb-field")
        about = Text("wb-muted", "wb-wide", text=_ABOUT)
        self._folder = styled(widgets.Text(description="New folder for the winner"), "wb-field", "wb-wide")
        self._save = styled(widgets.Button(icon="save", button_style="success"), "wb-fitted")
        self._saving = styled(row(self._folder, self._save), "wb-bottom", "wb-save")
        self._saved, self._refusal = widgets.HTML(), Text("wb-error")
        form = styled(row(styled(self._goal, "wb-wide"), about), "wb-bottom")
        self._budget = Number("p95 budget (ms)", "", "a number above 0, such as 50", lambda n: n > 0, "ms")
        self._budget.value, self._inputs, self._load = "50", None, Sections()
        ask = widgets.Button(description="How many requests a second?", icon="tachometer", tooltip=_ABOUT_LOAD)
        self._asking = styled(row(self._budget, styled(ask, "wb-fitted")), "wb-bottom", "wb-capacity")
        actions = self._saving, self._refusal, self._saved, self._asking, self._load
        super().__init__(shared, on_report, form, Results(shared.painter, *actions))
        ask.on_click(lambda _: self.start(self._measure_capacity))
        styled(self, "wb-best")
        self.follow(self._goal)
        self._save.on_click(self._ask_to_save)
        self._folder.observe(lambda _: self._refusal.say(""), "value")
        self.forget()

    def own_arguments(self) -> dict[str, Any]:
        picker, others = self.shared.controls.picker, self.shared.controls.more_models.names
        if others:  # so that a model of another task is refused before any download
            check_alike([picker.loaded.get(picker.box.value, picker.box.value), *others], has_labels=True)
        return {"goal": self._goal.value, "others": others}

    def work(self) -> None:
        best, inputs = self.run_with(self._optimize)
        self.best, self._inputs = best, inputs
        self.draw(best.report)
        if best.report.winner:
            entry = best.report.entry_of(best.name)
            stem = f"{identity.short_name(entry.model)} {entry.variant}"
            self._folder.value = free_name(re.sub(r"[^\w.]+", "-", stem))
            self._save.description = f"Save {best.name}"
            show(self._saving, True)
        show(self._asking, not best.report.stopped)

    def clear(self) -> None:
        super().clear()
        self.forget()
        self._saved.value = ""
        self._load.draw([])

    def forget(self) -> None:
        """Let go of the winner's model."""
        self.best = self._inputs = None
        self._refusal.say("")
        show(self._saving, False)
        show(self._asking, False)

    def _optimize(self, first: Any, others: list[str], **arguments: Any) -> tuple[Optimized, Any]:
        """The result, and the inputs that it was found on."""
        for name in others:
            with suppress(WorkbenchError):  # the run tries again, and gives the cause in that model's row
                if missing := weights_of(name).missing:
                    download_telling(name, missing, self.tell, self.stopping)
        return optimize([first, *others], **arguments), arguments["inputs"]

    def _measure_capacity(self) -> None:
        def draw(found: Capacity) -> None:
            self.paint(partial(self._load.draw, sections.capacity(found)))

        def watch(progress: Progress) -> None:
            self.tell(progress.message, progress.fraction)
            if progress.capacity:
                self.redraw(partial(draw, progress.capacity))

        if not (budget := self._budget.number()):
            raise BadArgument("Type a p95 budget: the milliseconds within which 95% of requests must be answered.")
        if self.best:
            draw(found := capacity(self.best, self._inputs, p95_ms=budget, watch=watch, stop=self.stopping))
            self.paint(partial(self._on_run, found))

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
