"""Prints the five likeliest tokens for each mask in each text, as a line of JSON.

python run.py TEXT...
"""

from typing import Any

import numpy as np

from workbench.optimizations.onnx.bundle.parts.model import CONFIG, TOKENIZER
from workbench.optimizations.onnx.bundle.parts.softmax import softmax
from workbench.optimizations.onnx.bundle.parts.text import remarks, run_on_text


def answer(given: str) -> dict[str, Any]:
    tokens, outputs = run_on_text(given)
    is_mask = np.array(tokens.ids) == TOKENIZER.token_to_id(CONFIG["mask_token"])
    if not is_mask.any():
        raise ValueError(f"The model sees no {CONFIG['mask_token']} in this text.")
    if is_mask.sum() < given.count(CONFIG["mask_token"]):
        raise ValueError(f"A mask lies past the model's {len(tokens.ids)} tokens. Give the text in shorter parts.")
    masks = [
        [{"token": TOKENIZER.decode([token]), "score": scores[token].item()} for token in (-scores).argsort()[:5]]
        for scores in softmax(outputs["logits"][is_mask])
    ]
    return {"masks": masks, **remarks(tokens)}
