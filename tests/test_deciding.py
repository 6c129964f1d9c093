"""What a decision rests on beside the speed-up: a budget, labels, profiles, the worst inputs, and code to take away."""

import tempfile
import threading
import time

import pytest
import torch
from architectures import build
from small_models import encoder, generator, ragged, word_tokenizer

import workbench as wb
from workbench.cli import main
from workbench.measure import environment
from workbench.measure.profile import torch_profile
from workbench.measure.tail import against_budget
from workbench.models.reading import Inputs
from workbench.models.samples import FOLDER
from workbench.study.shelf import Shelf

TEXTS = wb.read_inputs(FOLDER / "texts.txt")
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("on_time", "late", "answer"),
    [
        *[(59, 0, "meets"), (58, 0, "too few samples"), (0, 0, "too few samples"), (0, 1, "too few samples")],
        *[(0, 2, "misses"), (196, 4, "meets"), (190, 10, "too few samples"), (183, 17, "misses")],
    ],
)
def test_a_budget_is_answered_only_when_the_samples_can_tell(on_time, late, answer):
    found = against_budget([1.0] * on_time + [3.0] * late, 2.0)
    assert (found.answer, found.samples, found.late) == (answer, on_time + late, late)


def test_a_budget_counts_distinct_full_batches(bert_folder):
    texts = [f"{text[:40]} {word}" for text in TEXTS for word in ("soup", "ferry", "left", "cold")]
    cases = {("meets", 64): (texts, 1e5), ("too few samples", 8): (texts[:17] * 9, 1e5), ("misses", 5): (texts, 1e-3)}
    for (answer, samples), (inputs, budget_ms) in cases.items():
        report = wb.compare(bert_folder, ["jagged"], inputs, batch_size=2, budget_ms=budget_ms, device="cpu")
        assert [(result.budget.answer, result.budget.samples) for result in report] == [(answer, samples)] * 2
        assert "Against a p95 budget" in report.verdict and answer in repr(report)
    with pytest.raises(ValueError, match="budget_ms"):
        wb.compare(bert_folder, budget_ms=0)


def test_a_budget_includes_tokenizing(bert_folder):
    subject = wb.load(bert_folder, device="cpu")

    class Slow(type(subject.processor)):
        def __call__(self, *args, **kwargs):
            time.sleep(0.03)
            return super().__call__(*args, **kwargs)

    subject.processor.__class__ = Slow
    assert wb.compare(subject, [], TEXTS[:4], batch_size=2, budget_ms=30)["baseline"].budget.answer == "misses"


def flipped(model):
    model.classifier.weight.neg_()
    model.classifier.bias.neg_()
    return model


def test_labels_give_accuracy_and_changed_answers_are_listed(bert_folder, tmp_path, capsys):
    subject = wb.load(bert_folder, device="cpu")
    answers = [
        int(subject.model(**subject.processor(text[:60], return_tensors="pt")).logits.argmax()) for text in TEXTS[:4]
    ]
    labels = [f"label_{answers[0]}", f"LABEL_{answers[1]}", answers[2], 1 - answers[3]]
    rows = "".join(f'"{text[:60].replace(chr(34), "")}",{label}\n' for text, label in zip(TEXTS, labels, strict=False))
    (tmp_path / "a.csv").write_text(f"text,gold\n{rows}", encoding="utf-8")
    report = wb.compare(subject, ["jagged", flipped], wb.read_inputs(tmp_path / "a.csv", label="gold"))
    assert [(r.score.measure, r.score.value, r.score.change) for r in report] == [
        *[("accuracy", 0.75, 0.0)] * 2,
        ("accuracy", 0.25, -0.5),
    ]
    assert not report["jagged"].parity.changed
    assert [(c.row, c.expected, c.actual) for c in report["flipped"].parity.changed] == [
        (row, f"LABEL_{answer}", f"LABEL_{1 - answer}") for row, answer in enumerate(answers)
    ]

    options = ["--inputs", str(tmp_path / "a.csv"), "--label", "gold", "--only", "jagged", "--budget-ms", "500"]
    assert main(["compare", bert_folder, *options, "--html", str(tmp_path / "run.html")]) == 0
    printed = capsys.readouterr()
    assert all(part in printed.out for part in ("Accuracy", "75.0%", "too few samples")) and "Timing" in printed.err
    assert "75.0%" in (tmp_path / "run.html").read_text(encoding="utf-8")
    for cause, given in {"'cat' is not a label": ["cat"], "2 labels for 1": ["0", "1"]}.items():
        with pytest.raises(ValueError, match=cause):
            wb.compare(subject, [], Inputs(["thanks"], given))


def test_a_list_that_was_read_is_repeated_from_its_file_until_it_is_changed(bert_folder, tmp_path):
    (tmp_path / "a.csv").write_text("text,gold\nthanks,0\nthe soup,1\n")
    inputs = wb.read_inputs(tmp_path / "a.csv", label="gold")
    report = wb.compare(bert_folder, [], inputs, device="cpu")
    exec(report.code, names := {})
    assert report.inputs.source == "a.csv" and names["report"]["baseline"].score == report["baseline"].score
    assert inputs[::-1].labels == ["1", "0"]
    inputs.reverse()
    with pytest.raises(ValueError, match="no longer line up"):
        wb.compare(bert_folder, [], inputs)


def test_labels_give_a_generators_word_error_rate():
    subject = wb.load(generator("gpt2"), word_tokenizer())
    inputs, settings = ["$ <", "> /"], {"max_new_tokens": 4, "min_new_tokens": 4, "suppress_tokens": list(range(25))}
    texts = [
        pair.expected for pair in wb.compare(subject, ["jagged"], inputs, generate=settings)["jagged"].parity.texts
    ]
    report = wb.compare(
        subject, ["jagged"], Inputs(inputs, [texts[0].upper(), "no such words here"]), generate=settings
    )
    assert [(result.score.measure, result.score.value) for result in report] == [("word error rate", 0.5)] * 2


def test_the_worst_inputs_come_first_with_their_own_heat_maps():
    model = encoder()
    batch = ragged(model, [6] * 5)
    batch["input_ids"][3, 2], batch["input_ids"][1, 4] = 50, 51

    def spoilt(copy):
        copy.embeddings.word_embeddings.weight[50:52, 0] += torch.tensor([0.5, 0.01])
        return copy

    parity = wb.compare(model, [spoilt], batch, batch_size=2)["spoilt"].parity
    assert [worst.row for worst in parity.worst[:2]] == [heat.row for heat in parity.heat_maps[:2]] == [3, 1]
    assert [heat.tokens[heat.errors[0].index(max(heat.errors[0]))] for heat in parity.heat_maps[:2]] == ["50", "51"]


def test_a_profile_finds_the_products_and_the_peak(capfd):
    square = torch.ones(600, 600)

    def call():
        for _ in range(3):
            square @ square  # each is freed before the next
        return torch.zeros(1000), square.sum()

    found = torch_profile(call, CPU)
    assert "mm" in [operator.name for operator in found.operators] and found.product_share > 0
    assert found.peak_bytes == square.nbytes
    assert not capfd.readouterr().err


def test_every_variant_has_its_figures_and_leaves_no_file(bert_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    report = wb.compare(bert_folder, inputs=TEXTS[:6], batch_size=4, device="cpu")
    for result in report:
        assert result.p50_ms <= result.p95_ms and result.throughput == pytest.approx(3e3 / result.latency_ms)
        assert result.operators and 0 < result.product_share < 1
    assert report["baseline"].peak_bytes > 0
    assert "aten" not in " ".join(operator.name for operator in report["onnx"].operators)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("generates", [False, True])
def test_the_code_applies_each_variant_and_repeats_the_run(generates, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, tokenizer = tmp_path / 'it\'s "here"', word_tokenizer()
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    build(*(("bart", "Seq2SeqLM") if generates else ("bert",)), vocab_size=len(tokenizer)).save_pretrained(folder)
    settings = {"num_beams": 2, "max_new_tokens": 3} if generates else None
    report = wb.compare(folder, inputs=["it's \"cold\"\n'''", "thanks"], batch_size=1, generate=settings, device="cpu")
    for result in report.results[1:]:
        exec(result.code, names := {})
        model, subject = names["model"], names["subject"]
        batch = tokenizer(["the soup was cold"], return_tensors="pt")
        assert model is not subject.model and (result.name == "onnx" or wb.jagged.describe(model))
        if generates:
            assert model.generate(**batch, **settings).tolist() == subject.model.generate(**batch, **settings).tolist()
        else:
            torch.testing.assert_close(model(**batch).pooler_output, subject.model(**batch).pooler_output)
    exec(report.code, names := {})
    again = names["report"]
    assert (again.inputs, again.generate, again.code) == (report.inputs, report.generate, report.code)


def test_code_leaves_to_variables_what_it_cannot_spell():
    model = encoder()
    report = wb.compare(model, [flipped, lambda copy: copy], ragged(model))
    given = {"your_model": model, "your_inputs": ragged(model), "flipped": flipped, "your_function": lambda copy: copy}
    exec(report.code, given)
    assert [result.status for result in given["report"]] == ["match", "failed", "match"]


def test_the_shelf_keeps_a_model_until_its_folder_changes(tmp_path):
    encoder().save_pretrained(tmp_path)
    shelf = Shelf()

    def take():
        return shelf.use(str(tmp_path), "cpu", "auto", lambda subject: subject)

    first = take()
    assert take() is first and shelf.held_bytes > 0
    encoder(num_hidden_layers=1).save_pretrained(tmp_path)
    assert take().model.config.num_hidden_layers == 1
    shelf.clear()
    assert shelf.held_bytes == 0


def test_a_second_run_waits_its_turn_and_can_be_stopped_meanwhile():
    stop, turns = threading.Event(), []

    def second():
        with environment.turn(stop, stop.set) as alone:
            turns.append(alone)

    with environment.exclusive(CPU):
        (thread := threading.Thread(target=second)).start()
        thread.join()
    second()
    assert turns == [False, True]
