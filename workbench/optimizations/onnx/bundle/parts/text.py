"""From a text or a pair to the model's outputs."""

import json
import re

import numpy as np
from tokenizers import Encoding

from workbench.optimizations.onnx.bundle.parts.model import CONFIG, TOKENIZER, run


def split_pair(given: str) -> list[str]:
    """A pair is `first | second`, or in JSON `["first", "second"]`."""
    if CONFIG["pairs"] != "never" and re.fullmatch(r'\[\s*"([^"\\]|\\.)*"\s*,\s*"([^"\\]|\\.)*"\s*\]', given):
        return json.loads(given, strict=False)
    if CONFIG["pairs"] == "always" and " | " not in given:
        raise ValueError("This model takes a pair. Put ' | ' between the two texts.")
    return given.split(" | ", 1) if CONFIG["pairs"] in ("always", "often") else [given]


def run_on_text(given: str, prefix: str = CONFIG["prefix"]) -> tuple[Encoding, dict[str, np.ndarray]]:
    first, *second = split_pair(given.encode().decode())  # bytes that were no UTF-8 raise here
    text = prefix + (first.strip() if CONFIG["strips"] else first) + CONFIG["suffix"]
    tokens = TOKENIZER.encode(text, second[0] if second else None, add_special_tokens=CONFIG["add_special_tokens"])
    if not tokens.ids:
        raise ValueError("This input gives the model no token.")
    types = [kind * CONFIG["token_types"] for kind in tokens.type_ids]
    return tokens, run(input_ids=[tokens.ids], attention_mask=[tokens.attention_mask], token_type_ids=[types])


def remarks(tokens: Encoding) -> dict[str, int | str]:
    """On how the input was read."""
    found: dict[str, int | str] = {"truncated_to": len(tokens.ids)} if tokens.overflowing else {}
    return found | (
        {"read_as": "a pair" if tokens.n_sequences > 1 else "one text"} if CONFIG["pairs"] == "often" else {}
    )
