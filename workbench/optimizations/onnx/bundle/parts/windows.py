"""For answers that are spans of a text: a long text is read in overlapping windows, and spans are whole words."""

import re
import unicodedata
from collections.abc import Iterator

import numpy as np
from tokenizers import Encoding

from workbench.optimizations.onnx.bundle.parts.model import CONFIG
from workbench.optimizations.onnx.bundle.parts.tokens import run_on_tokens


def windows(tokens: Encoding, sequence: int) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
    """For each window over one text of the input: the places of its tokens, and the model's outputs at them."""
    places = [place for place, own in enumerate(tokens.sequence_ids) if own == sequence]
    if not places:
        return
    ids, types = tokens.ids, tokens.type_ids
    before, after = range(places[0]), range(places[-1] + 1, len(ids))
    room = (CONFIG["window"] or len(ids)) - len(before) - len(after)
    if room < min(len(places), (CONFIG["window"] or 0) // 4):
        raise ValueError(f"The question leaves too few of the model's {CONFIG['window']} tokens for the passage.")
    overlap = room // 4  # as `stride` in transformers' pipelines
    for start in range(0, max(1, len(places) - overlap), room - overlap):
        taken = [*before, *(own := places[start : start + room]), *after]
        outputs = run_on_tokens([ids[place] for place in taken], [types[place] for place in taken])
        yield own, {name: value[len(before) : len(before) + len(own)] for name, value in outputs.items()}


def is_inside_word(text: str, at: int) -> bool:
    """Never in Thai, Chinese and the other scripts in which no space marks the end of a name."""
    if not 0 < at < len(text) or re.search("[\u0e00-\u109f\u1780-\u17ff\u3040-\ud7af]", text[at - 1 : at + 1]):
        return False
    return all(unicodedata.category(letter)[0] in "LMN" for letter in text[at - 1 : at + 1])
