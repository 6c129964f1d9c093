"""On a kind of machine where our kernels have never run, they are tried in a child process first."""

import errno

import pytest
import torch
from small_models import assert_same, encoder, ragged

import workbench as wb
from workbench import doctor
from workbench.errors import Unsupported
from workbench.kernels import library, machine
from workbench.runtime.kernels import host

pytestmark = pytest.mark.skipif(not machine.host(), reason="needs our kernels")


@pytest.fixture
def in_child(tmp_path, monkeypatch):
    """This machine counts as new. Gives a function that sets the code which the trial's process starts with."""
    monkeypatch.setattr(machine, "_is_known_to_work", lambda _: False)
    monkeypatch.setattr(library, "failures", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)

    def start_anew(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        machine.trial_failure.cache_clear()

    yield start_anew
    machine.trial_failure.cache_clear()


def test_after_a_crash_everything_falls_back_and_says_why(in_child):
    in_child("import ctypes; ctypes.CFUNCTYPE(None)(8)()")
    said, model = "their trial on this machine crashed", encoder()
    converted, batch = wb.jagged.substitute(model), ragged(model)
    assert_same(converted(**batch), model(**batch), batch["attention_mask"])
    assert said in wb.jagged.describe(converted) and said in wb.check(model)["jagged"].reason
    with pytest.raises(Unsupported, match=said):
        wb.jagged.substitute(model, "int8", batch)
    with pytest.warns(UserWarning, match=said):
        assert wb.kernels.jagged_softmax(torch.ones(2), torch.tensor([0, 2])).tolist() == [0.5, 0.5]
    assert any(said in str(line) and line.cure for line in doctor._our_kernels())


def test_a_trial_that_hangs_is_ended(in_child, monkeypatch):
    monkeypatch.setattr(machine, "TRIAL_S", 0.2)
    in_child("import time; time.sleep(600)")
    assert machine.host() is None and "gave no answer" in machine.unsupported_reason()


@pytest.mark.slow
def test_a_wrong_answer_is_tried_again_at_the_next_start_and_a_pass_is_not(in_child):
    in_child("from workbench.runtime.kernels import attention; attention.LOG2_E = 1.4")
    assert machine.host() is None and "a model in fp32 was off by" in machine.unsupported_reason()
    for code in ("", "import os; os.abort()"):
        in_child(code)
        assert machine.unsupported_reason() is None and machine.host() == host.host()


def test_a_system_that_forbids_new_code_is_named(monkeypatch):
    def refuse():
        raise OSError(errno.EACCES, "cannot allocate executable memory")

    monkeypatch.setattr(host.binding, "check_jit_execution", refuse)
    monkeypatch.setattr(host, "host", host.host.__wrapped__)
    assert machine.host() is None and "this system forbids" in machine.unsupported_reason()
