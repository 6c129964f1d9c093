"""The conditions of measuring: one run at a time, and what it leaves behind."""

import gc
import tempfile
import threading

import pytest
import torch
from small_models import encoder, ragged

import workbench as wb
from workbench.cli import main
from workbench.measure import environment, timing
from workbench.measure.environment import exclusive
from workbench.measure.timing.noise import NoiseMonitor

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def settings_put_back():
    before = environment.settings()
    yield
    environment.restore(before)


def test_a_second_run_waits_its_turn_and_can_be_stopped_meanwhile():
    stop, turns = threading.Event(), []

    def second():
        with environment.wait_for_lock(stop, stop.set) as alone:
            turns.append(alone)

    with environment.exclusive(CPU):
        (thread := threading.Thread(target=second)).start()
        thread.join()
    second()
    assert turns == [False, True]


@pytest.mark.parametrize("switch", ["old", "new"])
def test_tf32_is_off_inside_and_settings_come_back(switch):
    matmul, threads = torch.backends.cuda.matmul, torch.get_num_threads()
    if switch == "old":
        torch.set_float32_matmul_precision("high")
    else:
        matmul.fp32_precision = "tf32"
    with pytest.raises(ZeroDivisionError), exclusive(CPU, threads=1):
        inside = matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision, torch.get_num_threads()
        raise ZeroDivisionError
    assert "tf32" not in inside
    assert inside[2] == 1
    assert (matmul.fp32_precision, torch.get_num_threads()) == ("tf32", threads)
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.profiled
@pytest.mark.slow
def test_runs_leave_no_tensors_threads_files_or_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def state():
        gc.collect()
        tensors = sum(issubclass(type(found), torch.Tensor) for found in gc.get_objects())
        return tensors, threading.active_count(), list(tmp_path.iterdir())

    def settings():
        flags = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, torch.is_grad_enabled()
        return torch.get_num_threads(), flags, torch.get_default_dtype(), torch.get_rng_state().tolist()

    models, states = [encoder(kind, num_hidden_layers=1) for kind in ("bert", "distilbert")], []
    with torch.enable_grad():
        before = settings()
        for model in models * 2:
            wb.compare(model, inputs=ragged(model), threads=torch.get_num_threads() + 1)
            states.append(state())
            assert settings() == before
    assert states[1] == states[2] == states[3]


def test_ctrl_c_in_a_comparison_leaves_nothing(bert_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    seen = []

    def interrupted(*_):
        seen.extend(tmp_path.rglob("*.onnx"))
        raise KeyboardInterrupt

    monkeypatch.setattr(timing.Timer, "warm_up", lambda *_: 1.0)
    monkeypatch.setattr(timing.Timer, "sample", interrupted)
    assert main(["compare", bert_folder, "--only", "onnx", "--json", str(tmp_path / "run.json")]) == 130
    gc.collect()
    assert seen and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: torch.set_num_threads(torch.get_num_threads() + 1), "number of threads"),
        (lambda: torch.set_grad_enabled(True), "gradient mode"),
        (lambda: torch.set_default_dtype(torch.float64), "default dtype"),
        (lambda: torch.set_float32_matmul_precision("high"), "float32 precision"),
    ],
)
def test_a_function_that_changes_torchs_settings_fails_alone(change, cause):
    threads, model = torch.get_num_threads(), encoder(num_hidden_layers=1)
    _, meddler, jagged = wb.compare(model, [lambda model: (change(), model)[1], "jagged"], ragged(model))
    assert meddler.status == "failed" and cause in meddler.reason
    assert jagged.status == "match" and not jagged.detoured
    assert (torch.get_num_threads(), torch.get_default_dtype()) == (threads, torch.float32)


@pytest.mark.parametrize("before", ["highest", "medium"])
def test_what_a_users_cell_changes_during_a_run_stays_changed_and_is_noted(before):
    def cell():
        torch.set_float32_matmul_precision("high")
        torch.set_default_dtype(torch.float64)

    def watch(progress):
        if progress.message == "Profiling":
            (thread := threading.Thread(target=cell)).start()
            thread.join()

    model = encoder(num_hidden_layers=1)
    torch.set_float32_matmul_precision(before)
    report = wb.compare(model, [], ragged(model), watch=watch)
    assert (torch.get_float32_matmul_precision(), torch.get_default_dtype()) == ("high", torch.float64)
    assert torch.backends.cudnn.allow_tf32  # which only the run changed
    assert "default dtype was changed during the run" in report.notes[-2] and report.noisy


def test_tracing_is_no_change_to_cudnns_precision():
    with exclusive(CPU):
        before = environment.settings()
        torch.backends.cudnn.allow_tf32 = False  # as torch.export puts it back, which unsets the newer switches
        assert environment.settings() == before
    assert torch.backends.cudnn.allow_tf32


def test_a_run_on_a_cpu_says_nothing_of_cudnn():
    with exclusive(CPU):
        monitor = NoiseMonitor(CPU)
        torch.backends.cudnn.allow_tf32 = True
        assert not monitor.noise().notes
