"""Files are written whole or not at all."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from workbench.files import finish_swap, staged, staged_folder


def test_an_interrupt_between_a_files_parts_does_not_mix_old_and_new(tmp_path, monkeypatch):
    def write(text):
        with staged(tmp_path / "m.onnx") as draft:
            for file in (draft, draft.with_suffix(".onnx.data")):
                file.write_text(text)

    write("old")
    replace, moves = type(tmp_path).rename, itertools.count()

    def interrupted(source, target):
        if next(moves) == 1:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(type(tmp_path), "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new", "new"]


def fill(folder, text, names=("a", "manifest")):
    with staged_folder(folder, "manifest", ["a", "b", "manifest"]) as draft:
        for name in names:
            (draft / name).write_text(text)


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


@pytest.mark.parametrize("at", range(8))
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


def killed(save, at):
    """Whether `save` got as far as its change to the disk number `at`, where its process ends with no cleaning up."""
    if not (pid := os.fork()):
        changes = itertools.count()
        events = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        sys.addaudithook(lambda event, _: event in events and next(changes) == at and os._exit(1))
        try:
            save()
        finally:
            os._exit(0)
    return bool(os.waitpid(pid, 0)[1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.parametrize("is_folder", [True, False])
@pytest.mark.slow
def test_a_kill_at_any_point_leaves_one_whole_save_and_takes_the_next(tmp_path, is_folder):
    def save(text, names):
        main = tmp_path / "m.onnx"
        with staged_folder(tmp_path, main.name, [*old, *new]) if is_folder else staged(main, [".a", ".b"]) as draft:
            for name in names:
                Path(draft if is_folder else draft.parent, name).write_text(text)

    def visible():
        return {file.name: file.read_text() for file in tmp_path.glob("m*")}

    old, new = dict.fromkeys(["m.onnx", "m.a", "m.b"], "old"), dict.fromkeys(["m.onnx", "m.a", "m.c"], "new")
    found = []
    for at in itertools.count():
        (tmp_path / "m.c").unlink(missing_ok=True)
        save("old", old)
        assert contents(tmp_path) == old
        if not killed(lambda: save("new", new), at):
            break
        assert "m.onnx" not in visible() or visible() in (old, new)
        finish_swap(tmp_path / "m.onnx")
        found.append(visible())
    assert found == [old] * found.count(old) + [new] * found.count(new) and old in found and new in found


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
