"""torch's OpenMP threads and our locks, across a fork and beside a preloaded runtime."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs fork and LD_PRELOAD")]
SERVER = Path(__file__).parents[1] / "support" / "forking_server.py"


def test_forked_workers_answer(bert_folder, tmp_path):
    command = [sys.executable, SERVER, bert_folder, tmp_path]
    ran = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout.count("answered") >= 6


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_our_kernels_take_a_preloaded_runtime_as_torch_does(tmp_path):
    source = "int entered; void GOMP_parallel(void (*run)(void *), void *data) { entered++; run(data); }"
    library = tmp_path / "libother.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    program = f"""
import ctypes
from workbench.kernels.threads import OPENMP
entered = ctypes.c_int.in_dll(ctypes.CDLL({str(library)!r}), "entered")
before = entered.value
OPENMP(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None), None, 2, 0)
assert entered.value == before + 1
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"LD_PRELOAD": str(library)}, check=True)
