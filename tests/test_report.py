import json
from dataclasses import replace

import pytest
import torch

import workbench as wb
from workbench.study import figures
from workbench.study.report import Result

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
    assert all(part in repr(report) for part in (report.verdict, HOSTILE, "jagged", "mismatch"))
    assert "<script" not in report._repr_html_()
    assert "&lt;script&gt;" in report._repr_html_()
    timing, heat = figures.timing_figure(), figures.heat_figure()
    figures.fill_timing(timing, report)
    figures.fill_heat(heat, report[HOSTILE].parity)
    labels = "".join((*timing.layout.yaxis.ticktext, *heat.layout.xaxis.ticktext, *heat.data[0].text[0]))
    assert "&lt;" in labels
    assert not set("<>$") & set(labels)


def timed(name, low, high, status="match"):
    return Result(name, status, "", speedup=(low + high) / 2, speedup_interval=(low, high))


@pytest.mark.parametrize(
    ("variants", "sorting", "verdict"),
    [
        ([timed("a", 1.9, 2.1), timed("b", 2.9, 3.1)], None, "b runs at 3.00× (2.90–3.10×)"),
        ([timed("a", 1.9, 2.1), timed("b", 8, 9, "mismatch")], None, "a runs at 2.00×"),
        ([timed("a", 1.9, 2.1, "close")], None, "not identical"),
        ([timed("a", 0.9, 1.5)], None, "a makes no measurable difference"),
        ([timed("a", 0.4, 0.6)], None, "a is slower"),
        ([timed("a", 2.9, 3.1)], timed("sorted", 2.4, 2.6), "alone gives 2.50×, most of that gain"),
        ([timed("a", 2.9, 3.1)], timed("sorted", 1.1, 1.3), "keeps parity."),
        ([Result("a", "unsupported", ""), Result("b", "unsupported", "")], None, "a and b do not support"),
    ],
)
def test_verdicts(report, variants, sorting, verdict):
    assert verdict in replace(report, results=(report["baseline"], *variants), sorted_baseline=sorting).verdict
