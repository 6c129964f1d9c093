"""Prints the span of each passage that answers its question, as a line of JSON.

python run.py "QUESTION | PASSAGE"...
"""

import sys
from typing import Any

import numpy as np

from workbench.optimizations.onnx.bundle.parts.model import print_answers
from workbench.optimizations.onnx.bundle.parts.softmax import softmax
from workbench.optimizations.onnx.bundle.parts.text import remarks, run_on_text, split_pair


def answer(given: str) -> dict[str, Any]:
    tokens, outputs = run_on_text(given)
    if not (places := [place for place, sequence in enumerate(tokens.sequence_ids) if sequence == 1]):
        raise ValueError("The passage is empty.")
    spans = np.triu(np.outer(softmax(outputs["start_logits"][places]), softmax(outputs["end_logits"][places])))
    first, last = np.unravel_index(spans.argmax(), spans.shape)
    start, end = tokens.offsets[places[first]][0], tokens.offsets[places[last]][1]
    found = {"answer": split_pair(given)[1][start:end], "start": start, "end": end, "score": spans.max().item()}
    return found | remarks(tokens)


if __name__ == "__main__":
    print_answers(answer, sys.argv[1:])
