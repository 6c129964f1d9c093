"""The comparison behind the Kernel tab and benchmarks/operators.py."""

import itertools
import os
import threading
from dataclasses import replace

import pytest
import torch

from workbench import kernels
from workbench.records import Result
from workbench.report import api
from workbench.runs.operators import implementations
from workbench.runs.operators.case import DISTRIBUTIONS, OperatorCase
from workbench.runs.operators.compare import _ran, compare_operator

SMALL = OperatorCase("jagged_softmax", 6, 5, 8)


@pytest.fixture(autouse=True)
def uncompiled(request, monkeypatch):
    if "slow" not in request.keywords:
        monkeypatch.setattr(kernels, "jagged_softmax", kernels.reference.jagged_softmax)


@pytest.mark.parametrize("operator", implementations.OPERATORS)
@pytest.mark.slow
def test_every_implementation_computes_the_operator(operator):
    report = compare_operator(OperatorCase(operator, 6, 5, 8, heads=2))
    for result in report.results:
        if result.name != implementations.FBGEMM or os.environ.get("CI") or result.status != "unsupported":
            assert (result.status, len(result.rounds_ms)) == ("match", 3), result
    assert report.complete and report.verdict.startswith(f"Our {operator} gives the right answers. On this CPU")
    assert report.results[1].name == implementations.LOOP


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_lengths_have_the_mean_and_the_cap(distribution):
    case = OperatorCase("jagged_softmax", 500, 30, 1, distribution=distribution, longest=100)
    assert case.lengths.mean() == pytest.approx(30, rel=0.03)
    assert case.lengths.min() >= 1 and case.length <= 100
    assert case.padding == pytest.approx(1 - case.lengths.mean() / case.lengths.max())


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_one_wrong_row_is_a_mismatch_and_gets_no_speed_up(monkeypatch, factor):
    def wrong(*arguments):
        weights = kernels.reference.jagged_softmax(*arguments)
        weights[7] *= factor
        return weights

    monkeypatch.setattr(kernels, "jagged_softmax", wrong)
    report = compare_operator(SMALL)
    assert report.headline == "Our jagged_softmax gives wrong answers" and "×" not in report.verdict


def test_a_peer_that_fails_is_reported_as_text(monkeypatch):
    def broken(_):
        raise OSError("<script> is not a library")

    monkeypatch.setattr(implementations, "_fbgemm", broken)
    report = compare_operator(SMALL)
    assert [result.status for result in report.results] == [*["match"] * 4, "failed"]
    assert "OSError: &lt;script&gt; is not a library" in report._repr_html_()


def test_the_verdict_names_the_fastest_peer_that_is_right():
    speeds = {"ours": ("match", 1), "wrong": ("mismatch", 2), "slow": ("match", 0.2), "near": ("match", 1 / 3)}
    results = [
        Result(name, status, "").updated(speedup=x, speedup_interval=(x / 1.02, x * 1.02), latency_ms=2 / x)
        for name, (status, x) in speeds.items()
    ]
    copy = Result("copy", "match", "").updated(speedup=2)
    about = {"model": "jagged_softmax", "inputs": "", "hardware": "", "device": "cpu"}
    report = api.OperatorReport(**about, least_bytes=8_000_000, results=results, floors=[copy])
    assert report.headline == "Our jagged_softmax is 3.0× as fast as “near”"
    assert (
        "“near” is the fastest other way" in report.verdict
        and "3.00× its speed (95% interval: 2.94–3.06×)" in report.verdict
    )
    assert "at 50% of the speed of simply copying" in report.verdict and report.bandwidth(results[0]) == 4
    for x, words in ((2, "is slower, at 0.50× the speed of “loop”"), (1.01, "not measurably faster or slower than")):
        loop = Result("loop", "match", "").updated(speedup=x, speedup_interval=(x / 1.02, x * 1.02))
        assert words in replace(report, results=[*results, loop]).headline


def test_a_saved_run_opens_whole(tmp_path):
    path = (report := compare_operator(SMALL)).save(tmp_path / "run.json")
    assert api.load(path) == report
    assert "Python loop" in report.save(tmp_path / "run.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match=r"a run of the Kernel tab, not .* Open it in the panel's Runs tab"):
        api.Report.load(path)


def test_the_loop_is_left_out_where_it_would_take_minutes(monkeypatch):
    monkeypatch.setattr(implementations, "MOST_LOOPED", 5)
    loop = compare_operator(SMALL).results[1]
    assert (loop.name, loop.status) == (implementations.LOOP, "unsupported") and "more than 5 segments" in loop.reason


def test_an_operator_that_goes_wrong_after_its_first_call_is_caught(monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(
        kernels, "jagged_softmax", lambda *given: kernels.reference.jagged_softmax(*given) + next(calls)
    )
    assert "after the timing" in compare_operator(SMALL).results[0].reason


def test_stopping_keeps_the_rounds_so_far():
    stop = threading.Event()
    report = compare_operator(SMALL, lambda message, share, report: "round" in message and stop.set(), stop)
    assert not report.complete and len(report.floors[0].rounds_ms) == 1
    assert report.verdict.startswith("So far")


def test_impossible_cases_are_refused():
    with pytest.raises(ValueError, match=r"needs about .* GB on cpu"):
        compare_operator(OperatorCase("jagged_softmax", 1000, 2**20, 2**20))
    with pytest.raises(ValueError, match="3 does not divide 8"):
        compare_operator(OperatorCase("jagged_attention", 2, 2, 8, heads=3))
    with pytest.raises(ValueError, match="segments must be a whole number"):
        OperatorCase("jagged_softmax", 0, 2, 8)


@pytest.mark.parametrize("operator", ["jagged_softmax", "AttentionPooling"])
def test_a_kernel_that_fell_back_is_named(operator, monkeypatch):
    case = OperatorCase(operator, 4, 3, 8)
    monkeypatch.setitem(kernels.library.failures, ("jagged_softmax", case.device, case.dtype), "it did not compile")
    assert _ran(case) == "Plain PyTorch ran in place of our kernel for jagged_softmax, as it did not compile."
