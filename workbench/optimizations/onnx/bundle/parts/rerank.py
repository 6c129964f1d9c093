"""Prints the score of each pair, or of each text, as a line of JSON.

python run.py "QUERY | PASSAGE"...
"""

from typing import Any

from workbench.optimizations.onnx.bundle.parts.scores import scores_in
from workbench.optimizations.onnx.bundle.parts.text import remarks, run_on_text


def answer(given: str) -> dict[str, Any]:
    tokens, outputs = run_on_text(given)
    return {"score": scores_in(outputs).item(), **remarks(tokens)}
