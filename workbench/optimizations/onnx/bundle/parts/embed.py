"""Prints the embedding of each text, as a line of JSON.

python run.py TEXT...
"""

import sys
from typing import Any

from workbench.optimizations.onnx.bundle.parts.model import print_answers
from workbench.optimizations.onnx.bundle.parts.text import run_on_text, truncation


def answer(given: str) -> dict[str, Any]:
    tokens, outputs = run_on_text(given)
    if "sentence_embedding" in outputs:
        return {"embedding": outputs["sentence_embedding"].tolist(), **truncation(tokens)}
    return {"tokens": tokens.tokens, "token_embeddings": outputs["last_hidden_state"].tolist(), **truncation(tokens)}


if __name__ == "__main__":
    print_answers(answer, sys.argv[1:])
