"""Where a call's time and memory go."""

import tempfile

import pytest
import torch

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.measure.timing.profile import torch_profile

CPU = torch.device("cpu")
TEXTS = wb.read_inputs(FOLDER / "texts.txt")


def test_a_profile_finds_the_products_and_the_peak(capfd):
    square = torch.ones(600, 600)

    def call():
        for _ in range(3):
            square @ square  # each is freed before the next
        return torch.zeros(1000), square.sum()

    found = torch_profile(call, CPU)
    assert "mm" in [operator.name for operator in found.operators] and found.product_share > 0
    assert found.peak_bytes == square.nbytes
    assert not capfd.readouterr().err


@pytest.mark.profiled
@pytest.mark.slow
def test_every_variant_has_its_figures_and_leaves_no_file(bert_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    report = wb.compare(bert_folder, inputs=TEXTS[:6], batch_size=4, device="cpu")
    for result in report:
        assert result.p50_ms <= result.p95_ms and result.throughput == pytest.approx(3e3 / result.latency_ms)
        assert result.operators and 0 < result.product_share < 1
    assert report["baseline"].peak_bytes > 0
    assert "aten" not in " ".join(operator.name for operator in report["onnx"].operators)
    assert not list(tmp_path.iterdir())
