import ast
import json
import re
from dataclasses import replace

import pytest
import torch
from lab import CHROMIUM, QUIET
from playwright.sync_api import expect, sync_playwright
from saved_files import SAVED
from small_models import encoder, generator, ragged, word_tokenizer

import workbench as wb
from workbench.records import Result
from workbench.report import figures

HOSTILE = "<script>$x$</script>"


@pytest.fixture(scope="module")
def report(bert_folder):
    def broken(model):
        model.bert.encoder.layer[1].output.dense.bias[0] = torch.nan
        return model

    broken.__name__ = HOSTILE
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("workbench.measure.timing.BUDGET_S", 0.0)
        return replace(wb.compare(bert_folder, ["jagged", broken], [HOSTILE, "thanks"], batch_size=1), model=HOSTILE)


@pytest.mark.slow
def test_it_is_strict_json_and_loads_whole(report, tmp_path):
    path = report.save(tmp_path / "run.json")
    data = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert data["format"] == 1
    assert data["results"][1].keys() >= {"name", "status", "reason", "speedup"}
    assert wb.Report.load(path) == report


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "resu', "damaged"),
        ("[]", "no format"),
        ('{"format": 2}', "newer"),
        ('{"format": 1}', "at model"),
    ],
)
def test_files_that_cannot_be_loaded(tmp_path, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        wb.Report.load(tmp_path / "run.json")


def test_text_stays_text(report):
    assert all(part in repr(report).replace("\n", " ") for part in (report.verdict, HOSTILE, "jagged", "mismatch"))
    assert "<script" not in report._repr_html_()
    assert "&lt;script&gt;" in report._repr_html_()
    timing, heat = figures.timing_figure(report), figures.heat_figure(report[HOSTILE].parity)
    labels = "".join((*timing.layout.yaxis.ticktext, *heat.layout.xaxis.ticktext, *heat.data[0].text[0]))
    assert "&lt;" in labels
    assert not set("<>$") & set(labels)


def test_a_file_name_and_a_label_stay_text(bert_folder, tmp_path):
    def flipped(model):
        model.classifier.weight.neg_(), model.classifier.bias.neg_()
        return model

    subject, path = wb.load(bert_folder), tmp_path / "<script>'.txt"
    subject.model.config.id2label = {0: "</script>no", 1: "</script>yes"}
    path.write_text("thanks")
    report = wb.compare(subject, [flipped], path)
    page = report.save(tmp_path / "run.html").read_text(encoding="utf-8")
    assert "&lt;/script&gt;yes" in page and "from &lt;script&gt;&#39;.txt" in page
    assert "</script>yes" not in page and "<script>'" not in page
    assert str(path) in [node.value for node in ast.walk(ast.parse(report.code)) if isinstance(node, ast.Constant)]


def timed(name, low, high, status="match"):
    return Result(name, status, "").updated(speedup=(low + high) / 2, speedup_interval=(low, high), latency_ms=1 / low)


@pytest.mark.parametrize(
    ("variants", "sorting", "verdict"),
    [
        ([timed("a", 1.9, 2.1), timed("b", 2.9, 3.1)], None, "That is 3.00× as fast (95% interval 2.90–3.10×)"),
        ([timed("a", 1.9, 2.1), timed("b", 8, 9, "mismatch")], None, "That is 2.00× as fast"),
        ([timed("a", 1.9, 2.1, "close")], None, "not identical"),
        ([timed("a", 0.9, 1.5)], None, "a makes no measurable difference"),
        ([timed("a", 0.4, 0.6)], None, "a is slower"),
        ([timed("a", 2.9, 3.1)], timed("sorted", 2.4, 2.6), "alone gives 2.50×, most of that gain"),
        (
            [timed("a", 2.9, 3.1)],
            timed("sorted", 1.1, 1.3),
            "It costs no quality",
        ),
        ([timed("a", 0.4, 0.6)], None, "Nothing measurably helps on this CPU"),
        ([Result("a", "unsupported", ""), Result("b", "unsupported", "")], None, "a and b do not support"),
    ],
)
def test_verdicts(report, variants, sorting, verdict):
    assert verdict in replace(report, results=(report["baseline"], *variants), sorted_baseline=sorting).verdict


def test_the_verdict_says_what_repays_a_conversion_and_who_ties(report):
    baseline = report["baseline"].updated(latency_ms=100.0, first_call_ms=120.0)
    best = timed("a", 3.9, 4.1).updated(conversion_s=1.2, first_call_ms=420.0, rounds_ms=(25.0, 26.0, 24.0))
    near, far = (timed(n, 3, 3.2).updated(rounds_ms=r) for n, r in {"b": (26, 25, 25), "c": (33, 34, 32)}.items())
    verdict = replace(report, results=(baseline, best, near, far), sorted_baseline=None).verdict
    assert "b is not measurably slower" in verdict
    assert "makes up for that after 20 batches" in verdict  # (1200 + 300) ms at 75 ms a call


@pytest.mark.parametrize(
    ("padding", "products", "causes"),
    [(0.05, 0.3, ["little padding"]), (0.6, 0.9, ["matmuls"]), (None, 0.9, ["no padding", "matmuls"])],
)
def test_the_verdict_says_why_nothing_helps(report, padding, products, causes):
    results = report["baseline"].updated(product_share=products), timed("a", 0.98, 1.02)
    verdict = replace(report, results=results, inputs=replace(report.inputs, padding=padding)).verdict
    assert [cause for cause in ("little padding", "no padding", "matmuls") if cause in verdict] == causes


def test_a_report_from_before_budgets_and_profiles_loads_and_overlays(report, tmp_path):
    old = wb.Report.load(SAVED / "first_report.json")
    assert old["jagged"].status == "match" and old["jagged"].speedup and old["jagged"].p95_ms is None
    figure = figures.overlay_figure(report, old)
    assert len(figure.data[1].x) == len(old.results)
    assert "jagged" in old.save(tmp_path / "old.html").read_text(encoding="utf-8")


def test_a_cell_shows_it_without_scripts_or_styles(report):
    html = report._repr_html_()
    assert "<table" in html and "p95" in html and not re.search("<(script|style|iframe)", html)


@pytest.mark.browser
def test_the_page_opens_offline_and_keeps_text_as_text(report, tmp_path):
    path, requests, errors = report.save(tmp_path / "run.html"), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_context(offline=True).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        expect(page.locator("h1")).to_have_text(HOSTILE)
        expect(page.locator(".wb-verdict")).to_have_text(f"{report.headline} {report.verdict}")
        expect(page.locator(".barlayer .point")).to_have_count(4)
        expect(page.locator(".wb-chart").first.locator("g.ytick").last).to_have_text(HOSTILE)
        expect(page.locator(".hm image")).to_have_count(2)
        for part in (report.hardware, f"torch {report.versions['torch']}", "2 inputs", "Where the time goes"):
            expect(page.locator("body")).to_contain_text(part)
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()] and not errors


@pytest.mark.slow
def test_a_report_of_long_inputs_and_many_outputs_stays_small(tmp_path):
    model = encoder(num_hidden_layers=24, max_position_embeddings=400, hidden_size=12)
    long = wb.compare(model, ["jagged"], ragged(model, [400] * 3))
    assert len(long["jagged"].parity.heat_map.tokens) == 256
    subject = wb.load(generator("gpt2"), word_tokenizer())
    many = wb.compare(subject, ["jagged"], ["$ <"] * 600, batch_size=600, sample="all", generate={"max_new_tokens": 2})
    assert "600 of 600" in many["jagged"].parity.agreement.text and len(many["jagged"].parity.texts) == 200
    assert all(report.save(tmp_path / "run.json").stat().st_size < 2e6 / 8 for report in (long, many))  # 8 variants fit


def test_an_interrupt_leaves_the_old_report_and_no_draft(tmp_path, monkeypatch):
    report, path = wb.compare(encoder(), []), tmp_path / "run.json"
    before = report.save(path).read_bytes()

    def interrupted(self, text, **_):
        self.write_bytes(text[:20].encode())
        raise KeyboardInterrupt

    monkeypatch.setattr(type(path), "write_text", interrupted)
    with pytest.raises(KeyboardInterrupt):
        report.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_a_bars_label_stays_by_it_whatever_one_round_took(report):
    stalled = report.results[0].updated(latency_ms=10.0, rounds_ms=(10.0,) * 20 + (90.0,))
    figure = figures.timing_figure(replace(report, results=(stalled,), sorted_baseline=None))
    assert figure.data[-1].x[0] < 20 and figure.layout.xaxis.range[1] >= 90
