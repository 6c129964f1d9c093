"""The form's inputs: the built-in sample, typed lines or an upload, with a look at what was read."""

import base64
import io
import os
import threading
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.data.forms import MEDIA, PAIR_MARK, from_files, from_lines, likely_columns, table_among
from workbench.data.media_files import read_image
from workbench.data.readers import TABLE_SUFFIXES, read_columns, read_inputs
from workbench.data.samples import FOLDER
from workbench.errors import BadArgument, explain
from workbench.ui.parts import Text, offer, row, show, styled
from workbench.ui.picker import Picked
from workbench.ui.upload import Upload, Uploaded
from workbench.ui.worker import Worker

_HINTS = {
    "text": "Type one text on each line, or upload a text file, CSV, TSV or JSON Lines.",
    "pairs": f"Type one pair on each line, such as “Where is it?{PAIR_MARK}It is in Lisbon.”, or upload a table.",
    "audio": "Upload audio, or give the path of a file or a folder on each line.",
    "images": "Upload images, or give the path of an image or a folder on each line.",
    "tensors": "This model takes tensors. Pass them to wb.compare() in a cell.",
}
MOST_TEXTS, MOST_IMAGES = 3, 8
THUMBNAIL = 128  # pixels, twice the size shown


class OwnInputs(widgets.VBox):
    """An upload takes the place of the typed lines until it is removed. Texts, audio and images each keep theirs."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change, self._takes = on_change, "text"
        self._uploads: dict[str, Uploaded] = {}
        self._reader = Worker()  # its own, so that a preview waits for no run, and a large file holds up no callback
        self._columns_for: tuple[Uploaded | None, str] | None = None
        self._proposing: threading.Thread | None = None  # the reader, while it fills in the columns
        self.source = widgets.Dropdown(options={"Built-in sample": False, "My own": True}, description="Inputs")
        self.typed = styled(widgets.Textarea(rows=3, description="Your inputs"), "wb-field", "wb-wide")
        self.upload, self.clips, self.summary = Upload(self._keep, self._changed), Clips(), Text("wb-summary")
        self.remove = widgets.Button(description="Remove", tooltip="Remove the upload, and use the typed inputs")
        self.columns = {
            role: styled(widgets.Dropdown(description=f"{role.title()} column"), "wb-field")
            for role in ("text", "pair", "label")
        }
        self.preview = styled(widgets.HTML(), "wb-preview")
        self._top = styled(row(self.typed, self.summary, self.upload, self.remove), "wb-bottom")
        self._choices = row(*self.columns.values())
        super().__init__([self._top, self._choices, self.preview, self.clips])
        styled(self, "wb-stack", "wb-own")
        self.remove.on_click(lambda _: self._keep(None))
        self.typed.observe(lambda _: on_change(), "value")
        for field in (self.source, *self.columns.values()):
            field.observe(self._changed, "value")
        self._lay_out(None)

    def adapt(self, model: Picked) -> None:
        self._takes = model.task.takes
        self._reader.submit(self._refresh)

    def use_labels(self, used: bool) -> None:
        show(self.columns["label"], used)

    def state(self, labelled: bool) -> object:
        uploaded = self._uploads.get(self._kind)
        columns = [field.value for role, field in self.columns.items() if labelled or role != "label"]
        return self.source.value and ((uploaded, uploaded.complete, columns) if uploaded else self.typed.value)

    def inputs(self, labelled: bool = True) -> list[Any] | None:
        """None is the built-in sample."""
        self._reader.submit(lambda: None).result()  # an upload that is being read has no columns yet
        if not self.source.value:
            return None
        if uploaded := self._uploads.get(self._kind):
            return self._read(uploaded, labelled)
        if not (lines := [line.strip() for line in self.typed.value.split("\n") if line.strip()]):
            raise BadArgument(f"There are no inputs yet. {_HINTS[self._takes]}")
        return from_lines(lines, self._takes)

    @property
    def _kind(self) -> str:
        return "text" if self._takes == "pairs" else self._takes

    def _keep(self, uploaded: Uploaded | None) -> None:
        if uploaded:
            self._uploads[self._kind] = uploaded
        else:
            self._uploads.pop(self._kind, None)
        self._changed()

    def _changed(self, _: object = None) -> None:
        if threading.current_thread() is not self._proposing:
            self._on_change()
            self._reader.submit(self._refresh)

    def _refresh(self) -> None:
        uploaded = self._uploads.get(self._kind) if self.source.value else None
        self._lay_out(uploaded)
        shown, clips = "", []
        try:
            if uploaded and not uploaded.complete:
                self.summary.say("Uploading…", "muted")
            elif uploaded:
                self.summary.say("Reading…", "muted")
                self._propose_columns(uploaded)
                clips = inputs = self._read(uploaded)
                with uploaded.short_names():
                    shown = preview(inputs, self._takes)
                self.summary.say(f"✓ {summary(inputs, self._takes, uploaded.files)}")
            elif self._takes == "audio" and not self.source.value:
                clips = read_inputs(FOLDER)
        except Exception as error:
            clips = []
            self.summary.say(f"✗ {explain(error)}", "failed")
        self.preview.value = shown
        show(self.preview, shown)
        show(self._choices, uploaded and uploaded.complete and self.columns["text"].options)
        self.clips.offer(clips if self._takes == "audio" else [])

    def _lay_out(self, uploaded: Uploaded | None) -> None:
        takes, is_media = self._takes, self._takes in MEDIA
        self.typed.placeholder = _HINTS[takes]
        self.upload.label, self.upload.multiple = f"Upload {takes if is_media else 'a file'}", is_media
        self.upload.accept = ",".join(sorted(MEDIA.get(takes, {".txt"}) | TABLE_SUFFIXES))
        self.columns["text"].description = "File column" if is_media else "Text column"
        show(self.columns["pair"], not is_media)
        show(self, self.source.value or takes == "audio")
        show(self._top, self.source.value)
        show(self.typed, not uploaded)
        show(self.upload, takes != "tensors")
        show(self.remove, uploaded)
        if not uploaded:
            for part in (self.summary, self._choices, self.preview):
                show(part, False)

    def _propose_columns(self, uploaded: Uploaded) -> None:
        """Once for each upload and kind of input, so that a person's own choice stays."""
        if (uploaded, self._takes) == self._columns_for:
            return
        self._columns_for, self._proposing = (uploaded, self._takes), threading.current_thread()
        words: dict[str, float] = {}
        try:
            with uploaded.short_names():
                words = read_columns(table) if (table := table_among(uploaded.files)) else {}
        finally:
            names = [(name, name) for name in words]
            for (role, field), value in zip(
                self.columns.items(), (*likely_columns(words, self._takes), None), strict=True
            ):
                field.options = names if role == "text" else [("None", ""), *names]
                field.value = value or (None if role == "text" else "")
            self._proposing = None

    def _read(self, uploaded: Uploaded, labelled: bool = True) -> list[Any]:
        uploaded.check()
        with uploaded.short_names():
            text, pair, label = (field.value or None for field in self.columns.values())
            inputs = from_files(uploaded.files, self._takes, text, pair, label if labelled else None)
        if origin := getattr(inputs, "origin", None):  # the Code tab names the person's file, not our copy of it
            origin["path"] = os.path.basename(origin["path"])  # noqa: PTH119
        return inputs


def summary(inputs: list[Any], takes: str, files: list[Path]) -> str:
    noun = {"audio": "clip", "images": "image"}.get(takes, "pair" if isinstance(inputs[0], tuple) else "text")
    source = f" from {files[0].name}" if len(files) == 1 else ""
    labelled = ", with labels" if getattr(inputs, "labels", None) else ""
    return f"{len(inputs):,} {noun}{'s' * (len(inputs) > 1)}{source}{labelled}"


def preview(inputs: list[Any], takes: str) -> str:
    labels = getattr(inputs, "labels", None)
    if takes == "images":
        captions = labels or [path.name for path in inputs]
        return f'<div class="wb-thumbnails">{"".join(map(_figure, inputs[:MOST_IMAGES], captions))}</div>'
    if takes == "audio" and not labels:
        return ""
    rows = []
    for index, item in enumerate(inputs[:MOST_TEXTS]):
        texts = item if isinstance(item, tuple) else [item.name if isinstance(item, Path) else item]
        cells = "".join(f"<td>{escape(text[:300])}</td>" for text in texts)
        label = f'<td class="wb-label">→ {escape(labels[index][:300])}</td>' if labels else ""
        rows.append(f"<tr>{cells}{label}</tr>")
    return f'<table class="wb-first-{takes}" aria-label="The first inputs">{"".join(rows)}</table>'


def _figure(path: Path, caption: str) -> str:
    image, saved = read_image(path, path.name), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(saved, "JPEG")
    source = f"data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt="{escape(path.name)}"><figcaption>{escape(caption)}</figcaption></figure>'


class Clips(widgets.Box):
    def __init__(self) -> None:
        self._choice = styled(widgets.Dropdown(description="Listen to"), "wb-field")
        self._player = widgets.Audio(autoplay=False, loop=False)
        super().__init__([self._choice, self._player])
        styled(self, "wb-row", "wb-bottom", "wb-clips")
        self._choice.observe(self._play, "value")
        self.offer([])

    def offer(self, clips: list[Path]) -> None:
        offer(self._choice, [(clip.name, clip) for clip in dict.fromkeys(clips)])
        show(self, clips)

    def _play(self, _: object) -> None:
        if clip := self._choice.value:
            self._player.format, self._player.value = clip.suffix[1:].lower(), clip.read_bytes()
