"""Prints each text's entities, with their places in characters, as a line of JSON.

python run.py TEXT...
"""

import sys
from typing import Any

import numpy as np

from workbench.optimizations.onnx.bundle.parts.model import CONFIG, print_answers
from workbench.optimizations.onnx.bundle.parts.softmax import softmax
from workbench.optimizations.onnx.bundle.parts.text import remarks, run_on_text


def answer(given: str) -> dict[str, Any]:
    """Neighbouring tokens of one kind are joined, unless the second is tagged as a beginning."""
    tokens, outputs = run_on_text(given)
    groups, kind = list[dict[str, Any]](), ""
    for scores, (start, end), is_special in zip(
        softmax(outputs["logits"]), tokens.offsets, tokens.special_tokens_mask, strict=True
    ):
        if is_special:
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
    return {"entities": entities, **remarks(tokens)}


if __name__ == "__main__":
    print_answers(answer, sys.argv[1:])
