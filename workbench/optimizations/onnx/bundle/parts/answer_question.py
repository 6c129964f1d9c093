"""Prints the span of each passage that answers its question, as a line of JSON.

python run.py "QUESTION | PASSAGE"...
"""

from typing import Any

import numpy as np

from workbench.optimizations.onnx.bundle.parts.softmax import softmax
from workbench.optimizations.onnx.bundle.parts.tokens import encode, split_pair
from workbench.optimizations.onnx.bundle.parts.windows import is_inside_word, windows


def answer(given: str) -> dict[str, Any]:
    """Windows are ranked by their logits, since a softmax would make one with no answer look sure of a span too."""
    tokens, passage, spans = encode(given), split_pair(given)[1], []
    for places, outputs in windows(tokens, 1):
        starts, ends = outputs["start_logits"], outputs["end_logits"]
        scores = np.triu(np.outer(softmax(starts), softmax(ends)))
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        spans.append((starts[first] + ends[last], scores.max().item(), places[first], places[last]))
    if not spans:
        raise ValueError("The passage is empty.")
    _, score, opening, closing = max(spans)
    start, end = tokens.offsets[opening][0], tokens.offsets[closing][1]
    while is_inside_word(passage, start):
        start -= 1
    while is_inside_word(passage, end):
        end += 1
    return {"answer": passage[start:end], "start": start, "end": end, "score": score}
