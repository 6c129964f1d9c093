"""`optimize` on several models. Times are set by the tests."""

import json
import math
import runpy
import threading
from dataclasses import replace

import pytest
import torch
import transformers
from folders import saved
from small_models import generator, word_tokenizer

import workbench as wb
from workbench.cli import main
from workbench.data.readers import Inputs
from workbench.errors import BadArgument
from workbench.kernels import machine
from workbench.measure import timing
from workbench.measure.timing.noise import NoiseMonitor
from workbench.report import deployment_figures
from workbench.runs import model_race

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not machine.host() or torch.cuda.is_available(), reason="chooses among the variants for a CPU"),
]
WORDS = "the soup was cold thanks ferry leaves at seven so bring a coat could you send me invoice".split()  # noqa: SIM905
TEXTS = [" ".join(WORDS[(n * step) % 18] for step in range(1, 3 + n % 5)) + f" {WORDS[n // 18]}" for n in range(90)]
HEAD = "SequenceClassification"


@pytest.fixture
def clock(monkeypatch):
    """Milliseconds for a call of each row, by its name. One that is not named takes 10."""
    times, now, opened = {}, [], model_race.Entrant.candidate

    def timed(call, device):
        now[:] = [10.0]
        return call(), now[0], None

    def named(self, threads):
        candidate = opened(self, threads)
        if variant := candidate.variant:

            def run(batch):
                now[:] = [times.get(self.result.name, 10.0)]
                return variant.run(batch)

            candidate.variant = replace(variant, run=run)
        return candidate

    monkeypatch.setattr(model_race.Entrant, "candidate", named)
    monkeypatch.setattr(timing, "timed", timed)
    noise = NoiseMonitor.noise
    monkeypatch.setattr(NoiseMonitor, "noise", lambda *given: replace(noise(*given), starved=False))
    return times


def classifier(folder, change=lambda weight: weight, names=("no", "yes"), share=0.5):
    """That share of the texts gets the first label. `change` is applied to the layer that decides."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(saved(folder, HEAD))
    model.config.id2label = dict(enumerate(names))
    batch = word_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        model.classifier.bias[1] -= model(**batch).logits.diff().quantile(share, interpolation="midpoint")
        for weight in model.classifier.parameters():
            weight.copy_(change(weight))
    model.save_pretrained(folder)
    return str(folder)


def labels_of(model):
    return [found["label"] for found in transformers.pipeline("text-classification", model, device="cpu")(TEXTS)]


def test_the_fastest_that_agrees_wins_and_a_model_that_fails_costs_only_its_own_rows(clock, tmp_path):
    mine, same = classifier(tmp_path / "mine"), classifier(tmp_path / "same", names=("NO", "YES"))
    opposite, broken = classifier(tmp_path / "opposite", torch.neg), classifier(tmp_path / "broken")
    (tmp_path / "broken/model.safetensors").write_bytes(b"cut")
    clock |= {"mine jagged": 5.0, "same jagged": 2.0, "opposite jagged": 1.0}
    best = wb.optimize([mine, opposite, broken, same], TEXTS, max_drop=0.05, optimizations=["jagged"])
    report = best.report
    assert best.name == "same jagged" and report.headline.startswith("same jagged is 5.0× as fast as mine, within")
    assert [result.status for result in report] == ["match"] * 2 + ["mismatch"] * 2 + ["failed"] + ["close"] * 2
    assert report[best.name].quality.metric == "same label"
    assert report["opposite jagged"].quality.value == 0 and len(report["opposite jagged"].parity.changed) == 50
    assert "broken could not be measured" in best.verdict and "over the quality limit" in best.verdict
    assert [x.name for x in deployment_figures.frontier(report.results)][:2] == ["opposite jagged", "same jagged"]
    page = report.save(tmp_path / "page.html").read_text(encoding="utf-8")
    assert "a folder of " in page and "How opposite jagged differs" in page and "How opposite original" not in page
    assert wb.Report.load(report.save(tmp_path / "run.json")).verdict == report.verdict

    folder = best.save(tmp_path / "out")
    cause = report["broken original"].reason  # an error may quote an input, so a shipped folder has none
    assert cause in best.verdict and cause not in wb.Optimized.load(folder).verdict
    answers = runpy.run_path(str(folder / "run.py"))["answers"](TEXTS)
    assert [answer["label"] for answer in answers] == labels_of(same) and "same, as jagged" in (
        folder / "README.md"
    ).read_text()
    loaded = wb.Optimized.load(folder)
    assert loaded.name == best.name and [x["label"] for x in loaded.predict(TEXTS)] == labels_of(same)
    assert wb.Optimized.load(best.save(folder, name="mine jagged")).predict(TEXTS[:1])[0]["label"] in ("no", "yes")
    with pytest.raises(BadArgument, match="opposite jagged did not pass"):
        best.save(folder, name="opposite jagged")


def test_a_tie_keeps_the_first_model(clock, tmp_path):
    clock |= {"mine jagged": 2.0, "same jagged": 1.99}
    models = [classifier(tmp_path / "mine"), wb.load(classifier(tmp_path / "same")).model]
    best = wb.optimize(models, TEXTS, max_drop=0.05, optimizations="jagged")
    assert best.name == "mine jagged" and "the winner's, within the noise" in best.verdict
    assert "set your_model_2 to" in best.report.code and "wb.load(your_model_2" in best.report["same jagged"].code


@pytest.mark.parametrize("memory", ["enough", "short"])
def test_with_labels_a_model_may_differ_and_be_better(clock, tmp_path, monkeypatch, memory):
    if memory == "short":
        monkeypatch.setattr("workbench.runs.model_choice.free_bytes", lambda device: 0)
    better, clock["better jagged"] = classifier(tmp_path / "better"), 2.0
    mine, labels = classifier(tmp_path / "mine", share=0.25), labels_of(better)
    best = wb.optimize([mine, better], Inputs(TEXTS, labels), max_drop=0.05, optimizations=["jagged"], goal="latency")
    quality = best.report["better jagged"].quality
    assert (quality.metric, quality.value, best.name) == ("accuracy", 1, "better jagged")
    assert quality.baseline == pytest.approx(0.75, abs=0.05) and quality.interval[1] < 0
    assert best.report.interleaved == (memory == "enough") and "On your labels" in best.verdict


def test_it_checks_until_it_is_decided_and_without_a_limit_no_other_model_wins(clock, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.runs.selection.FIRST_TEXTS", 16)
    models, clock["same jagged"] = [classifier(tmp_path / "mine"), classifier(tmp_path / "same")], 2.0
    assert wb.optimize(models, TEXTS, max_drop=0.05, optimizations="jagged").report.winner.quality.count >= 60
    best = wb.optimize(models, TEXTS, optimizations="jagged")
    assert best.name == "baseline"
    assert "same jagged is 5.0× as fast, but it is lossy" in best.verdict


@pytest.mark.filterwarnings("ignore:The model names no pooling")
@pytest.mark.parametrize(
    ("head", "settings", "metric"),
    [
        ("", {}, "top-10 overlap"),
        ("TokenClassification", {"id2label": dict(enumerate(["O", "B-PER", "I-PER"]))}, "entity F1"),
        ("QuestionAnswering", {}, "same answer"),
        (HEAD, {"num_labels": 1}, "same top results"),
    ],
)
def test_each_task_has_its_own_agreement(clock, tmp_path, head, settings, metric):
    models = [saved(tmp_path / "a/model", head, **settings), saved(tmp_path / "b/model", head, **settings)]
    models.append(saved(tmp_path / "wide", head, hidden_size=64, num_attention_heads=2, **settings))
    pairs = [(WORDS[n % 4], text) for n, text in enumerate(TEXTS[:40])]
    inputs = pairs if head in ("QuestionAnswering", HEAD) else TEXTS[:40]
    report = wb.optimize(models, inputs, max_drop=0.1, optimizations=[]).report
    same, other = report["model#2 baseline"], report["wide baseline"]
    assert same.quality.metric == metric and same.quality.value == 1
    assert other.quality.value < 0.8 and (other.parity.changed or other.parity.searches or other.parity.entities)


@pytest.mark.filterwarnings("ignore:The checkpoint's max_length")
def test_translators_are_held_together_by_their_texts_and_free_text_needs_labels(clock):
    def subject(kind):
        model, tokenizer = generator(kind), word_tokenizer()
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        return wb.load(model, tokenizer)

    options = {"generate": {"max_new_tokens": 4}, "optimizations": [], "max_drop": 0.1}
    other = wb.optimize([subject("bart"), subject("t5")], TEXTS[:6], **options).report.results[1]
    assert other.quality.metric == "chrF" and other.parity.changed and not math.isnan(other.quality.value)
    with pytest.raises(BadArgument, match="agreement would mean nothing"):
        wb.optimize([subject("gpt2"), subject("llama")], TEXTS)


def test_other_tasks_and_labels_are_refused_from_their_configs(tmp_path, capsys):
    mine = classifier(tmp_path / "mine")
    for name, changes, message in [
        ("tagger", {"architectures": ["BertForTokenClassification"]}, "tagger is for token-classification on text"),
        ("stars", {"id2label": {0: "bad", 1: "good"}, "label2id": None}, "stars has the labels bad and good"),
    ]:
        (tmp_path / name).mkdir()
        config = json.loads((tmp_path / "mine/config.json").read_text()) | changes
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        assert main(["optimize", mine, str(tmp_path / name), "--out", str(tmp_path / "out")]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("when", ["mine: ", "same: ", "Timing"])
def test_a_stop_gives_the_first_model(clock, tmp_path, when):
    models, stop, shares = [classifier(tmp_path / "mine"), classifier(tmp_path / "same")], threading.Event(), []

    def watch(progress):
        shares.append(progress.fraction)
        if progress.message.startswith(when):
            stop.set()

    best = wb.optimize(models, TEXTS[:8], max_drop=0.5, optimizations="jagged", watch=watch, stop=stop)
    assert best.name == "baseline" and "stopped early" in best.verdict and shares == sorted(shares)
    assert [answer["label"] for answer in best.predict(TEXTS)] == labels_of(models[0])
