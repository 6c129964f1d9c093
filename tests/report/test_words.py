"""A verdict as a newcomer reads it: what comes first, what a miss looks like, and which words it uses."""

import re
from dataclasses import replace

import pytest
from saved_files import SAVED

import workbench as wb
from workbench import quality_words
from workbench.records import Budget, Chance, Objective, Quality, Result
from workbench.report import figures, glossary, quality_figures, sections, tables
from workbench.report.headline import headline
from workbench.report.verdict import findings

REPORT = replace(wb.Report.load(SAVED / "first_report.json"), notes=(), noisy=False, sorted_baseline=None)
AGREES = Quality("same label", 0.99, 1.0, 0.01, (0.0, 0.015), 500, max_drop=0.1)
ON_LABELS = Quality("accuracy", 0.782, 0.78, -0.002, (-0.004, 0.00024), 500, max_drop=0.1, labelled=True)
ERRORS = Quality("word error rate", 0.01, 0.0, 0.01, (0.0, 0.02), 900, max_drop=0.1, unit="words")


def with_int8(quality, budget=None, **about):
    own = replace(quality, value=quality.baseline, drop=0.0, interval=(0.0, 0.0))
    original = replace(REPORT["original"], reason="").updated(latency_ms=40.0, quality=own, budget=budget)
    timing = {"latency_ms": 10.0, "speedup": 4.0, "speedup_interval": (3.9, 4.1), "budget": budget}
    int8 = Result("int8", "close", "").updated(lossy=True, quality=quality, **timing)
    return replace(REPORT, results=(original, int8), **about)


@pytest.mark.parametrize("objective", [None, Objective("throughput", 0.1, ("int8",))])
def test_the_first_lines_say_what_won_by_how_much_at_what_cost_and_what_is_next(objective):
    speed, cost, step, *_ = findings(with_int8(ON_LABELS, objective=objective))
    assert speed.startswith("int8 takes 10 ms") and "the original takes 40 ms. That is 4.00× as fast" in speed
    assert "for 500 inputs, its accuracy is 78.2%, and the original's is 78.0%. That is a gain of 0.2%" in cost
    assert "the quality limit of 10%" in cost and step.startswith("Next, ")


@pytest.mark.parametrize(("quality", "title"), [(AGREES, "Agreement"), (ERRORS, "Words that differ")])
def test_agreement_never_reads_as_accuracy(quality, title):
    report = with_int8(quality)
    titles, (original, int8) = tables.table(report)
    assert titles[-1].value == title and str(original.cells[-1]) == "" and int8.cells[-1].value
    assert "To learn how often either is right, give labels" in report.verdict and "original has" not in report.verdict
    assert "give labels" not in with_int8(quality, chance=Chance("accuracy", 0.5, 0.5)).verdict  # they were given
    titles, (original, _) = tables.table(with_int8(ON_LABELS))
    assert (str(titles[-1]), original.cells[-1].value) == ("Accuracy (on your labels)", "78.0%")


@pytest.mark.parametrize(("p95_ms", "by"), [(250.0, ": it takes 25× as long"), (12.0, " by 20%")])
def test_a_missed_budget_is_the_headline_the_first_line_and_the_first_chart(p95_ms, by):
    report = with_int8(AGREES, Budget("misses", p95_ms, 60, 60), budget_ms=10.0)
    assert headline(report) == (f"int8 is 4.0× as fast as the original, but misses the budget of 10 ms{by}", "bad")
    assert findings(report)[0].startswith(f"int8 misses the budget of 10 ms{by}")
    assert sections.overview(report)[0].name == "budget"
    assert [line.x0 for line in figures.budget_figure(report).layout.shapes] == [10]


def test_the_chart_ends_a_loss_where_the_verdict_does():
    report = with_int8(replace(AGREES, value=1.0, drop=0.0, interval=(0.0, 0.0), count=120))
    assert "at worst a loss of 2.5%" in report.verdict
    assert quality_figures.quality_figure(report).data[0].error_x.array == pytest.approx((0, 2.5))


def test_only_a_budget_that_is_shown_to_be_met_is_green():
    answers = {"meets": "good", "too few samples": "plain"}
    for answer, tone in answers.items():
        assert headline(with_int8(AGREES, Budget(answer, 9.0, 60, 0), budget_ms=10.0)).tone == tone


def test_images_are_not_said_to_be_sorted_by_length():
    inputs = replace(REPORT.inputs, sorted=True, padding=None, count=64, batches=32)
    assert "length" not in repr(with_int8(AGREES, inputs=inputs))


@pytest.mark.slow
def test_a_real_run_has_one_word_for_each_thing(bert_folder):
    report = wb.compare(bert_folder, ["bettertransformer", "jagged", "jagged:int8"], budget_ms=1e4, max_drop=0.1)
    curves = wb.sweep(bert_folder, ["jagged"], batch_size=[1, 2], length=8)
    for run in (report, curves):
        shown = [repr(run), *(f"{s.title} {s.key} {re.sub('<.*?>', '', s.html)}" for s in sections.main(run))]
        assert not re.findall(r"(?i)baseline|untouched|parity|repaid|\.\d+ points?", " ".join(shown))
    assert "quality limit of 10%" in repr(report)


def test_a_term_explains_itself_once_and_the_rest_stays_text():
    html = glossary.explained("<b>The p95 of jagged:int8, and its p95 in my-jagged.csv")
    assert re.findall(r">([^<]+)</abbr>", html) == ["p95", "jagged", "int8"] and html.startswith("&lt;b&gt;The ")


def test_the_heat_map_labels_every_token_however_many(bert_folder):
    parity = wb.compare(bert_folder, ["jagged"], ["the soup was cold " * 15])["jagged"].parity
    figure, count = figures.heat_figure(parity), len(parity.heat_map.tokens)
    assert len(figure.layout.xaxis.ticktext) == count > 60 and figure.layout.width / count >= 12


@pytest.mark.parametrize(
    ("count", "unit", "said"),
    [(1, "queries", "1 query,"), (2, "queries", "2 queries,"), (1, "inputs with an entity", "1 input with an entity,")],
)
def test_one_of_a_thing_is_singular(count, unit, said):
    assert said in quality_words.measured(Quality("same top results", 0.9, 1.0, 0.1, (0.0, 0.2), count, unit))
