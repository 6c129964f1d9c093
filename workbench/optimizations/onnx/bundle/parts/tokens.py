"""From a text or a pair to its tokens, and from tokens to the model's outputs."""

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


def encode(given: str, prefix: str = CONFIG["prefix"]) -> Encoding:
    first, *second = split_pair(given.encode().decode())  # bytes that were no UTF-8 raise here
    text = prefix + (first.strip() if CONFIG["strips"] else first) + CONFIG["suffix"]
    tokens = TOKENIZER.encode(text, second[0] if second else None, add_special_tokens=CONFIG["add_special_tokens"])
    if not tokens.ids:
        raise ValueError("This input gives the model no token.")
    return tokens


def run_on_tokens(ids: list[int], types: list[int]) -> dict[str, np.ndarray]:
    types = [kind * CONFIG["token_types"] for kind in types]
    return run(input_ids=[ids], attention_mask=[[1] * len(ids)], token_type_ids=[types])
