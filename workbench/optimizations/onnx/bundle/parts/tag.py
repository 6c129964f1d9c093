"""Prints each text's entities, with their places in characters, as a line of JSON.

python run.py TEXT...
"""

from typing import Any

import numpy as np

from workbench.optimizations.onnx.bundle.parts.model import CONFIG
from workbench.optimizations.onnx.bundle.parts.softmax import softmax
from workbench.optimizations.onnx.bundle.parts.tokens import encode
from workbench.optimizations.onnx.bundle.parts.windows import is_inside_word, windows


def answer(given: str) -> dict[str, Any]:
    """A word has its first token's tag. Neighbours of one kind are joined, unless the second is a beginning."""
    tokens, by_place = encode(given), dict[int, np.ndarray]()
    for places, outputs in windows(tokens, 0):
        half = sum(place in by_place for place in places) // 2  # each window keeps the nearer half of an overlap
        by_place.update(zip(places[half:], softmax(outputs["logits"][half:]), strict=True))
    groups, kind, offsets = list[dict[str, Any]](), "", tokens.offsets
    for place, scores in by_place.items():
        start, end = offsets[place]
        if groups and (start < groups[-1]["end"] or is_inside_word(given, start)):
            groups[-1]["end"] = end
            continue
        tag = CONFIG["labels"][scores.argmax()]
        last_kind, kind = kind, tag[2:] if tag.startswith(("B-", "I-")) else tag
        if kind != last_kind or tag.startswith("B-"):
            groups.append({"label": tag.split("-", 1)[-1], "start": start, "score": []})
        groups[-1]["end"] = end
        groups[-1]["score"].append(scores.max())
    entities = [
        {**group, "score": float(np.mean(group["score"])), "text": given[group["start"] : group["end"]]}
        for group in groups
        if group["label"] != "O"
    ]
    return {"entities": entities}
