import onnxruntime
import pytest
import torch

from workbench import doctor
from workbench.cli import main


def breakages():
    return " ".join(str(line) for line in doctor.examine() if line.cure)


def test_it_names_what_really_loads(capsys):
    status, printed = main(["doctor"]), capsys.readouterr().out
    assert f"torch: {torch.__version__}" in printed and "running on CPUExecutionProvider" in printed
    assert status == ("✕" in printed)


def test_both_runtimes_and_a_missing_package(monkeypatch):
    monkeypatch.setattr(doctor, "_version", lambda package: "7.0.1")
    monkeypatch.setitem(doctor._NEEDED, "no_such_package", "nothing")
    assert all(cure in breakages() for cure in ("pip uninstall -y", "pip install no_such_package", "ipykernel"))
    assert main(["doctor"]) == 1


@pytest.mark.parametrize(("build", "cure"), [(None, "Install a CUDA build"), ("13.0", "CUDA 13.0 or later")])
def test_a_driver_that_torch_cannot_use(build, cure, monkeypatch):
    monkeypatch.setattr(doctor.shutil, "which", lambda program: program)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    assert cure in breakages()


def test_widgets_that_jupyterlab_cannot_draw(monkeypatch):
    monkeypatch.setattr(doctor, "_version", {"ipywidgets": "7.7.1", "jupyterlab_widgets": "3.0.17"}.get)
    assert "--upgrade ipywidgets" in breakages()


def test_a_gpu_with_no_triton_and_a_provider_that_does_not_load(monkeypatch):
    monkeypatch.setattr(doctor, "_has_gpu", lambda: True)
    monkeypatch.setattr(doctor, "_version", lambda package: None)
    monkeypatch.setattr(doctor, "_provider", lambda wanted: "CPUExecutionProvider")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    assert all(cure in breakages() for cure in ("pip install triton", "the CUDA provider does not load"))


@pytest.mark.parametrize(
    ("torch_cuda", "runtime_cuda", "cure"),
    [
        ("12.8", "13.0", 'uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu>=1.22,<1.27"'),
        ("13.0", "12.8", 'pip install "onnxruntime-gpu>=1.27"'),
        ("13.0", None, 'pip install "onnxruntime-gpu>=1.27"'),
        ("12.6", "12.8", "It needs 12.8 or later"),
        ("12.9", "12.8", 'pip install "onnxruntime-gpu[cuda,cudnn]>=1.22,<1.27"'),
        ("11.8", "13.0", "No wheel is known to fit"),
    ],
)
def test_the_install_line_fits_torchs_cuda(torch_cuda, runtime_cuda, cure, monkeypatch):
    monkeypatch.setattr(doctor, "_has_gpu", lambda: True)
    monkeypatch.setattr(doctor, "_provider", lambda wanted: "CPUExecutionProvider")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"] * bool(runtime_cuda))
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "cuda_version", runtime_cuda, raising=False)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    assert cure in breakages() and f"torch brings CUDA {torch_cuda}" in breakages()
