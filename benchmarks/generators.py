"""The exported beam search beside generate() and, where it is installed, CTranslate2. 4 beams."""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from common import Times, announce, measure, ratio, target
from transformers import WhisperConfig, WhisperForConditionalGeneration

import workbench as wb
from workbench.data.inputs import prepare
from workbench.data.samples import FOLDER, random_inputs
from workbench.measure.environment import exclusive
from workbench.models.generation import Decoding, decoding_of
from workbench.models.generation.settings import prompt_length
from workbench.models.loading import Subject
from workbench.tasks import Batch

BASELINE, PEER = "generate()", "CTranslate2"
Search = Callable[[Batch], list[list[int]]]


def searches(subject: Subject, decoding: Decoding, folder: Path) -> dict[str, Search]:
    """Each gives a batch's generated tokens, without prompts, end tokens or padding."""
    precision = "fp16" if subject.dtype == torch.float16 else "fp32"
    runner = wb.onnx.load(
        wb.onnx.export(subject, folder / "model.onnx", precision, decoding.given), str(subject.device)
    )

    def bare(generate: Callable[[Batch], torch.Tensor], batch: Batch) -> list[list[int]]:
        rows = generate(batch)[:, prompt_length(subject.model, batch) :].tolist()
        return [list(itertools.takewhile(lambda token: token not in decoding.end_tokens, row)) for row in rows]

    found = {
        BASELINE: partial(bare, partial(decoding.generate, subject.model)),
        "onnx": partial(bare, lambda batch: runner.generate(**batch)),
    }
    if subject.device.type == "cpu" and find_spec("ctranslate2"):
        found[PEER] = ctranslate2_search(subject, decoding, folder)
    return found


def ctranslate2_search(subject: Subject, decoding: Decoding, folder: Path, precision: str = "float32") -> Search:
    import ctranslate2

    converted = ctranslate2.converters.TransformersConverter(subject.name).convert(str(folder / "ctranslate2"))
    options = {"compute_type": precision, "intra_threads": torch.get_num_threads()}
    beams = decoding.settings["num_beams"]
    if decoding.whisper:
        whisper = ctranslate2.models.Whisper(converted, **options)

        def transcribe(batch: Batch) -> list[list[int]]:
            features = ctranslate2.StorageView.from_array(batch["input_features"].numpy())
            results = whisper.generate(features, batch["decoder_input_ids"].tolist(), beam_size=beams)
            return [result.sequences_ids[0] for result in results]

        return transcribe
    translator, tokenizer = ctranslate2.Translator(converted, **options), subject.tokenizer

    def translate(batch: Batch) -> list[list[int]]:
        rows = [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(row) for row in rows],
            beam_size=beams,
            max_decoding_length=decoding.settings["max_new_tokens"],
        )
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    return translate


def run_case(title: str, subject: Subject, found: dict[str, Search], batches: list[Batch], budget_s: float) -> Times:
    calls = {name: lambda run=run: [row for batch in batches for row in run(batch)] for name, run in found.items()}
    tokens = {name: call() for name, call in calls.items()}
    expected = tokens.pop(BASELINE)
    same = [f"{name} {sum(map(list.__eq__, rows, expected))} of {len(rows)}" for name, rows in tokens.items()]
    return measure(f"{title}; same tokens: {', '.join(same)}", calls, subject.device, budget_s)


def on_cpu(name: str, inputs: list, generate: dict, targets: dict[int, float]) -> None:
    subject = wb.load(name, device="cpu")
    decoding = decoding_of(subject.model, {"num_beams": 4, **generate})
    inputs = list(itertools.islice(itertools.cycle(inputs), 8))
    with tempfile.TemporaryDirectory() as folder:
        found = searches(subject, decoding, Path(folder))
    for size, least in targets.items():
        workload = prepare(subject, inputs if size > 1 else inputs[:4], size, None)
        batches = [decoding.prompted(subject.model, batch) for batch in workload.batches]
        times = run_case(
            f"{name}, {len(workload.display_names)} inputs in batches of {size}", subject, found, batches, 40
        )
        target(times, "onnx", BASELINE, least)
        if PEER in times and decoding.whisper:
            target(times, "onnx", PEER, 1.0)
        elif PEER in times:
            print(f"  onnx against {PEER}: {ratio(times, 'onnx', PEER)[1]}")


def on_cuda() -> None:
    """whisper-base's shapes with random weights, which need no network and never end a sequence early."""
    torch.manual_seed(0)
    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = WhisperForConditionalGeneration(WhisperConfig(d_model=512, init_std=0.05, **sides)).eval()
    for dtype in ("float32", "float16"):
        subject = wb.load(model, device="cuda", dtype=dtype)
        decoding = decoding_of(subject.model, {"num_beams": 4, "max_new_tokens": 64})
        with tempfile.TemporaryDirectory() as folder:
            found = searches(subject, decoding, Path(folder))
        for size in (1, 8, 32):
            batch = prepare(subject, random_inputs(model, [0] * size), size, None).batches[0]
            title = f"whisper-base shapes, {dtype}, batch {size}"
            target(
                run_case(title, subject, found, [decoding.prompted(subject.model, batch)], 15), "onnx", BASELINE, 3.5
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", choices=("whisper", "t5"))
    parser.add_argument("--clips", type=Path, default=FOLDER, help="a folder of audio; repeated to make 8 clips")
    parser.add_argument("--texts", type=Path, default=FOLDER / "texts.txt", help="its first 8 lines are translated")
    arguments = parser.parse_args()
    announce(torch.device(arguments.device))
    with exclusive(torch.device(arguments.device)):
        if arguments.device == "cuda":
            on_cuda()
        if arguments.device == "cpu" and arguments.only != "t5":
            on_cpu("openai/whisper-tiny", wb.read_inputs(arguments.clips), {}, {1: 3.0, 8: 4.5})
        if arguments.device == "cpu" and arguments.only != "whisper":
            texts = [f"translate English to German: {text}" for text in wb.read_inputs(arguments.texts)]
            on_cpu("google-t5/t5-small", texts, {"max_new_tokens": 64}, {1: 2.0, 8: 2.0})
