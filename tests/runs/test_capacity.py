"""`capacity` on real processes. A stand-in run.py sleeps, so that what it can do is known."""

import json
import threading
import time

import psutil
import pytest
from folders import saved

import workbench as wb
from workbench.cli import main
from workbench.errors import BadArgument
from workbench.kernels import machine
from workbench.measure.timing import queueing

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_trials")]
SCRIPT = """
import os, time
def load(threads): print("opened")
def answers(inputs, max_new_tokens=20):
    if "bad" in inputs: raise ValueError("'bad' cannot be used.")
    time.sleep(0.0001 * max_new_tokens * len(inputs))
"""


@pytest.fixture
def short_trials(monkeypatch):
    for name, value in {"TRIAL_S": 0.05, "TRIAL_REQUESTS": 1, "IDLE_S": 0.05, "NEAR_TRIALS": 3}.items():
        monkeypatch.setattr(queueing, name, value)
    monkeypatch.setattr("workbench.runs.capacity.usable_cores", lambda: 2)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "folder").mkdir()
    about = {"format": 2, "title": "</script>a sleeper", "pipeline": "generate", "pairs": "never", "takes": "a text"}
    (path / "bundle.json").write_text(json.dumps(about))
    (path / "run.py").write_text(SCRIPT)
    return path


def test_both_layouts_are_measured_saved_and_scaled(folder, tmp_path):
    load = wb.capacity(folder, ["a", "b"], p95_ms=2000)
    assert [(each.processes, each.threads) for each in load.layouts] == [(1, 2), (2, 1)] and load.complete
    for layout in load.layouts:  # a request sleeps for 2 ms, so no load on this machine can make it faster than that
        assert 0 < layout.interval[0] <= layout.requests_per_s <= 500 * layout.processes
        assert layout.idle_p95_ms >= 2 and layout.first_token_p95_ms > 0.1 and len(layout.points) == 8
    assert "first token" in load.verdict and "estimate beyond the 2 measured" in load.verdict
    assert load.cores_for(load.requests_per_s) == 2
    with pytest.warns(UserWarning, match="20 cores is an estimate"):
        assert load.cores_for(10 * load.requests_per_s) == 20
    assert repr(wb.Capacity.load(load.save(tmp_path / "load.json"))) == repr(load)
    with pytest.raises(BadArgument, match=r"Open it with wb\.Capacity\.load"):
        wb.Report.load(tmp_path / "load.json")
    page = load.save(tmp_path / "load.html").read_text(encoding="utf-8")
    assert "budget: 2000 ms" in page and "</script>a sleeper" not in page


def test_a_budget_that_an_idle_model_misses_is_said_at_once(folder, tmp_path, capsys):
    assert main(["capacity", str(folder), "--p95-ms", "1", "--json", str(tmp_path / "a.json")]) == 1
    printed, load = capsys.readouterr(), wb.Capacity.load(tmp_path / "a.json")
    assert "even one request at a time has a p95" in printed.err and "no rate meets the budget of 1 ms" in printed.out
    assert load.requests_per_s == 0 and not any(layout.points for layout in load.layouts)
    with pytest.raises(wb.WorkbenchError, match="no number of cores follows"):
        load.cores_for(10)


@pytest.mark.parametrize("event", ["a stop", "Ctrl-C", "a death"])
def test_it_ends_promptly_with_what_was_measured(folder, event):
    stop, before, happened = threading.Event(), set(psutil.Process().children()), []

    def watch(progress):
        if "tried" in progress.message and not happened:
            happened.append(time.perf_counter())
            if event == "a death":
                (set(psutil.Process().children()) - before).pop().kill()
            elif event == "Ctrl-C":
                raise KeyboardInterrupt
            else:
                stop.set()

    load = wb.capacity(folder, p95_ms=2000, watch=watch, stop=stop)
    assert time.perf_counter() - happened[0] < 5 and load.stopped and load.headline.startswith("Stopped: ")
    assert "has not reached its end" in load.verdict and "cores" not in load.verdict
    assert ("ended by signal 9" in load.verdict) == (event == "a death") and len(load.layouts[0].points) == 1


def test_bad_arguments_and_inputs(folder, tmp_path):
    for message, arguments in {
        "p95_ms must be a number": {"p95_ms": 0},
        "may use 2 cores": {"threads": 3},
        "has no run.py to measure": {"folder": tmp_path},
        "cannot use the input 'bad'": {"inputs": ["good", "bad"]},
        "There are no inputs": {"inputs": []},
        "takes raw inputs, and not tensors": {"inputs": {"input_ids": [[1]]}},
    }.items():
        with pytest.raises(BadArgument, match=message):
            wb.capacity(**{"folder": folder, "p95_ms": 50} | arguments)


@pytest.mark.skipif(not machine.host(), reason="needs our kernels")
def test_a_result_of_optimize(tmp_path):
    best = wb.optimize(saved(tmp_path, "SequenceClassification"), ["thanks", "the soup"], optimizations="jagged")
    best = best if best.name == "jagged" else best._other("jagged")
    load = wb.capacity(best, ["thanks"], p95_ms=5000, threads=1)
    assert load.model.endswith(", as jagged") and load.requests_per_s > 0 and len(load.layouts) == 1
    assert "The folder of" not in best.verdict
