"""Files are written whole or not at all."""

import itertools
import signal
import subprocess
import sys

import pytest

from workbench.files import staged, staged_folder


def test_an_interrupt_between_a_files_parts_does_not_mix_old_and_new(tmp_path, monkeypatch):
    def write(text):
        with staged(tmp_path / "m.onnx") as draft:
            for file in (draft, draft.with_suffix(".onnx.data")):
                file.write_text(text)

    write("old")
    replace, moves = type(tmp_path).replace, itertools.count()

    def interrupted(source, target):
        if next(moves) == 1:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(type(tmp_path), "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new", "new"]


def fill(folder, text, names=("a", "manifest")):
    with staged_folder(folder, "manifest", ["a", "b", "manifest"]) as draft:
        for name in names:
            (draft / name).write_text(text)


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


@pytest.mark.parametrize("at", range(5))
@pytest.mark.parametrize("after", [False, True])
def test_an_interrupt_in_a_folders_moves_does_not_mix_old_and_new(tmp_path, monkeypatch, at, after):
    fill(tmp_path, "old", ("a", "b", "manifest"))
    (tmp_path / "mine").write_text("kept")
    rename, moves = type(tmp_path).rename, itertools.count()

    def interrupted(source, target):
        is_due = next(moves) == at
        if after or not is_due:
            rename(source, target)
        if is_due:
            raise KeyboardInterrupt

    monkeypatch.setattr(type(tmp_path), "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path, "new")
    assert contents(tmp_path) == {"a": "new", "manifest": "new", "mine": "kept"}


def test_a_users_file_is_never_replaced(tmp_path):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(ValueError, match="holds other files"):
        fill(tmp_path, "new")
    (tmp_path / "manifest").write_text("old")
    with pytest.raises(ValueError, match="mine is in the way"):
        fill(tmp_path, "new", ("mine", "manifest"))
    assert contents(tmp_path) == {"mine": "kept", "manifest": "old"}


@pytest.mark.skipif(sys.platform == "win32", reason="has no such signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_signal_leaves_no_draft_for_good(tmp_path, name):
    program = f"""
import pathlib, signal, sys
from workbench.files import staged, staged_folder
root = pathlib.Path(sys.argv[1])
with staged_folder(root / "out", "manifest", []) as folder, staged(root / "file") as file:
    (folder / "a").write_text("half"), file.write_text("half")
    signal.raise_signal(signal.{name})
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -getattr(signal, name)
    assert len(list(tmp_path.iterdir())) == (2 if name == "SIGKILL" else 0)
    fill(tmp_path / "out", "whole")
    assert [entry.name for entry in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("handler", [signal.SIG_DFL, print])
def test_a_programs_signal_handler_is_as_it_was(tmp_path, handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with staged(tmp_path / "a") as draft:
            draft.touch()
            assert (signal.getsignal(signal.SIGTERM) is handler) == (handler is print)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)
