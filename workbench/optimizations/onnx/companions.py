"""What a caller in another language needs beside a generator's file."""

import base64
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from workbench.models.bans import token_bytes

SUFFIXES = (".tokens.json", ".example.json")


def write_tokens(path: Path, tokenizer: Any, vocabulary: int) -> None:
    """For each id, its bytes in base64, or null; and the names of the special tokens."""
    spelled = [(text and base64.b64encode(text).decode()) or None for text in token_bytes(tokenizer, vocabulary)]
    special = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items()}
    _write(path.with_suffix(SUFFIXES[0]), {"bytes_base64": spelled, "special": special})


def write_example(path: Path, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
    """One call: each tensor with its type, its shape, and its values in row order."""

    def plain(tensors: dict[str, Tensor]) -> dict[str, Any]:
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        return {  # by way of str, which gives the shortest decimal that is the same float32
            name: {"type": str(a.dtype), "shape": a.shape, "data": [json.loads(str(value)) for value in a.ravel()]}
            for name, a in arrays.items()
        }

    _write(path.with_suffix(SUFFIXES[1]), {"inputs": plain(inputs), "outputs": plain(outputs)})


def _write(path: Path, data: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format": 1, **data}, separators=(",", ":")), encoding="utf-8")
