"""A run in one line, and what tells it from another."""

import time
from dataclasses import replace

import pytest
from saved_files import SAVED

import workbench as wb
from workbench.records import Bulk, Objective, Quality, Result
from workbench.report import identity

REPORT = wb.Report.load(SAVED / "first_report.json")
WITHIN = Quality("accuracy", 0.99, 1.0, 0.01, (0.0, 0.015), 500, max_drop=0.02)


def timed(name, low, high, status="match", **more):
    return Result(name, status, "").updated(speedup=(low + high) / 2, speedup_interval=(low, high), **more)


INT8 = timed("int8", 3.9, 4.1, "close", lossy=True, quality=WITHIN)


@pytest.mark.parametrize(
    ("variants", "about", "headline"),
    [
        ([timed("a", 1.9, 2.1)], {}, "a is 2.0× as fast as the original, with the same answers"),
        ([timed("a", 2.9, 3.1, bulk=Bulk(1, (0.9, 1.1)))], {}, "a is 3.0× as fast as the original (no sure gain if"),
        ([INT8], {}, "int8 is 4.0× as fast as the original, within the quality limit"),
        ([replace(INT8, quality=replace(WITHIN, needed=900))], {}, "int8 is 4.0× as fast as the original, but too"),
        ([replace(INT8, quality=replace(WITHIN, needed=900)), timed("a", 1.9, 2.1)], {}, "a is 2.0× as fast"),
        ([INT8], {"objective": Objective("latency", None, ("int8",))}, "Nothing lossless is faster"),
        ([timed("a", 8, 9, "mismatch")], {}, "What is faster changes the answers too much"),
        ([timed("a", 0.9, 1.5)], {}, "Nothing is measurably faster"),
        ([timed("a", 1.9, 2.1)], {"starved": True}, "No winner"),
        ([timed("a", 1.9, 2.1)], {"complete": False}, "So far: a is 2.0×"),
    ],
)
def test_a_headline_promises_no_more_than_was_found(variants, about, headline):
    assert replace(REPORT, results=(REPORT["baseline"], *variants), **about).headline.startswith(headline)


def test_two_sets_of_as_many_texts_are_told_apart(bert_folder):
    first, again, other = (wb.compare(bert_folder, [], [text, "thanks"]) for text in ("the soup", "the soup", "cold"))
    assert not identity.unlike_work(first, again) and "differ in inputs" in identity.unlike_work(first, other)
    assert identity.label(first).details != identity.label(replace(other, created=first.created)).details
    assert "may not be the same work" in identity.unlike_work(first, replace(first, fingerprint=None))


def test_a_label_gives_the_local_time_and_its_zone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        details = identity.label(replace(REPORT, created="2026-03-01T23:30:00+00:00")).details
    time.tzset()
    assert details.endswith("2026-03-02 08:30:00 JST")


def test_a_stopped_sweep_counts_what_was_planned_and_loads_again(bert_folder, tmp_path):
    curves = wb.sweep(bert_folder, ["jagged"], batch_size=[1, 2, 3], length=[8], padding=[0.125])
    stopped = replace(curves, points=curves.points[:2], complete=False, stopped=True)
    assert all("2 of 3 points" in text for text in (stopped.headline, stopped.verdict, identity.label(stopped).details))
    assert wb.Curves.load(stopped.save(tmp_path / "sweep.json")) == stopped
    with pytest.raises(ValueError, match=r"wb\.Curves\.load"):
        wb.Report.load(tmp_path / "sweep.json")
