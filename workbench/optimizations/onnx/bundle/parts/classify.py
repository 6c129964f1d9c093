"""Prints each text's best label, and the scores of all, as a line of JSON.

python run.py TEXT...
python run.py '["FIRST", "SECOND"]'...    for pairs
"""

from typing import Any

from workbench.optimizations.onnx.bundle.parts.model import CONFIG
from workbench.optimizations.onnx.bundle.parts.scores import scores_in
from workbench.optimizations.onnx.bundle.parts.text import remarks, run_on_text


def answer(given: str) -> dict[str, Any]:
    tokens, outputs = run_on_text(given)
    scores = scores_in(outputs)
    best, by_label = scores.argmax(), dict(zip(CONFIG["labels"], scores.tolist(), strict=True))
    return {"label": CONFIG["labels"][best], "score": scores[best].item(), "scores": by_label, **remarks(tokens)}
