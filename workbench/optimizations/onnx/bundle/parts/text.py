"""From a text or a pair to the model's outputs."""

import numpy as np
from tokenizers import Encoding

from workbench.optimizations.onnx.bundle.parts.model import CONFIG
from workbench.optimizations.onnx.bundle.parts.tokens import encode, run_on_tokens


def run_on_text(given: str, prefix: str = CONFIG["prefix"]) -> tuple[Encoding, dict[str, np.ndarray]]:
    tokens = encode(given, prefix)
    return tokens, run_on_tokens(tokens.ids, tokens.type_ids)


def remarks(tokens: Encoding) -> dict[str, int | str]:
    """On how the input was read."""
    found: dict[str, int | str] = {"truncated_to": len(tokens.ids)} if tokens.overflowing else {}
    if CONFIG["pairs"] == "often":
        found["read_as"] = "a pair" if tokens.n_sequences > 1 else "one text"
    return found
