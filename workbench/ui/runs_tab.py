"""The Runs tab: earlier runs and saved ones, each in full, any two of them overlaid, and saving one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import ipywidgets as widgets

from workbench.report import api, identity, sections
from workbench.report.api import Capacity, Curves, Report
from workbench.ui.parts import Text, guarded, offer, row, show, styled
from workbench.ui.results import Results, Sections, SweepResults
from workbench.ui.saving import new_path
from workbench.ui.upload import Upload, Uploaded
from workbench.ui.worker import Worker


class RunsTab(widgets.VBox):
    """Only `painter` draws, and adds a run. Nothing is drawn while another tab is open."""

    def __init__(self, painter: Worker) -> None:
        self.runs: list[Report | Curves | Capacity] = []
        self._painter, self._is_open = painter, False
        self._first = styled(widgets.RadioButtons(description="Run A"), "wb-field", "wb-wide", "wb-runs")
        self._second = styled(widgets.Dropdown(description="Run B, to overlay"), "wb-field", "wb-wide")
        self._upload = Upload(lambda _: None, self._take, label="Load JSON", accept=".json", multiple=True)
        self._name = styled(widgets.Text("run.html", description="Save run A as (.html or .json)"), "wb-field")
        self._save = widgets.Button(description="Save", icon="save")
        self._status, self._error = Text("wb-status"), Text("wb-error")
        self._report, self._curves, self._overlay = Results(painter), SweepResults(painter), Sections()
        files = styled(row(self._name, self._save, self._upload), "wb-bottom")
        shown = widgets.VBox([self._report, self._curves, self._overlay])
        super().__init__([self._first, self._second, files, self._status, self._error, shown])
        styled(self, "wb-stack", "wb-tab", "wb-runs-tab")
        for field in (self._first, self._second):
            field.observe(lambda _: self._enqueue(self._draw), "value")
        self._name.observe(lambda _: self._error.say(""), "value")
        self._save.on_click(lambda _: self._enqueue(self._write))
        self._draw()

    def add(self, run: Report | Curves | Capacity, file: str = "") -> None:
        self.runs.append(run)
        number, (title, details) = len(self.runs), identity.label(run)
        first = f"{number}. {title}\n{details}{f' · loaded from {file}' * bool(file)}", number - 1
        second = f"{number}. {title.partition(' · ')[0]} · {identity.when(run)}", number - 1
        offer(self._first, [first, *self._first.options])
        offer(self._second, [("None", -1), second, *self._second.options[1:]])
        self._first.value = number - 1

    def set_open(self, is_open: bool) -> None:
        if is_open != self._is_open:
            self._is_open = is_open
            self._enqueue(self._draw)

    def _enqueue(self, job: Callable[[], None]) -> None:
        self._painter.submit(partial(guarded, job, self._error.say))

    def _draw(self) -> None:
        self._save.disabled = not self.runs
        show(self._first, self.runs)
        show(self._second, self.runs[1:])
        self._status.say("" if self.runs else "Each run is listed here. Load saved ones to see and overlay them.")
        numbers = dict.fromkeys(field.value for field in (self._first, self._second) if field.value not in (None, -1))
        chosen = [self.runs[number] for number in numbers if self._is_open]
        alone = chosen[0] if len(chosen) == 1 else None
        self._report.draw(alone if isinstance(alone, Report) else None)
        self._curves.draw(alone if isinstance(alone, Curves) else None)
        load = sections.capacity(alone) if isinstance(alone, Capacity) else []
        self._overlay.draw(sections.overlay(*chosen) if chosen[1:] else load)

    def _take(self, uploaded: Uploaded) -> None:
        self._error.say(uploaded.problem)
        for file in [] if uploaded.problem else uploaded.files:
            self._enqueue(partial(self._read, uploaded, file))

    def _read(self, uploaded: Uploaded, file: Path) -> None:
        with uploaded.short_names():
            self.add(api.load(file), file.name)

    def _write(self) -> None:
        self._error.say("")
        self._status.say(f"Saved {self.runs[self._first.value].save(new_path(self._name.value))}")
