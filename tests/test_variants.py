"""The table of variants, against what reads it and what the variants really do."""

import pytest
import torch
from small_models import encoder, ragged

import workbench as wb
from workbench.cli import main
from workbench.runs import catalog, optimize
from workbench.variants import VARIANTS


def test_the_catalog_has_every_variant_and_each_looks_different():
    assert [each.name for each in catalog.resolve(VARIANTS).values()] == list(VARIANTS)
    assert len({x.colour for x in VARIANTS.values()}) == len({x.marker for x in VARIANTS.values()}) == len(VARIANTS)


@pytest.mark.parametrize(
    ("device", "dtype", "tried"),
    [
        ("cpu", torch.float32, "jagged onnx bettertransformer jagged:int8 jagged:bf16 onnx:int8"),
        ("cpu", torch.bfloat16, "jagged bettertransformer"),
        ("cuda", torch.float32, "jagged onnx bettertransformer onnx:fp16"),
        ("cuda", torch.float16, "jagged onnx bettertransformer"),
    ],
)
def test_optimize_tries_what_can_pay(monkeypatch, device, dtype, tried):
    monkeypatch.setattr(optimize, "placement", lambda *_: (torch.device(device), dtype))
    chosen, _ = optimize._candidates(model := encoder(), device, dtype, None)
    assert [name for name in chosen if name in VARIANTS] == list(filter(wb.check(model).get, tried.split()))


def test_what_is_lossy_depends_on_the_originals_dtype():
    def lossy(dtype):
        return {name for name, spec in VARIANTS.items() if spec.is_lossy(dtype) and not spec.refusal("cpu", dtype)}

    assert lossy("float32") == {"jagged:int8", "jagged:bf16", "onnx:int8", "onnx:fp16"}
    assert lossy("float16") == {"onnx:int8"}


def test_a_run_refuses_what_the_table_does():
    refused = [name for name, spec in VARIANTS.items() if spec.refusal("cpu", "bfloat16")]
    report = wb.compare(model := encoder(), refused, ragged(model), device="cpu", dtype="bfloat16")
    assert [result.status for result in report.results[1:]] == ["unsupported"] * 3


def test_the_command_line_says_each_reason_once(tmp_path, capsys):
    encoder().config.save_pretrained(tmp_path)
    assert main(["check", str(tmp_path)]) == 0
    said = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert said.keys() >= VARIANTS.keys() and said["onnx"] == str(wb.check(tmp_path)["onnx"])
    assert said["onnx:fp32"] == "supported." and "lossy" in said["onnx:int8"] and "Exports" not in said["onnx:int8"]
