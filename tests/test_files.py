"""Files are written whole or not at all."""

import itertools

import pytest

from workbench.files import staged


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
