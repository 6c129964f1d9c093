"""The Runs tab: earlier runs and saved ones, any two of them overlaid, and saving one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import ipywidgets as widgets

from workbench.errors import BadArgument
from workbench.files import as_path
from workbench.report import figures, views
from workbench.report.api import Report
from workbench.ui.chart import Chart
from workbench.ui.parts import Text, guarded, offer, row, show, styled
from workbench.ui.upload import Upload, Uploaded
from workbench.ui.worker import Worker


class RunsTab(widgets.VBox):
    """Only `painter` draws, and adds a run."""

    def __init__(self, painter: Worker) -> None:
        self.reports: list[Report] = []
        self._painter = painter
        self._first = styled(widgets.Select(description="Run A", rows=5), "wb-field", "wb-wide")
        self._second = styled(widgets.Select(description="Run B, to overlay", rows=5), "wb-field", "wb-wide")
        self._upload = Upload(lambda _: None, self._take, label="Load JSON", accept=".json", multiple=True)
        self._name = styled(widgets.Text("run.html", description="Save run A as (.html or .json)"), "wb-field")
        self._save = widgets.Button(description="Save", icon="save")
        self._status, self._error, self._tables = Text("wb-status"), Text("wb-error"), widgets.HTML()
        self._chart = Chart("wb-overlay")
        files = styled(row(self._name, self._save, self._upload), "wb-bottom")
        self._lists = row(self._first, self._second)
        super().__init__([self._lists, files, self._status, self._error, self._chart, self._tables])
        styled(self, "wb-stack", "wb-tab")
        for field in (self._first, self._second):
            field.observe(lambda _: self._enqueue(self._draw), "value")
        self._save.on_click(lambda _: self._enqueue(self._write))
        self._draw()

    def add(self, report: Report) -> None:
        self.reports.append(report)
        names = [(_title(number, run), number) for number, run in enumerate(self.reports)][::-1]
        offer(self._first, names)
        offer(self._second, [("None", -1), *names])
        self._first.value = names[0][1]

    def _enqueue(self, job: Callable[[], None]) -> None:
        self._painter.submit(partial(guarded, job, self._error))

    def _draw(self) -> None:
        self._save.disabled = not self.reports
        show(self._lists, self.reports)
        self._status.say("" if self.reports else "Each comparison is listed here. Load saved runs to overlay them.")
        chosen = [self.reports[field.value] for field in (self._first, self._second) if field.value not in (None, -1)]
        self._chart.draw(figures.overlay_figure(*chosen) if chosen[1:] else None)
        self._tables.value = str(views.html().runs(chosen))

    def _take(self, uploaded: Uploaded) -> None:
        self._error.say(uploaded.problem)
        for file in [] if uploaded.problem else uploaded.files:
            self._enqueue(partial(self._read, uploaded, file))

    def _read(self, uploaded: Uploaded, file: Path) -> None:
        with uploaded.short_names():
            self.add(Report.load(file))

    def _write(self) -> None:
        self._error.say("")
        path = as_path(self._name.value.strip())
        if path.is_file():
            raise BadArgument(f"{path} is already there, and is left as it is. Choose another name.")
        self._status.say(f"Saved {self.reports[self._first.value].save(path).absolute()}")


def _title(number: int, report: Report) -> str:
    parts = (report.model.rpartition("/")[2], f"batch {report.inputs.batch_size}", report.dtype, report.hardware)
    when = report.created[:16].replace("T", " ") + ("" if report.complete else " · stopped")
    return f"{number + 1}. {' · '.join(parts)} · {when}"
