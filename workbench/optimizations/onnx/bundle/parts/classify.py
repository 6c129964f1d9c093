"""Prints each text's best label, and the scores of all, as a line of JSON.

python run.py TEXT...
python run.py '["FIRST", "SECOND"]'...    for pairs
"""

import sys
from typing import Any

import numpy as np

from workbench.optimizations.onnx.bundle.parts.model import CONFIG, print_answers
from workbench.optimizations.onnx.bundle.parts.softmax import softmax
from workbench.optimizations.onnx.bundle.parts.text import run_on_text, truncation


def answer(given: str) -> dict[str, Any]:
    tokens, outputs = run_on_text(given)
    scores = outputs.get("scores", outputs["logits"])
    if CONFIG["activation"] == "softmax":
        scores = softmax(scores)
    elif CONFIG["activation"] == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    best, by_label = scores.argmax(), dict(zip(CONFIG["labels"], scores.tolist(), strict=True))
    return {"label": CONFIG["labels"][best], "score": scores[best].item(), "scores": by_label, **truncation(tokens)}


if __name__ == "__main__":
    print_answers(answer, sys.argv[1:])
