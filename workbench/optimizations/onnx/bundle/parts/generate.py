"""Prints what the model writes for each text, as a line of JSON. The whole search is inside the model.

python run.py TEXT...
"""

import re
from typing import Any

from workbench.optimizations.onnx.bundle.parts.model import CONFIG, TOKENIZER
from workbench.optimizations.onnx.bundle.parts.text import remarks, run_on_text


def in_words(new: list[int]) -> dict[str, Any]:
    end = next((place for place, token in enumerate(new) if token in CONFIG["end_tokens"]), len(new))
    reached_limit = end >= len(new) - CONFIG["forces_end"]
    return {"text": TOKENIZER.decode(new[:end]), **({"cut_off": True} if reached_limit else {})}


def answer(given: str) -> dict[str, Any]:
    if re.match(r'\s*\[\s*{\s*"(role|content)"\s*:', given):
        raise ValueError("This takes one plain text, not a list of messages. Give the user's words alone.")
    tokens, outputs = run_on_text(given)
    prompt = len(tokens.ids) if CONFIG["continues_prompt"] else 1
    best, *others = map(in_words, outputs["sequences"][:, prompt:].tolist())
    return {**best, **({"others": others} if others else {}), **remarks(tokens)}
