"""A latency budget, from raw inputs to outputs."""

import time

import pytest
import torch
from small_models import encoder, ragged

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.report.tables import BUDGET_ANSWERS

TEXTS = wb.read_inputs(FOLDER / "texts.txt")


@pytest.mark.slow
def test_a_budget_counts_full_batches(bert_folder):
    texts = [f"{text[:40]} {word}" for text in TEXTS for word in ("soup", "ferry", "left", "cold")]
    cases = {("meets", 64): (texts, 1e5), ("too few samples", 8): (texts[:17], 1e5), ("misses", 5): (texts, 1e-3)}
    for (answer, samples), (inputs, budget_ms) in cases.items():
        report = wb.compare(bert_folder, ["jagged"], inputs, batch_size=2, budget_ms=budget_ms, device="cpu")
        assert [(result.budget.answer, result.budget.samples) for result in report] == [(answer, samples)] * 2
        assert f"the budget of {budget_ms:g} ms" in report.verdict and BUDGET_ANSWERS[answer] in repr(report)
    with pytest.raises(ValueError, match="budget_ms"):
        wb.compare(bert_folder, budget_ms=0)


@pytest.mark.parametrize(("long_ones", "answer", "p95"), [(20, "misses", 270), (0, "meets", 10)])
@pytest.mark.slow
def test_requests_count_as_often_as_they_come_and_there_is_one_p95(monkeypatch, long_ones, answer, p95):
    now, model = [0.0], encoder(num_hidden_layers=1)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(module, args, kwargs, output):
        now[0] += 0.27 if kwargs["input_ids"][0, 0] == 4 else 0.01

    model.register_forward_hook(spend, with_kwargs=True)
    ids = torch.tensor([*range(5, 85), *[4] * long_ones])[:, None].repeat(1, 3)
    result = wb.compare(model, [], {"input_ids": ids}, batch_size=1, budget_ms=70)["baseline"]
    assert (result.budget.answer, result.budget.p95_ms, result.p95_ms) == (answer, *[pytest.approx(p95)] * 2)


def test_a_budget_includes_tokenizing(bert_folder):
    subject = wb.load(bert_folder, device="cpu")

    class Slow(type(subject.processor)):
        def __call__(self, *args, **kwargs):
            time.sleep(0.03)
            return super().__call__(*args, **kwargs)

    subject.processor.__class__ = Slow
    assert wb.compare(subject, [], TEXTS[:4], batch_size=2, budget_ms=30)["baseline"].budget.answer == "misses"


@pytest.mark.parametrize("who", ["baseline", "variant"])
def test_a_failure_while_the_budget_is_checked_is_never_swallowed(who):
    steps, model = [], encoder(num_hidden_layers=1)

    def fail(module, *_):
        if "budget" in steps[-1] and getattr(module, "role", "baseline") == who:
            raise torch.OutOfMemoryError("out of memory")

    def variant(copy):
        copy.role = "variant"
        return copy

    def run():
        options = {"batch_size": 1, "budget_ms": 1e4, "watch": lambda step: steps.append(step.message)}
        return wb.compare(model, [variant, "jagged"], ragged(model), **options)

    model.register_forward_hook(fail)
    if who == "baseline":
        with pytest.raises(wb.WorkbenchError, match=r"The original fails .*out of memory"):
            run()
    else:
        assert [(r.status, r.budget and r.budget.samples) for r in run()] == [
            ("match", 5),
            ("failed", None),
            ("match", 5),
        ]


@pytest.mark.parametrize(("count", "advice"), [(130, "or use a batch size of 2"), (9, "or 59 at a batch size of 1")])
def test_inputs_that_cannot_meet_a_budget_say_so_before_the_run(count, advice):
    model, seen = encoder(num_hidden_layers=1), []
    inputs = {"input_ids": torch.randint(4, 90, (count, 6), generator=torch.Generator().manual_seed(0))}
    report = wb.compare(model, [], inputs, budget_ms=1e-6, watch=seen.append)
    warning = next(step for step in seen if "Give 1,888 inputs" in step.message)
    assert advice in warning.message and warning.message in report.notes
    assert not any(step.report for step in seen[: seen.index(warning) + 1])
    assert report["baseline"].budget.answer == "misses"
