"""`optimize`, and the folders that it saves. Times are set by the tests, so that none depends on a measured speed."""

import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from small_models import encoder, generator, ragged, word_tokenizer

import workbench as wb
from workbench.cli import main
from workbench.errors import BadArgument
from workbench.kernels import machine
from workbench.measure import timing
from workbench.measure.timing.noise import NoiseMonitor
from workbench.records import title_of
from workbench.report.redaction import without_inputs
from workbench.runs import model_measurement, screening
from workbench.runs.memory import MemoryPlan
from workbench.runs.shelf import Shelf
from workbench.runtime.kernels.x86 import X86

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not machine.host() or torch.cuda.is_available(), reason="chooses among the variants for x86"),
    pytest.mark.filterwarnings("error:.*falling back"),
]
TEXTS = ["the soup was cold", "thanks", "the ferry leaves at seven so bring a coat", "could you send me the invoice"]
SLOW = 30.0


@pytest.fixture
def clock(monkeypatch):
    """Milliseconds for a call of each variant, by its name. The baseline takes 10, and a variant not named, 30."""
    times, now, optimized = {}, [], model_measurement.Original.optimized

    def timed(call, device):
        now[:] = [10.0]
        return call(), now[0], None

    def named(self, name, *arguments, **options):
        candidate = optimized(self, name, *arguments, **options)
        if variant := candidate.variant:

            def run(batch):
                now[:] = [times.get(name, SLOW)]
                return variant.run(batch)

            candidate.variant = replace(variant, run=run)
        return candidate

    monkeypatch.setattr(model_measurement.Original, "optimized", named)
    monkeypatch.setattr(screening, "LEAST_MS", 0)
    for module in (timing, screening):
        monkeypatch.setattr(module, "timed", timed)
    noise = NoiseMonitor.noise
    monkeypatch.setattr(NoiseMonitor, "noise", lambda *given: replace(noise(*given), starved=False))
    return times


def never_falls(told):
    fractions = [progress.fraction for progress in told]
    return fractions == sorted(fractions) and 0.95 < fractions[-1] <= 1


def logits(best):
    return best.model(**best.processor(TEXTS, padding=True, return_tensors="pt")).logits


@pytest.mark.parametrize("limit", [None, 0])
def test_without_a_limit_it_stays_lossless_and_says_what_int8_would_gain(clock, bert_folder, tmp_path, limit):
    clock |= {"jagged": 5.0, "onnx": 6.0, "jagged:int8": 2.0}
    told = []
    best = wb.optimize(bert_folder, max_drop=limit, watch=told.append)
    trying = [progress.fraction for progress in told if progress.message.startswith("Trying")]
    assert len(set(trying)) == len(trying) >= 10 and never_falls(told)
    assert best.name == "jagged" and "That is 2.00× as fast" in best.verdict
    assert "jagged:int8 is 5.0× as fast, but it is lossy" in best.verdict
    assert "32 inputs. A quality limit of 10% (max_drop=0.1) would allow it" in best.verdict
    assert [result.name for result in best.report] == ["baseline", "jagged", "onnx", "jagged:int8"]
    assert any(
        "bettertransformer was dropped early: it took 6.0 times as long as jagged" in n for n in best.report.notes
    )
    assert best.report.inputs.sorted and best.report.inputs.batches == 4
    with pytest.raises(BadArgument, match=r"not checked to the end.*optimizations=\['bettertransformer'\]"):
        best.save(tmp_path, name="bettertransformer")
    with torch.enable_grad():
        assert logits(best).shape == (4, 2)
    assert "2.00× as fast" in best._repr_html_()


@pytest.mark.parametrize("winner", ["jagged:int8", "onnx", "onnx:int8", "bettertransformer", "baseline"])
def test_the_winner_is_saved_and_opens_with_the_same_outputs(
    clock, monkeypatch, bert_folder, tmp_path, winner, request
):
    clock[winner] = 2.0
    if winner == "baseline":  # bettertransformer's folder shows that one which needs the workbench runs
        request.getfixturevalue("unproved")
    listed = {winner, "jagged"} - {"baseline"}
    best = wb.optimize(bert_folder, iter(TEXTS * 2), max_drop=0.8, goal="latency", optimizations=sorted(listed))
    assert best.name == winner and best.report.inputs.batch_size == 1
    assert ("so the original stays" in best.verdict) == (winner == "baseline")
    folder = best.save(tmp_path / "best")
    assert not [file for file in folder.rglob("*") if file.suffix in (".pt", ".bin", ".pkl") or ".draft" in file.name]
    monkeypatch.setattr("workbench.optimizations.quantization.calibrate", None)
    (folder / "mine.txt").write_text("kept")
    again = wb.Optimized.load(wb.Optimized.load(folder).save(folder))
    assert (again.name, again.verdict, (folder / "mine.txt").read_text()) == (winner, best.verdict, "kept")
    assert torch.equal(logits(again), logits(best))
    assert again.predict(TEXTS) == best.predict(TEXTS)
    scores = torch.tensor([list(answer["scores"].values()) for answer in best.predict(TEXTS)])
    torch.testing.assert_close(scores, logits(best).softmax(1), atol=0.01 if "int8" in winner else 1e-5, rtol=0)
    needs_workbench = winner in ("baseline", "bettertransformer")
    assert ("needs the workbench" in best.verdict) == needs_workbench
    assert ("torch==" in (folder / "requirements.txt").read_text()) == needs_workbench
    assert ("needs the optimization workbench" in (folder / "README.md").read_text()) == needs_workbench
    if not needs_workbench:
        printed = subprocess.check_output([sys.executable, folder / "run.py", TEXTS[0]])
        assert json.loads(printed)["scores"] == pytest.approx(best.predict(TEXTS[:1])[0]["scores"], abs=1e-5)


@pytest.mark.parametrize("memory", ["enough", "for one at a time"])
def test_any_variant_that_passed_is_saved_as_measured(clock, unproved, monkeypatch, bert_folder, tmp_path, memory):
    clock |= {"onnx:int8": 2.0, "jagged:int8": 3.0}
    if memory != "enough":
        monkeypatch.setattr("workbench.runs.optimize.plan_memory", lambda *_, **__: MemoryPlan(one_at_a_time=True))
    subject, measured, keep = wb.load(bert_folder), {}, Shelf.keep

    def watched(shelf, name, model):
        measured[name] = logits(SimpleNamespace(model=model, processor=subject.processor))
        keep(shelf, name, model)

    monkeypatch.setattr(Shelf, "keep", watched)
    best = wb.optimize(bert_folder if memory == "enough" else subject, TEXTS * 2, max_drop=0.8, optimizations=clock)
    monkeypatch.setattr("workbench.optimizations.quantization.calibrate", None)
    measured = {"baseline": logits(subject), "onnx:int8": logits(best)} | measured
    assert best.name == "onnx:int8" and len(measured) == 3
    for name, expected in measured.items():
        loaded = wb.Optimized.load(best.save(tmp_path, name=name))
        assert loaded.name == name and torch.equal(logits(loaded), expected)
        assert ("saved in place of onnx:int8" in loaded.verdict) == (name != best.name)
        assert best.verdict.count("The folder of") == 1 and f"The folder of {title_of(name)} takes" in best.verdict
    assert torch.equal(logits(subject), measured["baseline"])
    with pytest.raises(BadArgument, match="holds only jagged:int8"):
        loaded.save(tmp_path, name="onnx:int8")
    if memory != "enough":
        subject.model.classifier.weight.add_(1)
        with pytest.raises(BadArgument, match="has changed since it was measured"):
            best.save(tmp_path, name="jagged:int8")


def test_a_lossy_variant_over_the_limit_loses(clock, monkeypatch, bert_folder, tmp_path):
    clock |= {"jagged": 5.0, "jagged:int8": 2.0}
    embedder = wb.load(wb.load(bert_folder).model.base_model)
    monkeypatch.setattr(machine, "host", lambda: X86(8))
    monkeypatch.setattr("workbench.kernels.encoder.int8.WEIGHT_NORM", 20.0)  # which leaves the weights four bits
    best = wb.optimize(embedder, max_drop=1e-6, optimizations=clock)
    assert best.name == "jagged" and best.report["jagged:int8"].status == "mismatch"
    assert "which is over the quality limit" in best.verdict
    with pytest.raises(BadArgument, match=r"jagged:int8 did not pass\..*These can be saved: original, jagged\."):
        best.save(tmp_path, name="jagged:int8")


@pytest.mark.parametrize(("count", "sample", "checked"), [(900, "auto", 600), (280, "auto", 280), (900, 256, 256)])
def test_a_lossy_variant_wins_only_once_enough_inputs_show_its_quality(clock, count, sample, checked):
    clock |= {"jagged": 5.0, "jagged:int8": 2.0}
    model = encoder(head="SequenceClassification")
    model.classifier.bias[0] += 1  # so that no answer changes
    ids = torch.randint(4, 90, (count, 6), generator=torch.Generator().manual_seed(0))
    told = []
    best = wb.optimize(model, {"input_ids": ids}, max_drop=0.005, sample=sample, optimizations=clock, watch=told.append)
    assert never_falls(told)
    assert best.report.inputs.count == best.report["jagged:int8"].quality.count == checked
    assert best.name == ("jagged:int8" if checked == 600 else "jagged")
    named = ("jagged:int8 is 5.0× as fast", "but it cannot win", "about 600 would do")
    assert all(part in best.verdict for part in named) == (checked < 600)


def test_a_folder_says_what_was_measured_and_holds_none_of_the_inputs(clock, unproved, bert_folder, tmp_path):
    clock["jagged"] = 2
    (tmp_path / "zebra.txt").write_text("thanks for the zebra\nthe zebra was cold")
    best = wb.optimize(bert_folder, tmp_path / "zebra.txt", optimizations=clock)
    assert b"zebra" in best.report.save(tmp_path / "run.json").read_bytes()
    folder = best.save(tmp_path / "best")
    assert not [file for file in folder.rglob("*") if file.is_file() and b"zebra" in file.read_bytes()]
    assert "That is 5.00× as fast" in (folder / "README.md").read_text(encoding="utf-8")
    assert wb.Optimized.load(folder).report.verdict == best.report.verdict


def test_a_folders_report_quotes_no_token_of_a_wrong_answer_and_no_note(tmp_path, untimed):
    def always_the_same_word(model):
        generate = model.generate
        model.generate = lambda **given: generate(**given).index_fill(1, torch.tensor([-3]), word)
        return model

    def failing(model):
        raise ValueError("The soup is too long.")

    tokenizer = word_tokenizer()
    tokenizer.model_input_names, word = ["input_ids", "attention_mask"], tokenizer.convert_tokens_to_ids("soup")
    subject = wb.load(generator("gpt2", vocab_size=len(tokenizer)), tokenizer, device="cpu")
    report = wb.compare(subject, [always_the_same_word, failing], ["thanks"], generate={"max_new_tokens": 3})
    assert ["soup" in result.reason for result in report] == [False, True, True]
    report = replace(report, notes=("soup.flac is damaged.",))
    assert b"soup" not in without_inputs(report).save(tmp_path / "report.json").read_bytes()


def test_a_generator(clock, tmp_path):
    clock["onnx"] = 2.0
    model, settings = generator("bart"), {"num_beams": 2, "max_new_tokens": 5}
    best = wb.optimize(model, batch := ragged(model), generate=settings, optimizations="onnx")
    with pytest.warns(UserWarning, match=r"has no run\.py\..*has no tokenizer"):
        loaded = wb.Optimized.load(best.save(tmp_path))
    for each in (best, loaded):
        with pytest.raises(wb.WorkbenchError, match="has no tokenizer to ship"):
            each.predict(["thanks"])
    assert torch.equal(loaded.model.generate(**batch), model.generate(**batch, **settings))


@pytest.mark.parametrize("limit", [None, 0.5])
def test_a_generators_lossy_variants_are_tried_only_where_they_can_win(clock, limit):
    clock |= {"onnx": 5.0, "onnx:int8": 2.0}
    model = generator("gpt2")
    best = wb.optimize(model, {"input_ids": torch.tensor([[5, 6, 7]])}, max_drop=limit, generate={"max_new_tokens": 3})
    assert "onnx" in best.report and ("onnx:int8" in best.report) == bool(limit)
    assert any("onnx:int8) were not tried" in note for note in best.report.notes) != bool(limit)


def test_a_stopped_search_gives_the_original(bert_folder):
    stop = threading.Event()
    best = wb.optimize(bert_folder, stop=stop, watch=lambda progress: "Trying" in progress.message and stop.set())
    assert best.name == "baseline" and "stopped early" in best.verdict and not wb.jagged.describe(best.model)


def test_bad_arguments_and_folders(clock, unproved, bert_folder, tmp_path, capsys):
    with pytest.raises(BadArgument, match="only what it can save, and compile cannot be"):
        wb.optimize(bert_folder, optimizations=["compile"])
    with pytest.raises(BadArgument, match="goal must be 'throughput' or 'latency'"):
        wb.optimize(bert_folder, goal="speed")
    with pytest.raises(BadArgument, match="max_drop must be from 0 to 1"):
        wb.optimize(bert_folder, max_drop=2)
    (tmp_path / "thesis.txt").write_text("mine")
    assert main(["optimize", bert_folder, "--out", str(tmp_path)]) == 2
    assert "holds other files" in capsys.readouterr().err
    with pytest.raises(BadArgument, match="not a folder that optimize saved"):
        wb.Optimized.load(tmp_path)

    folder = tmp_path / "out"
    assert main(["optimize", bert_folder, "--only", "bettertransformer", "--out", str(folder)]) == 0
    printed = capsys.readouterr().out
    assert "Saved. Open it with" in printed and printed.count("took 100 MB of memory") == 1 and "jagged" not in printed
    about = json.loads((manifest := folder / "optimized.json").read_text())
    for change, said in (
        ({"format": 3}, "newer than 2"),
        ({"name": "acme"}, "plug-in acme"),
        ({"holder": "x"}, "damaged"),
    ):
        manifest.write_text(json.dumps(about | change))
        with pytest.raises(wb.WorkbenchError, match=said):
            wb.Optimized.load(folder)
    manifest.write_text(json.dumps(about))
    with pytest.raises(BadArgument, match="was saved by optimize"):
        wb.load(folder)
    (folder / "processor/tokenizer.json").unlink()
    with pytest.raises(wb.WorkbenchError, match=r"tokenizer\.json is missing or has changed"):
        wb.Optimized.load(folder)
    (folder / "original/model.safetensors").write_bytes(b"cut")
    with pytest.raises(wb.WorkbenchError, match="safetensors is missing or has changed"):
        wb.Optimized.load(folder)


def test_a_sentence_transformer_opens_in_a_new_process_with_no_network(clock, unproved, bert_folder, tmp_path):
    from sentence_transformers import SentenceTransformer

    clock["jagged:int8"] = 2.0
    best = wb.optimize(SentenceTransformer(bert_folder, device="cpu"), max_drop=0.9)
    assert best.name == "jagged:int8" and "Only conversions" in best.report.notes[-1]
    code = (
        f"import workbench as wb; print(wb.Optimized.load({str(best.save(tmp_path))!r}).model.encode({TEXTS}).tolist())"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == best.model.encode(TEXTS).tolist()
