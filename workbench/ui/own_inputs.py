"""The form's inputs: the built-in sample, typed lines or an upload, checked against the model as they are read."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.data import forms
from workbench.data.forms import MEDIA, PAIR_MARK, Choice
from workbench.data.readers import Inputs, read_inputs
from workbench.data.samples import FOLDER
from workbench.data.tables import TABLE_SUFFIXES, Table
from workbench.data.text_files import lines_of
from workbench.errors import BadArgument, explain
from workbench.runs.snippets import can_spell
from workbench.tasks import Task
from workbench.ui.columns import Choices, Columns
from workbench.ui.parts import Text, row, show, styled
from workbench.ui.picked import Picked
from workbench.ui.previews import Clips, preview, summary
from workbench.ui.upload import Upload, Uploaded
from workbench.ui.worker import Worker

_HINTS = {
    "text": "Type one text on each line, or upload a text file or a table: CSV, Excel, Parquet or JSON.",
    "pairs": f"Type one pair on each line, such as “Where is it?{PAIR_MARK}It is in Lisbon.”, or upload a table.",
    "audio": "Upload audio, or give the path of a file or a folder on each line.",
    "images": "Upload images, or give the path of an image or a folder on each line.",
    "tensors": "This model takes tensors. Pass them to wb.compare() in a cell.",
}


class OwnInputs(widgets.VBox):
    """An upload takes the place of the typed lines until it is removed. Texts, audio and images each keep theirs."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change, self._task, self._labelled = on_change, Task("forward-pass", "text"), True
        self._model: Picked | None = None
        self._uploads: dict[str, Uploaded] = {}
        self._choices = defaultdict[str, Choices](Choices)  # like the uploads, for each kind of input
        self._checked: set[Path] = set()  # audio and images that have been opened
        self._reader = Worker()  # its own, so that a preview waits for no run, and a large file holds up no callback
        self.source = widgets.Dropdown(options={"Built-in sample": False, "My own": True}, description="Inputs")
        self.typed = styled(widgets.Textarea(rows=3, description="Your inputs"), "wb-field", "wb-wide")
        self.upload, self.clips, self.summary = Upload(self._keep, self._changed), Clips(), Text("wb-summary")
        self.remove = widgets.Button(description="Remove", tooltip="Remove the upload, and use the typed inputs")
        self.columns, self.preview = Columns(self._chosen), styled(widgets.HTML(), "wb-preview")
        self._top = styled(row(self.typed, self.summary, self.upload, self.remove), "wb-bottom")
        super().__init__([self._top, self.columns, self.preview, self.clips])
        styled(self, "wb-stack", "wb-own")
        self.remove.on_click(lambda _: self._keep(None))
        self.typed.observe(lambda _: on_change(), "value")
        self.source.observe(self._changed, "value")
        self._lay_out(None)

    def adapt(self, model: Picked) -> None:
        self._model, self._task = model, model.task
        self._reader.submit(self._refresh)

    def use_labels(self, used: bool) -> None:
        show(self.columns.fields["label"], used)
        if used != self._labelled:
            self._labelled = used
            self._reader.submit(self._refresh)

    def state(self, labelled: bool) -> object:
        uploaded = self._uploads.get(self._kind)
        fields = [field.value for name, field in self.columns.fields.items() if labelled or name != "label"]
        return self.source.value and ((uploaded, uploaded.complete, fields) if uploaded else self.typed.value)

    def inputs(self, labelled: bool = True) -> Inputs | None:
        """None is the built-in sample. Any others can be had again by the code that repeats a run."""
        return self._reader.submit(lambda: self._for_a_run(labelled) if self.source.value else None).result()

    @property
    def _takes(self) -> str:
        return self._task.takes

    @property
    def _kind(self) -> str:
        return "text" if self._takes == "pairs" else self._takes

    def _keep(self, uploaded: Uploaded | None) -> None:
        if uploaded:
            self._uploads[self._kind] = uploaded
        else:
            self._uploads.pop(self._kind, None)
        self._changed()

    def _chosen(self, name: str, value: Any) -> None:
        self._choices[self._kind].choose(name, value, self._task)
        self._changed()

    def _changed(self, _: object = None) -> None:
        self._on_change()
        self._reader.submit(self._refresh)

    def _for_a_run(self, labelled: bool) -> Inputs:
        uploaded, lines = self._uploads.get(self._kind), lines_of(self.typed.value)
        if not (uploaded or lines):
            raise BadArgument(f"There are no inputs yet. {_HINTS[self._takes]}")
        inputs, table, choice = (
            self._read(uploaded, labelled) if uploaded else (forms.from_lines(lines, self._takes), None, Choice())
        )
        source = "" if not uploaded else table.name if table else uploaded.name
        try:
            if uploaded:
                inputs = _kept(uploaded.files, self._takes, table, choice)
            if not can_spell(inputs):
                inputs = forms.kept_as_table(inputs, Path(source).stem or "typed")
        except OSError as error:
            inputs.origin = None
            inputs.notes = (f"The inputs could not be kept in {forms.KEPT}/ for the Code tab: {error.strerror}.",)
        inputs.source = source
        return inputs

    def _read(self, uploaded: Uploaded, labelled: bool) -> tuple[Inputs, Table | None, Choice]:
        """Raises at whatever would stop a run of this model on them."""
        uploaded.check()
        table, choice, takes, choices = None, Choice(), self._takes, self._choices[self._kind]
        with uploaded.short_names():
            try:
                path = forms.table_among(uploaded.files, takes)
                table = choices.read(path) if path else None
            finally:
                show(self.columns, table and (table.top or table.columns))
            if table:
                choice = choices.over(self._likely(table), self._task)
                self.columns.offer(table, choice, takes)
                choice = choice if labelled else replace(choice, label=None)
            inputs = forms.from_files(uploaded.files, takes, table, choice)
            for file in inputs if takes in MEDIA else ():
                if file not in self._checked:
                    forms.check_file(file, takes)
                    self._checked.add(file)
            if self._model:
                self._model.check(inputs)
        return inputs, table, choice

    def _likely(self, table: Table) -> Choice:
        """Labels are proposed unless the model has no use for any."""
        likely = forms.likely_columns(table, self._task, self._model.classes) if self._model else Choice()
        return likely if self._model and self._model.scores_labels else replace(likely, label=None)

    def _refresh(self) -> None:
        uploaded = self._uploads.get(self._kind) if self.source.value else None
        self._lay_out(uploaded)
        shown, clips = "", list[Any]()
        try:
            if uploaded and not uploaded.complete:
                self.summary.say("Uploading…", "muted")
            elif uploaded:
                self.summary.say("Reading…", "muted")
                inputs, table, _ = self._read(uploaded, self._labelled)
                shown, clips = preview(inputs, self._takes), inputs
                self.summary.say(f"✓ {summary(inputs, self._takes, uploaded.files, table)}")
            elif self._takes == "audio" and not self.source.value:
                clips = read_inputs(FOLDER)
        except Exception as error:
            self.summary.say(f"✗ {explain(error)}", "failed")
        self.preview.value = shown
        show(self.preview, shown)
        self.clips.offer(clips if self._takes == "audio" else [])
        self._on_change()  # for what was proposed

    def _lay_out(self, uploaded: Uploaded | None) -> None:
        takes, is_media = self._takes, self._takes in MEDIA
        self.typed.placeholder = _HINTS[takes]
        self.upload.label, self.upload.multiple = f"Upload {takes if is_media else 'a file'}", is_media
        self.upload.accept = ",".join(sorted({*MEDIA.get(takes, {".txt"}), *TABLE_SUFFIXES, ".gz"}))
        show(self, self.source.value or takes == "audio")
        show(self._top, self.source.value)
        show(self.typed, not uploaded)
        show(self.upload, takes != "tensors")
        show(self.remove, uploaded)
        if not (uploaded and uploaded.complete):
            for part in (self.summary, self.columns, self.preview):
                show(part, False)


def _kept(files: list[Path], takes: str, table: Table | None, choice: Choice) -> Inputs:
    """From copies that outlast the kernel, with the arguments of `read_inputs` where those give the same."""
    copies = forms.keep(files)
    inputs = forms.from_files(copies, takes, table, choice)
    if table and (takes not in MEDIA or len(copies) == 1):  # else its paths were matched to the uploads by name
        origin = {"path": str(copies[0]), **asdict(choice), "sheet": table.sheet if table.sheets[1:] else None}
        if table.top and table.header != next(iter(table.top)):
            origin["header"] = table.header or False
        inputs.origin = origin
    return inputs
