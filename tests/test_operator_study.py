"""The race behind the Kernel tab and benchmarks/operators.py."""

import threading

import pytest
import torch

from workbench import kernels
from workbench.study.operators import contests, views
from workbench.study.operators.report import Entry, OperatorReport
from workbench.study.operators.run import compare_operator
from workbench.study.operators.workload import DISTRIBUTIONS, Workload

SMALL = Workload("jagged_softmax", 6, 5, 8)


@pytest.mark.parametrize("operator", contests.CONTESTS)
def test_every_contestant_computes_the_operator(operator):
    report = compare_operator(Workload(operator, 6, 5, 8, heads=2))
    for entry in report.entries:
        if entry.name != contests.FBGEMM or entry.status != "unsupported":
            assert (entry.status, len(entry.rounds_ms)) == ("match", 3), entry
    assert report.complete and report.verdict.startswith(f"{operator} matches the reference, and on this CPU")


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_lengths_have_the_mean_and_the_cap(distribution):
    load = Workload("jagged_softmax", 500, 30, 1, distribution=distribution, longest=100)
    assert load.lengths.mean() == pytest.approx(30, rel=0.03)
    assert load.lengths.min() >= 1 and load.length <= 100
    assert load.padding == pytest.approx(1 - load.lengths.mean() / load.lengths.max())


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_one_wrong_row_is_a_mismatch_and_gets_no_speed_up(monkeypatch, factor):
    def wrong(*arguments):
        weights = kernels.reference.jagged_softmax(*arguments)
        weights[7] *= factor
        return weights

    monkeypatch.setattr(kernels, "jagged_softmax", wrong)
    assert compare_operator(SMALL).verdict == "jagged_softmax does not give the reference's answers."


def test_a_peer_that_fails_is_reported_as_text(monkeypatch):
    def broken(_):
        raise OSError("<script> is not a library")

    monkeypatch.setattr(contests, "_fbgemm", broken)
    report = compare_operator(SMALL)
    assert [entry.status for entry in report.entries] == ["match", "match", "match", "failed"]
    assert "OSError: &lt;script&gt; is not a library" in views.table(report)


def test_the_verdict_names_the_fastest_peer_that_is_right():
    times = {"ours": ("match", 2), "wrong": ("mismatch", 1), "slow": ("match", 9), "near": ("match", 6)}
    entries = [Entry(name, status, rounds_ms=[ms] * 6) for name, (status, ms) in times.items()]
    report = OperatorReport(SMALL, "", 8_000_000, 1e-4, entries, Entry("copy", rounds_ms=[1] * 6), complete=True)
    assert "3.00× (2.94–3.06×) the speed of its fastest peer, near. It reaches 50%" in report.verdict
    assert report.bandwidth(entries[0]) == 4


def test_stopping_keeps_the_rounds_so_far():
    stop = threading.Event()
    report = compare_operator(SMALL, lambda message, share, report: report and stop.set(), stop)
    assert not report.complete and len(report.copy.rounds_ms) == 1
    assert report.verdict.startswith("So far")


def test_impossible_workloads_are_refused():
    with pytest.raises(ValueError, match=r"needs about .* GB on cpu"):
        compare_operator(Workload("jagged_softmax", 1000, 2**20, 2**20))
    with pytest.raises(ValueError, match="3 does not divide 8"):
        compare_operator(Workload("jagged_attention", 2, 2, 8, heads=3))
    with pytest.raises(ValueError, match="segments must be a whole number"):
        Workload("jagged_softmax", 0, 2, 8)
