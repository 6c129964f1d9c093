"""Real checkpoints in float32: the exported file's tokens against generate()'s, over many settings."""

import argparse
import tempfile
from pathlib import Path

import torch
from common import announce

import workbench as wb
from workbench.data.inputs import prepare
from workbench.data.samples import FOLDER
from workbench.measure.environment import exclusive
from workbench.measure.parity.tokens import TokenChecker
from workbench.models.generation import decoding_of
from workbench.models.loading import Subject

MODELS = {  # with the prefix of each text
    "openai/whisper-tiny": None,
    "google-t5/t5-small": "translate English to German: ",
    "google/flan-t5-small": "Summarize: ",
    "distilbert/distilgpt2": "",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "",
    "facebook/bart-large-cnn": "",
}


def settings_by_file(full_stop: int, ends: list[int]) -> list[tuple[dict, list[dict]]]:
    """What is baked into each of three files, and the calls made on it."""
    beams = [{"num_beams": count, "length_penalty": float(count % 3)} for count in range(1, 9)]
    several = {"num_beams": 4, "num_return_sequences": 3}
    return [
        ({"early_stopping": False}, [*beams, {**several, "repetition_penalty": 1.3}]),
        ({"early_stopping": True, "eos_token_id": [*ends, full_stop]}, [{"num_beams": 1}, several]),
        ({"early_stopping": "never"}, [{"num_beams": 4, "length_penalty": 2.0}]),
    ]


def check(subject: Subject, inputs: list, length: int) -> None:
    workload, plain = prepare(subject, inputs, len(inputs), None), decoding_of(subject.model)
    workload.batches = [plain.prompted(subject.model, batch) for batch in workload.batches]
    full_stop = subject.tokenizer.encode("end.", add_special_tokens=False)[-1]
    same = total = 0
    for baked, calls in settings_by_file(full_stop, plain.end_tokens):
        baked["max_new_tokens"] = length
        with tempfile.TemporaryDirectory() as folder:
            runner = wb.onnx.load(wb.onnx.export(subject, Path(folder, "model.onnx"), generate=baked), "cpu")
        for call in calls:
            decoding = decoding_of(subject.model, baked | call)
            checker = TokenChecker(subject, workload, lambda b, d=decoding: d.generate(subject.model, b), decoding)
            for pair in checker.check(lambda b, r=runner, c=call: r.generate(**b, **c)).parity.texts:
                same, total = same + pair.same, total + 1
                if not pair.same:
                    print(f"  {baked | call}: {pair.explanation}")
    print(f"{subject.name}: same tokens on {same} of {total} sequences", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=Path, default=FOLDER, help="a folder of audio; its first 2 files are used")
    parser.add_argument("--texts", type=Path, default=FOLDER / "texts.txt", help="its first 2 lines are used")
    parser.add_argument("--only", choices=MODELS)
    arguments = parser.parse_args()
    announce(torch.device("cpu"))
    with exclusive(torch.device("cpu")):
        for name in [arguments.only] if arguments.only else MODELS:
            given = wb.read_inputs(arguments.clips if MODELS[name] is None else arguments.texts)[:2]
            inputs = given if MODELS[name] is None else [MODELS[name] + text for text in given]
            check(wb.load(name, device="cpu"), inputs, 64 if "bart" in name else 24)  # past BART's min_length of 56
