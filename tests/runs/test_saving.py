"""A saved winner survives a later save to its folder, a kill and a full disk."""

import copy
import os
import pickle
import resource
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from saved_files import SAVED

import workbench as wb
from workbench.runs import catalog
from workbench.shipping.bundle import plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unproved")]
KINDS = ["baseline", "jagged", "onnx"]


def winner(name, folder, sign=1):
    """What `optimize` would return if this variant won."""
    subject = wb.load(folder, device="cpu")
    with torch.no_grad():
        subject.model.requires_grad_(False).classifier.weight.mul_(sign)
        optimization = None if name == "baseline" else catalog.resolve([name])[name]
        model = optimization.build(subject, None, list).model if optimization else subject.model
    bundle = plan(subject, None).with_settings(labels=[f"no {sign}", f"yes {sign}"])
    report = replace(wb.Report.load(SAVED / "first_report.json"), device="cpu", dtype="float32")
    return wb.Optimized(model, name, report, f"sign {sign}", subject.processor, optimization, bundle)


def logits(best):
    return best.model(**best.processor(["the soup was cold", "thanks"], padding=True, return_tensors="pt")).logits


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", KINDS)
def test_the_model_that_was_loaded_is_saved_after_its_folder_was_saved_over(bert_folder, tmp_path, name):
    first, second, live = winner(name, bert_folder), winner(name, bert_folder, -1), tmp_path / "live"
    old = wb.Optimized.load(first.save(live))
    second.save(live)
    assert not torch.equal(logits(first), logits(second))
    for folder in (tmp_path / "backup", live):
        again = wb.Optimized.load(old.save(folder))
        assert torch.equal(logits(again), logits(first))
        assert again.verdict == first.verdict and again.verdict.startswith("sign 1 The folder")
        assert again.predict(["thanks"]) == first.predict(["thanks"]) != second.predict(["thanks"])


def test_an_edited_script_is_kept_and_weights_that_were_written_into_are_refused(bert_folder, tmp_path):
    old = wb.Optimized.load(live := winner("onnx", bert_folder).save(tmp_path / "live"))
    (live / "run.py").unlink()
    (live / "run.py").write_text("edited")
    assert (pickle.loads(pickle.dumps(old)).save(tmp_path / "a") / "run.py").read_text() == "edited"
    assert (old.save(tmp_path / "b") / "run.py").read_text() == "edited"
    shutil.copytree(winner("onnx", bert_folder, -1).save(tmp_path / "new"), live, dirs_exist_ok=True)
    with pytest.raises(wb.WorkbenchError, match="Another program wrote into"):
        old.save(tmp_path / "c")
    with pytest.raises(wb.WorkbenchError, match="written again after it was opened"):
        copy.deepcopy(old.model)


@pytest.mark.parametrize("step", ["load", "save"])
def test_a_folder_whose_save_was_killed_loads_and_takes_the_next(bert_folder, tmp_path, step):
    first, second = winner("baseline", bert_folder), winner("baseline", bert_folder, -1)
    first.save(tmp_path)
    if not (pid := os.fork()):
        rename = Path.rename
        Path.rename = lambda path, to: os._exit(0) if path.name == "processor" else rename(path, to)
        try:
            second.save(tmp_path)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0 and not (tmp_path / "optimized.json").exists()
    if step == "save":
        first.save(tmp_path)
    assert torch.equal(logits(wb.Optimized.load(tmp_path)), logits(first if step == "save" else second))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", KINDS)
def test_a_full_disk_is_named_and_leaves_the_earlier_save(bert_folder, tmp_path, name):
    best = winner(name, bert_folder)
    files = [file for file in best.save(tmp_path).rglob("*") if "workbench_runtime" not in file.parts]
    sizes = {file.stat().st_size for file in files if file.is_file()}
    for source in (best, wb.Optimized.load(tmp_path)):
        for size in sizes:
            with pytest.raises(wb.WorkbenchError) as raised, files_of_at_most(size - 1):
                source.save(tmp_path)
            assert str(raised.value) == f"Cannot write {tmp_path}: File too large. Make room, or use another disk."
    assert torch.equal(logits(wb.Optimized.load(tmp_path)), logits(best))
