"""The Runs tab: earlier runs and saved ones, each in full, any two of them overlaid, and saving or removing one."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ipywidgets as widgets

from workbench.report import api, identity, sections
from workbench.report.api import Curves, Report
from workbench.ui.parts import Text, guarded, offer, row, show, styled
from workbench.ui.results import Results, Sections, SweepResults
from workbench.ui.run_list import Listed, RunList
from workbench.ui.saving import new_path
from workbench.ui.upload import Upload, Uploaded
from workbench.ui.worker import Worker

_NONE_YET = "Every run is listed here, whichever tab made it. You can also load saved ones."
_CONTENTS = (
    "A run holds its figures, its code, and some of your inputs with their answers. Before you share this notebook, "
    "remove any private run here, and clear any other cell that shows it."
)
DOUBLE_CLICK_S = 0.7


class RunsTab(widgets.VBox):
    """Only `painter` draws. Nothing is drawn while another tab is open."""

    def __init__(self, runs: RunList, painter: Worker) -> None:
        self._runs, self._painter, self._is_open = runs, painter, False
        self._first = styled(widgets.RadioButtons(description="Run A"), "wb-field", "wb-wide", "wb-runs")
        self._second = styled(widgets.Dropdown(description="Run B, to overlay"), "wb-field", "wb-wide")
        self._upload = Upload(lambda _: None, self._take, label="Load JSON", accept=".json", multiple=True)
        self._name = styled(widgets.Text("run.html", description="Save run A as (.html or .json)"), "wb-field")
        self._save = widgets.Button(description="Save", icon="save")
        self._remove = styled(widgets.Button(description="Remove run A", icon="times"), "wb-fitted")
        self._undo = styled(widgets.Button(icon="undo"), "wb-fitted")
        self._removed: list[Listed] = []
        self._removed_at = 0.0
        self._about, self._status, self._error = Text("wb-muted"), Text("wb-status"), Text("wb-error")
        self._report, self._curves, self._overlay = Results(painter), SweepResults(painter), Sections()
        files = styled(row(self._name, self._save, self._upload, self._remove, self._undo), "wb-bottom")
        shown = widgets.VBox([self._report, self._curves, self._overlay])
        super().__init__([self._about, self._first, self._second, files, self._status, self._error, shown])
        styled(self, "wb-stack", "wb-tab", "wb-runs-tab")
        for field in (self._first, self._second):
            field.observe(lambda _: self._enqueue(self._draw), "value")
        self._name.observe(lambda _: self._error.say(""), "value")
        self._save.on_click(lambda _: self._enqueue(self._write))
        self._remove.on_click(self._ask_to_remove)
        self._undo.on_click(lambda _: self._enqueue(self._bring_back))
        runs.on_change.append(self._follow)
        self._follow()

    def set_open(self, is_open: bool) -> None:
        if is_open != self._is_open:
            self._is_open = is_open
            self._enqueue(self._draw)

    def _enqueue(self, job: Callable[[], None]) -> None:
        self._painter.submit(partial(guarded, job, self._error.say))

    def _follow(self) -> None:
        listed = self._runs.newest_first
        offer(self._first, [(_in_full(each), each.number) for each in listed], newest=True)
        offer(self._second, [("None", 0), *((each.in_one_line, each.number) for each in listed)])
        self._save.disabled = self._remove.disabled = not listed
        self._undo.description = f"Bring back run {self._removed[-1].number}" if self._removed else ""
        show(self._undo, self._removed)
        show(self._first, listed)
        show(self._second, listed[1:])
        self._about.say(_CONTENTS if listed else _NONE_YET)
        self._draw()

    def _draw(self) -> None:
        self._status.say("")
        numbers, listed = dict.fromkeys(field.value for field in (self._first, self._second)), self._runs.by_number
        chosen = [listed[number].run for number in numbers if number in listed and self._is_open]
        sweeps = [run for run in chosen if isinstance(run, Curves)]
        are_sweeps, alone = bool(sweeps) and len(sweeps) == len(chosen), chosen[0] if len(chosen) == 1 else None
        self._report.draw(alone if isinstance(alone, Report) else None)
        self._curves.draw(*sweeps if are_sweeps else [None])
        other = [] if alone is None or isinstance(alone, Report | Curves) else sections.main(alone)
        self._overlay.draw(sections.overlay(chosen[0], chosen[1]) if chosen[1:] and not are_sweeps else other)

    def _ask_to_remove(self, _: object) -> None:
        """The second half of a double click would remove the run that took the first one's place."""
        if time.monotonic() - self._removed_at > DOUBLE_CLICK_S:
            self._removed_at = time.monotonic()
            self._removed.append(listed := self._runs.by_number[self._first.value])
            self._enqueue(partial(self._runs.remove, listed.number))

    def _bring_back(self) -> None:
        if self._removed:  # a second click may have been on its way
            self._runs.insert(self._removed.pop())

    def _take(self, uploaded: Uploaded) -> None:
        self._error.say(uploaded.problem)
        for file in [] if uploaded.problem else uploaded.files:
            self._enqueue(partial(self._read, uploaded, file))

    def _read(self, uploaded: Uploaded, file: Path) -> None:
        with uploaded.short_names():
            self._runs.add(api.load(file), file=file.name)

    def _write(self) -> None:
        self._error.say("")
        self._status.say(f"Saved {self._runs.by_number[self._first.value].run.save(new_path(self._name.value))}")


def _in_full(listed: Listed) -> str:
    """panel.css shows the first line as a title."""
    title, details = identity.label(listed.run)
    details += f" · loaded from {listed.file}" * bool(listed.file)
    return f"{listed.number}. {listed.run.headline}\n{title} · {details}"
