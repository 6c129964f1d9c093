"""Each task's own outputs and metric."""

import pytest
import torch
from architectures import reading_words
from small_models import HEADS, encoder, ragged

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.tasks import metrics
from workbench.tasks.definitions import TASKS, Classification


@pytest.mark.parametrize(
    ("head", "labels", "measure"),
    [
        *zip(HEADS, [2] * 5, ["cosine", "same label", "same label", "same span", "same top word"], strict=True),
        ("SequenceClassification", 1, "same ranking"),
    ],
)
@pytest.mark.slow
def test_each_task_has_its_own_measure(head, labels, measure):
    def other(model):
        torch.manual_seed(5)
        for parameter in model.parameters():
            parameter.normal_(0, 0.3)
        return model

    report = wb.compare(encoder(head=head, num_labels=labels, initializer_range=0.3), ["jagged", other])
    assert measure in report["jagged"].parity.agreement.measure
    assert report["jagged"].parity.agreement.value == pytest.approx(1)
    assert report["other"].parity.agreement.value < 0.99


def test_of_many_embeddings_only_some_are_kept_and_all_are_checked(monkeypatch):
    monkeypatch.setattr(metrics, "MOST_NEIGHBOURS", 5)
    model = encoder(num_hidden_layers=1)

    def wrong_on_short_rows(model):
        return lambda **batch: (
            model(**batch).last_hidden_state * (batch["attention_mask"].sum(1) - 1).sign()[:, None, None]
        )

    inputs = ragged(model, [4] * 17 + [1, 4, 4])
    model.pooler = None
    parity = wb.compare(model, [wrong_on_short_rows], inputs, batch_size=3).results[1].parity
    assert parity.agreement.value == 0 and parity.ranking.text.endswith("5 of 5 searches")


def test_only_the_top_results_count_and_ties_have_no_order():
    scores = torch.tensor([*range(20, 0, -1), 20.0])
    for swapped, kept in {(0, 20): 1, (15, 16): 1, (3, 4): 0, (8, 9): 0}.items():
        other = scores.clone()
        other[list(swapped)] = other[list(swapped[::-1])] + torch.tensor([0, 1e-5])
        assert metrics.same_top_results([(scores, other)]).value == kept


@pytest.mark.slow
def test_a_new_task_is_one_definition(monkeypatch):
    class Regression(Classification):
        sample = "calibration/texts.txt"

        def fits(self, config):
            return config.problem_type == "regression"

        def metric(self, rows):
            return metrics.SameAnswer(lambda outputs: outputs["logits"].values.round(), "same rounded score", "inputs")

    row = Regression("text-classification", "text"), {"bert": "BertForSequenceClassification"}
    monkeypatch.setitem(TASKS, "input_ids", [row, *TASKS["input_ids"]])
    report = wb.compare(reading_words("SequenceClassification", problem_type="regression"))
    assert [result.parity.agreement.text for result in report.results[1:]] == [
        "same rounded score on 32 of 32 inputs"
    ] * 3
    sample = {text[:200] for text in wb.read_inputs(FOLDER / Regression.sample)}
    assert {worst.label for worst in report["onnx"].parity.worst} < sample
