"""Prints the text of each recording, its language, and its segments with their times in seconds, as a line of JSON.

python run.py [--language NAME] [--prompt "NAMES, TERMS"] FILE...
"""

import argparse
from dataclasses import replace
from typing import Any

from workbench.data.long_form import Config, ExportedDecoder, cut_off_note, language_of, prompt_ids, transcribe
from workbench.optimizations.onnx.bundle.parts.model import CONFIG, TOKENIZER, print_answers, run


def search(return_timestamps: bool = True, **inputs: Any) -> tuple[Any, Any]:
    outputs = run(**inputs, logits_processor=return_timestamps)
    return outputs["sequences"], outputs["sequence_scores"]


def answer(audio: Any, language: str | None = None, prompt: str | None = None) -> dict[str, Any]:
    """`audio` is a file of any length, or an array of samples at 16 kHz."""
    config = Config(**CONFIG["long_form"])
    language = language and CONFIG["language_codes"].get(language.lower(), language.lower())
    if language and language not in CONFIG["languages"]:
        raise ValueError(f"The model knows no language {language!r}. It knows: {' '.join(CONFIG['languages'])}.")
    if language:
        config = replace(config, start=CONFIG["languages"][language])
    if prompt is not None:
        config = replace(config, prompt_ids=prompt_ids(prompt, TOKENIZER, config.positions))
    decoder = ExportedDecoder(audio, config, search, TOKENIZER.decode)
    windows = list(transcribe(decoder, config))
    spans = [span for window in windows for span in window.spans]
    segments = [{"start": s.start, "end": s.end, "text": TOKENIZER.decode(s.tokens).strip()} for s in spans]
    text = TOKENIZER.decode([token for span in spans for token in span.tokens]).strip()
    found = {"text": text, "language": language_of(windows, config), "segments": [s for s in segments if s["text"]]}
    note = " ".join(filter(None, [*decoder.notes, cut_off_note(windows)]))
    return found | ({"note": note} if note else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Transcribe recordings of any length.")
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--language", metavar="NAME", help="such as fr or French")
    parser.add_argument("--prompt", metavar="TEXT", help="names and terms, as they should be spelled")
    arguments = parser.parse_intermixed_args()
    print_answers(lambda file: answer(file, arguments.language, arguments.prompt), arguments.files)
