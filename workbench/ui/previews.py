"""The first few inputs as HTML, so that a person sees what was read before a run."""

import base64
import io
from html import escape
from pathlib import Path
from typing import Any

from workbench.models.media_files import read_image

MOST_TEXTS, MOST_IMAGES = 3, 8
THUMBNAIL = 128  # pixels, twice the size shown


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
