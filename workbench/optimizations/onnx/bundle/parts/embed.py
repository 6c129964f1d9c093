"""Prints the embedding of each text, as a line of JSON.

python run.py [--prompt-name NAME] TEXT...
"""

import sys
from typing import Any

from workbench.optimizations.onnx.bundle.parts.model import CONFIG, print_answers
from workbench.optimizations.onnx.bundle.parts.text import remarks, run_on_text


def answer(given: str, prompt_name: str | None = None) -> dict[str, Any]:
    """A model for search may have a prompt for queries, and another for documents."""
    if prompt_name is not None and prompt_name not in CONFIG["prompts"]:
        raise ValueError(f"There is no prompt {prompt_name!r}. There are: {', '.join(CONFIG['prompts']) or 'none'}.")
    tokens, outputs = run_on_text(given, CONFIG["prompts"].get(prompt_name, CONFIG["prefix"]))
    if "sentence_embedding" in outputs:
        return {"embedding": outputs["sentence_embedding"].tolist(), **remarks(tokens)}
    return {"tokens": tokens.tokens, "token_embeddings": outputs["last_hidden_state"].tolist(), **remarks(tokens)}


if __name__ == "__main__":
    name, texts = None, sys.argv[1:]
    if texts[1:] and texts[0] == "--prompt-name":  # argparse would refuse a text that starts with a dash
        _, name, *texts = texts
    print_answers(lambda text: answer(text, name), texts)
