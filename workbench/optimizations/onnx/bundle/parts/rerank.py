"""Prints the score of each pair, as a line of JSON.

python run.py "QUERY | PASSAGE"...
"""

import sys
from typing import Any

from workbench.optimizations.onnx.bundle.parts.model import print_answers
from workbench.optimizations.onnx.bundle.parts.text import run_on_text, truncation


def answer(given: str) -> dict[str, Any]:
    tokens, outputs = run_on_text(given)
    return {"score": outputs.get("scores", outputs["logits"]).item(), **truncation(tokens)}


if __name__ == "__main__":
    print_answers(answer, sys.argv[1:])
