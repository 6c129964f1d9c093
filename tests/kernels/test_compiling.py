"""The Triton kernels as they compile for real GPUs, and what runs when one does not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.kernels import library

cuda = pytest.importorskip("workbench.kernels.cuda")
SCRIPT = Path(__file__).parents[1] / "support" / "compile_kernels.py"
OPERATORS = {"_whole", "_split", "_move", "_jagged_jagged", "_jagged_dense", "_tile_table", "_attention"}
MULTIPLY = {"_jagged_jagged", "_jagged_dense", "_attention"}


# sm_86 and sm_89 run sm_80's blocks, with less shared memory.
@pytest.mark.parametrize(("capability", "shared_kib"), [(75, 64), (80, 99), (90, 227)])
@pytest.mark.slow
def test_kernels_fit_spill_nothing_and_use_tensor_cores(capability, shared_kib):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, SCRIPT, str(capability)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = list(map(json.loads, done.stdout.splitlines()))
    assert {kernel["name"] for kernel in kernels} == OPERATORS | ({"_add_norm"} if capability >= 80 else set())
    for kernel in kernels:
        assert kernel["shared_bytes"] <= shared_kib * 1024 and not kernel["spilled_bytes"], kernel
        assert kernel["wide_loads"] or kernel["name"] == "_tile_table", kernel
        assert kernel["tensor_cores"] or capability < 80 or kernel["name"] not in MULTIPLY, kernel


def test_an_operator_that_does_not_compile_warns_once_and_runs_its_reference(monkeypatch, recwarn):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(library, "backend", lambda *_: cuda)
    monkeypatch.setattr(library, "failures", {})
    monkeypatch.setattr(cuda, "jagged_softmax", fail)
    for _ in range(2):
        assert wb.kernels.jagged_softmax(torch.zeros(3, 1), torch.tensor([0, 2, 3])).tolist() == [[0.5], [0.5], [1]]
    assert [("reference of jagged_softmax" in str(w.message), "C compiler" in str(w.message)) for w in recwarn] == [
        (True, True)
    ]
