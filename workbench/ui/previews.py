"""A look at the inputs as they were read: the first texts or images, and clips to play."""

import base64
import io
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.data.chat import is_conversation, words_of
from workbench.data.tables import Table
from workbench.runtime.images import read_image
from workbench.ui.parts import offer, show, styled
from workbench.units import counted

MOST_TEXTS, MOST_IMAGES = 3, 8
THUMBNAIL = 128  # pixels, twice the size shown


def summary(inputs: list[Any], takes: str, files: list[Path], table: Table | None) -> str:
    of_words = "pair" if isinstance(inputs[0], tuple) else "conversation" if is_conversation(inputs[0]) else "text"
    noun = {"audio": "clip", "images": "image"}.get(takes, of_words)
    source = f" from {files[0].name}" if len(files) == 1 else ""
    labelled = ", with labels" if getattr(inputs, "labels", None) else ""
    return f"{counted(len(inputs), noun)}{source}{labelled}. {table.header_note if table else ''}".strip()


def preview(inputs: list[Any], takes: str) -> str:
    labels = getattr(inputs, "labels", None)
    if takes == "images":
        captions = labels or [path.name for path in inputs]
        return f'<div class="wb-thumbnails">{"".join(map(_figure, inputs[:MOST_IMAGES], captions))}</div>'
    if takes == "audio" and not labels:
        return ""
    rows = []
    for index, item in enumerate(inputs[:MOST_TEXTS]):
        texts = item if isinstance(item, tuple) else [_in_words(item)]
        cells = "".join(f"<td>{escape(text[:300])}</td>" for text in texts)
        label = f'<td class="wb-label">→ {escape(labels[index][:300])}</td>' if labels else ""
        rows.append(f"<tr>{cells}{label}</tr>")
    return f'<table class="wb-first-{takes}" aria-label="The first inputs">{"".join(rows)}</table>'


def _in_words(item: Any) -> str:
    return item.name if isinstance(item, Path) else words_of(item) if is_conversation(item) else item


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
