"""`workbench selftest`: its checks, their processes and the command."""

import json
import os
import time
from functools import partial
from statistics import median

import pytest
import torch

from workbench.cli import main
from workbench.kernels import compiling
from workbench.measure import timing
from workbench.optimizations.packed import engine
from workbench.records import BASELINE, Result
from workbench.selftest import checks, command, isolation
from workbench.selftest.isolation import Check, Outcome, run_checks

CPU = torch.device("cpu")
PASSES = partial(Outcome, "pass")
# The models with a checkpoint's shapes take the same paths, and are slow.
ROUNDED = ("small qwen3", "small qwen3 LM", "small siglip", "small wav2vec2")
SMALL = [check for check in checks.checks_for(CPU) if check.case.startswith("small") or check.case == "gradients"]
SMALL = [check for check in SMALL if not check.skip and (check.dtype == "float32" or check.case in ROUNDED)]


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(checks, "TIMING_S", 0.0)
    monkeypatch.setattr(timing, "BUDGET_S", 0.0)  # a check sets it, so this puts it back


@pytest.mark.slow
@pytest.mark.parametrize("check", SMALL, ids=lambda c: f"{c.path} {c.case} {c.dtype}")
def test_a_check_passes_on_a_cpu(check):
    outcome = check.run()
    assert outcome.status == "pass", outcome.reason
    if check.case != "gradients":
        baseline, ours = outcome.details["results"]
        assert ours["name"].startswith("jagged" if check.path == "jagged" else "onnx") and ours["ran"] == outcome.ran
        assert outcome.speedups == {
            "transformers": pytest.approx(median(baseline["rounds_ms"]) / median(ours["rounds_ms"]))
        }
    json.dumps(outcome.details)


@pytest.mark.slow
def test_a_check_fails_where_a_path_is_wrong(monkeypatch):
    unpack = engine.unpack
    monkeypatch.setattr(engine, "unpack", lambda *arguments: unpack(*arguments) * 1.01)
    assert checks._compare("bettertransformer", "MiniLM-L6", "float32", CPU, 2, 8).status == "fail"


def test_a_speed_up_is_a_right_peers_time_over_ours():
    times = {BASELINE: ("match", 12.0), "ours": ("match", 4.0), "quick": ("match", 2.0), "wrong": ("mismatch", 1.0)}
    results = [Result(name, status, "").updated(rounds_ms=(ms, ms, 9 * ms)) for name, (status, ms) in times.items()]
    assert checks._outcome(results, "ours", {}).speedups == {"transformers": 3.0, "quick": 0.5}
    assert checks._outcome(results, "wrong", {}).status == "fail"


@pytest.mark.parametrize("cause", [compiling.FAILED, compiling.CAPTURE_FAILED])
def test_right_answers_from_a_fallback_are_a_failure(cause):
    result = Result("ours", "match", "").updated(ran=f"It ran as {cause}.", rounds_ms=(1.0,))
    assert checks._outcome([result], "ours", {}).status == "fail"


def test_a_gpu_gets_every_path_in_each_of_its_dtypes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    on_t4 = list(checks.checks_for(torch.device("cuda")))
    for path in {check.path for check in checks.checks_for(CPU)}:
        assert {check.dtype for check in on_t4 if check.path == path} == {"float32", "float16", "bfloat16"}
    assert all(check.skip for check in on_t4 if check.dtype == "bfloat16")


@pytest.mark.slow
def test_a_crash_an_error_and_a_hang_hide_nothing(monkeypatch):
    monkeypatch.setattr(isolation, "HANG_S", 4.0)
    monkeypatch.setattr(isolation, "_EXIT_S", 0.0)
    runs = [os.abort, partial(int, "x"), partial(time.sleep, 600), PASSES]
    crash, error, hang, last = (found for _, found in run_checks([Check("a", "", "", run) for run in runs], 60))
    assert [outcome.status for outcome in (crash, error, hang, last)] == ["fail", "fail", "fail", "pass"]
    assert "Abort" in crash.reason and "Fatal Python error" in crash.log
    assert "invalid literal" in error.reason and "no answer in 4 s" in hang.reason


@pytest.mark.slow
def test_short_time_goes_to_every_path_and_what_was_left_is_said(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(isolation, "PATH_S", command.SECONDS)
    monkeypatch.setattr(command, "checks_for", lambda device: [Check(path, "", "", PASSES) for path in "aabb"])
    monkeypatch.setattr(command, "_examine", os.abort)
    assert main(["selftest", "--json", str(tmp_path / "found.json")]) == 3
    saved = json.loads((tmp_path / "found.json").read_text())
    assert [row["status"] for row in saved["checks"]] == ["pass", "skip", "pass", "pass"]
    assert not saved["complete"] and "with --only a." in capsys.readouterr().out.splitlines()[-2]
    assert "Its process died" in saved["doctor"][0]


def test_with_no_time_left_nothing_starts():
    ((_, outcome),) = run_checks([Check("search", "", "", PASSES)], 0)
    assert (outcome.status, outcome.reason) == ("skip", "The time ran out. Run it with --only search.")


@pytest.mark.slow
def test_the_command_needs_no_network(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "selftest.json").write_text("mine")
    assert main(["selftest", "--device", "cpu", "--only", "jagged_softmax"]) == 0
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / "selftest-2.json").read_text())
    assert "× padded PyTorch" in printed and "2 passed, 0 failed" in printed and "CUDA paths did not run" in printed
    assert saved["complete"] and [row["dtype"] for row in saved["checks"]] == ["float32", "bfloat16"]
    assert mine.read_text() == "mine" and saved["doctor"][0].startswith("✓ python")


def test_a_failure_exits_1_and_an_unknown_path_2(tmp_path, monkeypatch, capsys):
    found = [Check("a", "", "", partial(Outcome, "fail", "It is wrong.")), Check("b", "", "", PASSES, "It needs more.")]
    monkeypatch.setattr(command, "checks_for", lambda device: found)
    monkeypatch.setattr(command, "_examined", list)
    assert main(["selftest", "--json", str(tmp_path / "found.json")]) == 1
    printed = capsys.readouterr().out
    assert all(said in printed for said in ("FAIL  a", "It is wrong.", "skip  b", "It needs more.", "bug report"))
    assert main(["selftest", "--only", "c"]) == 2 and "Choose from a, b" in capsys.readouterr().err
