"""Small files of the kinds that came after `saved_files.py`'s: optimize folders, int8 models, sweeps and full reports.

`python tests/support/released_files.py FILE.zip` writes them. saved/release_0.1.0.zip is commit 013dcbd's, whose
internals `winning` patches.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import transformers
from saved_files import TEXTS, coarse
from small_models import encoder, generator, word_tokenizer
from small_speech import save_whisper, sound

import workbench as wb

WINNERS = ["baseline", "bettertransformer", "jagged", "jagged:int8", "onnx", "onnx:int8"]
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 64}


def folder_of(winner):
    return f"best-{winner.replace(':', '-')}"


def logits(model, tokenizer):
    return model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits


def printed_by_bundle(folder):
    lines = subprocess.check_output([sys.executable, Path(folder, "run.py"), *TEXTS]).splitlines()
    return [json.loads(line) for line in lines]


@contextlib.contextmanager
def winning(name):
    """Tiny models gain nothing, so the clock is set: a call takes 10 ms for the baseline, 2 for `name`, else 11."""
    from workbench.runs.catalog import resolve
    from workbench.runs.model_measurement import Original

    now, optimized = [], Original.optimized

    def timed(call, device):
        now[:] = [10.0]
        return call(), now[0], None

    def named(self, own, *arguments, **options):
        candidate = optimized(self, own, *arguments, **options)
        if variant := candidate.variant:

            def run(batch):
                now[:] = [2.0 if own == name else 11.0]
                return variant.run(batch)

            candidate.variant = replace(variant, run=run)
        return candidate

    offered = resolve(["jagged" if name == "baseline" else name])
    with (
        mock.patch.object(Original, "optimized", named),
        mock.patch("workbench.measure.timing.timed", timed),
        mock.patch.multiple("workbench.runs.screening", timed=timed, LEAST_MS=0),
        mock.patch("workbench.runs.optimize._candidates", lambda *_: (offered, [])),
    ):
        yield


def bert(head, **changes):
    tokenizer = word_tokenizer()
    return wb.load(coarse(encoder("bert", head, vocab_size=len(tokenizer), **SIZES, **changes)), tokenizer)


def shifted(model):
    """Each word gets its neighbour's embedding."""
    table = model.get_input_embeddings().weight
    table.copy_(table.roll(1, 0))
    return model


def write_models(classifier):
    """Returns each one's answers on `TEXTS`, or on `sound(2.3)`."""
    from sentence_transformers import SentenceTransformer

    answers = {}
    for winner in WINNERS:
        with winning(winner):
            best = wb.optimize(classifier, TEXTS, max_drop=0.9, goal="latency")
        assert best.name == winner, best
        best.save(folder_of(winner))
        answers[folder_of(winner)] = logits(best.model, best.processor).tolist()
    answers["run.py"] = printed_by_bundle(folder_of("onnx"))

    with tempfile.TemporaryDirectory(dir=".") as source, winning("jagged:int8"):
        for part in (classifier.model.base_model, classifier.tokenizer):
            part.save_pretrained(source)
        best = wb.optimize(SentenceTransformer(Path(source).name, device="cpu"), TEXTS, max_drop=0.9)
    assert best.name == "jagged:int8", best
    best.save("best-sentences")
    answers["best-sentences"] = best.model.encode(TEXTS).tolist()

    calibration = dict(classifier.tokenizer(TEXTS, padding=True, return_tensors="pt"))
    torch.save(int8 := wb.jagged.substitute(classifier.model, "int8", calibration), "int8.pkl")
    answers["int8.pkl"] = logits(int8, classifier.tokenizer).tolist()
    runner = wb.onnx.load(wb.onnx.export(classifier, "int8.onnx", "int8"))
    answers["int8.onnx"] = logits(runner, classifier.tokenizer).tolist()
    return answers


def write_whisper():
    with tempfile.TemporaryDirectory(dir=".") as source:
        speech = wb.load(save_whisper(Path(source).name))
        coarse(speech.model)
        transcript = wb.onnx.load(wb.onnx.export(speech, "whisper.onnx")).transcribe(sound(2.3))
        settings = {"ban_pattern": transcript.text[0]}
        wb.compare(speech, ["onnx"], [sound(2.3)], generate=settings).save(file := Path("recordings.json"))
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))  # its code names the model's folder
    return [[segment.start, segment.end, segment.text] for segment in transcript.segments]


def write_reports(classifier):
    rows = "".join(f'"{text}",{index % 2}\n' for index, text in enumerate(TEXTS * 3))
    (table := Path("labelled.csv")).write_text("text,label\n" + rows)
    inputs = wb.read_inputs(table, label="label")[:]  # a slice, so that the report's code names no folder
    table.unlink()
    chosen = ["jagged", "jagged:int8", "onnx", wb.lossy(shifted)]
    report = wb.compare(classifier, chosen, inputs, batch_size=2, budget_ms=50, sample=8, max_drop=0.2, max_length=9)
    report.save("labels.json")
    wb.compare(bert(""), [shifted], sample=12, batch_size=4, sort=True).save("searches.json")
    tagger = bert("TokenClassification", id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    wb.compare(tagger, [shifted], TEXTS).save("entities.json")
    writer = wb.load(coarse(generator("t5")), classifier.tokenizer)
    batch = {"input_ids": torch.tensor([[5, 9, 7], [8, 6, 4]])}
    wb.compare(writer, [shifted], batch, generate={"num_beams": 2, "max_new_tokens": 4}).save("generator.json")

    def broken(model):
        raise ValueError("It cannot be built.")

    curves = wb.sweep(classifier, ["jagged", "jagged:int8", broken], batch_size=[1, 2], length=8, padding=[0, 0.5])
    curves.save("sweep.json")

    # What only a GPU, a busy machine or an interrupt would set.
    busy, ended = {"noisy": True, "starved": True}, {"complete": False, "stopped": True}
    results = (report.results[0], replace(report.results[1], device_ms=0.25, detoured=True))
    replace(report, results=results, interleaved=False, stable_dtype="float32", **busy, **ended).save("stopped.json")
    point = replace(curves.points[0], notes=("The run was noisy.",), **busy)
    replace(curves, points=(point,), **ended).save("stopped_sweep.json")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with (
        zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_LZMA) as archive,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch.multiple("workbench.measure.timing", BUDGET_S=0.0, SAMPLE_S=1e-6),
    ):
        write_reports(classifier := bert("SequenceClassification", num_labels=8))
        answers = write_models(classifier) | {"whisper.onnx": write_whisper(), "transformers": transformers.__version__}
        Path("answers.json").write_text(json.dumps(answers))
        for file in sorted(filter(Path.is_file, Path().rglob("*"))):
            archive.write(file)
