"""Scoring answers against a user's labels."""

import numpy as np
import pytest
import torch
from architectures import flipped, reading_words, speech_model
from small_models import generator, word_tokenizer

import workbench as wb
from workbench.cli import main
from workbench.data.inputs import prepare
from workbench.data.readers import Inputs
from workbench.data.samples import FOLDER
from workbench.measure.finding import Predictions
from workbench.measure.labels import Scorer, rows_of
from workbench.tasks.tallies import word_errors

TEXTS = wb.read_inputs(FOLDER / "texts.txt")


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
    assert all(part in printed.out for part in ("accuracy", "75.0%", "too few samples")) and "Timing" in printed.err
    assert "75.0%" in (tmp_path / "run.html").read_text(encoding="utf-8")
    for cause, given in {"'cat' is not a label": ["cat"], "2 labels for 1": ["0", "1"]}.items():
        with pytest.raises(ValueError, match=cause):
            wb.compare(subject, [], Inputs(["thanks"], given))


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


def test_every_label_of_a_multi_label_model_counts():
    def second_label_on(model):
        model.classifier.bias[1] += 60
        return model

    subject = reading_words("SequenceClassification", problem_type="multi_label_classification")
    subject.model.classifier.bias.copy_(torch.tensor([90.0, -30.0]))
    parity = wb.compare(subject, [second_label_on], ["thanks", "the soup"]).results[1].parity
    assert parity.agreement.value == 0 and parity.changed[0].actual == "LABEL_0, LABEL_1"
    with pytest.raises(ValueError, match="several labels"):
        wb.compare(subject, [], Inputs(["thanks"], ["0"]))


def test_right_answers_are_scored_as_right():
    def score(subject, inputs, labels, answers):
        workload = prepare(subject, inputs, 8, None)
        return Scorer(subject.task, rows_of(subject, workload), workload, labels).score(Predictions((), answers)).total

    spans = ["$3.50", "Jean-Luc", "Zürich.", "1,200"], ["$ 3. 50", "jean - luc", "zurich", "12, 00"]
    assert score(reading_words("QuestionAnswering"), [("the", "soup")] * 4, *spans) == 0.75
    stars = reading_words("SequenceClassification", id2label={0: "1.0", 1: "2.0"})
    assert score(stars, ["thanks"] * 2, ["1", "2.0"], ["1.0", "2.0"]) == 1
    long_and_short = [np.zeros(61 * 16000, np.float32), np.zeros(4000, np.float32)]
    windows = ["LABEL_0", "LABEL_1", "LABEL_1", "LABEL_0"]
    assert score(speech_model("AudioClassification"), long_and_short, ["1", "0"], windows) == 1
    assert word_errors(["今天天气很好 ok"], ["今天天气真好 ok"]).total == pytest.approx(1 / 7)
