"""Scoring answers against a user's labels."""

import numpy as np
import pytest
import torch
from architectures import flipped, reading_words, speech_model
from small_models import encoder, generator, word_tokenizer
from transformers import BertTokenizer

import workbench as wb
from workbench.cli import main
from workbench.data.inputs import prepare
from workbench.data.readers import Inputs
from workbench.data.samples import FOLDER
from workbench.measure.parity.checker import Predictions, rows_of
from workbench.measure.quality.labels import Scorer
from workbench.tasks.labels import Listed, Named
from workbench.tasks.tallies import word_errors

TEXTS = wb.read_inputs(FOLDER / "texts.txt")
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "who", "it", "is", "zurich", "-", "sud"]


def by_labels(result):
    return next(quality for quality in (result.quality, *result.quality.others) if quality.labelled)


@pytest.mark.slow
def test_labels_give_accuracy_and_changed_answers_are_listed(bert_folder, tmp_path, capsys):
    subject = wb.load(bert_folder, device="cpu")
    answers = [
        int(subject.model(**subject.processor(text[:60], return_tensors="pt")).logits.argmax()) for text in TEXTS[:4]
    ]
    labels = [f"label_{answers[0]}", f"LABEL_{answers[1]}", answers[2], 1 - answers[3]]
    rows = "".join(f'"{text[:60].replace(chr(34), "")}",{label}\n' for text, label in zip(TEXTS, labels, strict=False))
    (tmp_path / "a.csv").write_text(f"text,gold\n{rows}", encoding="utf-8")
    report = wb.compare(subject, ["jagged", flipped], wb.read_inputs(tmp_path / "a.csv", label="gold"))
    assert [(q.metric, q.value, -q.drop) for q in map(by_labels, report)] == [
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
    assert all(part in printed.out for part in ("accuracy", "75.0%", "too few batches")) and "Timing" in printed.err
    assert "75.0%" in (tmp_path / "run.html").read_text(encoding="utf-8")
    for cause, given in {"'cat' is not a label": ["cat"], "2 labels for 1": ["0", "1"]}.items():
        with pytest.raises(ValueError, match=cause):
            wb.compare(subject, [], Inputs(["thanks"], given))


@pytest.mark.slow
def test_labels_give_a_generators_word_error_rate():
    subject = wb.load(generator("gpt2"), word_tokenizer())
    inputs, settings = ["$ <", "> /"], {"max_new_tokens": 4, "min_new_tokens": 4, "suppress_tokens": list(range(25))}
    texts = [
        pair.expected for pair in wb.compare(subject, ["jagged"], inputs, generate=settings)["jagged"].parity.texts
    ]
    report = wb.compare(
        subject, ["jagged"], Inputs(inputs, [texts[0].upper(), "no such words here"]), generate=settings
    )
    assert [(quality.metric, quality.value) for quality in map(by_labels, report)] == [("word error rate", 0.5)] * 2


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
        workload.labels = labels
        return Scorer(subject.task, rows_of(subject, workload), workload).tallies(Predictions((), answers))[0].total

    spans = ["$3.50", "Jean-Luc", "Zürich.", "1,200"], ["3.50", "jean-luc", "Zürich", "12, 00"]
    assert score(reading_words("QuestionAnswering"), [("the", "soup")] * 4, *spans) == 0.75
    stars = reading_words("SequenceClassification", id2label={0: "1.0", 1: "2.0"})
    assert score(stars, ["thanks"] * 2, ["1", "2.0"], ["1.0", "2.0"]) == 1
    long_and_short = [np.zeros(61 * 16000, np.float32), np.zeros(4000, np.float32)]
    windows = ["LABEL_0", "LABEL_1", "LABEL_1", "LABEL_0"]
    assert score(speech_model("AudioClassification"), long_and_short, ["1", "0"], windows) == 1
    assert word_errors(["今天天气很好 ok"], ["今天天气真好 ok"]).total == pytest.approx(1 / 7)


@pytest.fixture(scope="module")
def classifier():
    """With texts on which it gives both of its classes, and those classes."""
    subject = reading_words("SequenceClassification", id2label={0: "no", 1: "yes"}, initializer_range=0.3)
    texts = [" ".join(text.split()[start : start + 4]) for text in TEXTS for start in (0, 2)]
    with torch.no_grad():
        logits = subject.model(**subject.processor(texts, padding=True, return_tensors="pt")).logits
        subject.model.classifier.bias -= logits.mean(0)
    return subject, texts, (logits - logits.mean(0)).argmax(1).tolist()


@pytest.mark.parametrize("kind", ["mostly right", "swapped", "unrelated", "all one class", "mostly one class"])
@pytest.mark.slow
def test_labels_at_which_the_original_is_no_better_than_chance_decide_nothing(classifier, kind):
    subject, texts, answers = classifier
    labels = {
        "mostly right": [answer ^ (row % 6 == 0) for row, answer in enumerate(answers)],
        "swapped": [1 - answer for answer in answers],
        "unrelated": np.random.default_rng(0).integers(0, 2, len(texts)).tolist(),
        "all one class": [1] * len(texts),
        "mostly one class": [answer or int(row % 2 == 0) for row, answer in enumerate(answers)],
    }[kind]
    report, is_sound = wb.compare(subject, [wb.lossy(flipped)], Inputs(texts, list(map(str, labels)))), "right" in kind
    quality = report["flipped"].quality
    assert (quality.labelled, quality.metric) == ((True, "accuracy") if is_sound else (False, "same label"))
    assert not quality.is_within and by_labels(report["flipped"]).metric == "accuracy"
    assert ("not shown to beat chance" in report.headline) == ("labels decide nothing" in report.verdict) != is_sound


@pytest.mark.slow
def test_a_tables_own_class_names_count_unless_the_model_knows_none_of_them(classifier):
    subject, texts, answers = classifier
    for names in (["yes", "no"], ["neg", "pos"]):
        numbers = [1 - answer if "yes" in names else answer for answer in answers]
        labels = [Named(names[number], number) for number in numbers]
        assert wb.compare(subject, [], Inputs(texts, labels))["baseline"].quality.value == 1
    with pytest.raises(ValueError, match="'maybe' is not a label"):
        wb.compare(subject, [], Inputs(texts[:2], [Named("yes", 0), Named("maybe", 1)]))


def test_an_answer_is_the_best_span_of_the_passage_as_it_is_written():
    def pointing(model):
        def run(**batch):
            start, end = torch.zeros(2, *batch["input_ids"].shape)
            start[:, 1], start[:, -4], end[:, -5], end[:, -2] = 9, 5, 9, 5  # the best of each alone make no span
            return {"start_logits": start, "end_logits": end}

        return run

    subject = wb.load(encoder(head="QuestionAnswering"), BertTokenizer(vocab={w: i for i, w in enumerate(VOCABULARY)}))
    inputs = Inputs([("who", "it is Zürich-Süd")], [Listed(["Bern", "zürich-süd."])])
    result = wb.compare(subject, [pointing], inputs)["pointing"]
    assert result.parity.changed[0].actual == "Zürich-Süd" and by_labels(result).value == 1
