"""The OpenVINO plug-in, installed from its wheel."""

import os
import resource
import sys
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoConfig
from wheels import ROOT, install

import workbench as wb
from workbench.runs.catalog import plugins

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("nncf"), reason="needs OpenVINO and NNCF")]


@pytest.fixture(autouse=True, scope="module")
def installed(tmp_path_factory):
    install(
        ROOT / "extensions/openvino", tmp_path_factory.mktemp("wheel"), "--target", site := tmp_path_factory.mktemp("s")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield


def test_it_is_judged_like_any_variant_and_leaves_the_process_as_it_was(bert_folder):
    before = torch.get_num_threads(), os.sched_getaffinity(0)
    report = wb.compare(bert_folder, ["openvino", "openvino:bf16", "openvino:int8"], device="cpu", max_drop=0.3)
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")
    assert (report["openvino"].status, report["openvino:int8"].status) == ("match", "close")
    assert report["openvino:bf16"].kept_parity if has_bf16 else report["openvino:bf16"].status == "unsupported"
    assert "in int8 by NNCF. A lossy plug-in, from workbench-openvino" in report["openvino:int8"].ran
    assert (torch.get_num_threads(), os.sched_getaffinity(0)) == before
    assert not [name for name, module in sys.modules.items() if name.startswith("openvino_telemetry") and module]
    assert "not generate()" in wb.check(AutoConfig.for_model("t5"))["openvino"].reason


def test_optimize_can_choose_it_and_save_it(bert_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "workbench.runs.catalog.plugins", lambda chosen=False: {"openvino": plugins(chosen)["openvino"]}
    )
    monkeypatch.setattr("workbench.runs.screening.CLEARLY_SLOWER", float("inf"))
    monkeypatch.setattr("workbench.records.fastest", lambda results: results[-1])
    monkeypatch.setattr("workbench.measure.timing.noise.NoiseMonitor.during", lambda _, rounds: rounds)
    best = wb.optimize(bert_folder, device="cpu")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(wb.WorkbenchError, match="OpenVINO could not finish its files"):
            best.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    loaded = wb.Optimized.load(wb.Optimized.load(best.save(tmp_path)).save(tmp_path))
    batch = loaded.processor(["the soup was cold", "thanks"], padding=True, return_tensors="pt")
    assert loaded.name == "openvino" and torch.equal(loaded.model(**batch).logits, best.model(**batch).logits)
    torch.testing.assert_close(loaded.model(**batch).logits, wb.load(bert_folder, device="cpu").model(**batch).logits)
    with pytest.raises(wb.WorkbenchError, match="takes input_ids"):
        loaded.model(**batch, labels=torch.ones(2))
