"""What really loads on this machine, and the usual breakages with their cures."""

import platform
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, metadata

from workbench import onnxruntime_wheel
from workbench.errors import explain

_NEEDED = {
    "transformers": "everything",
    "onnx": "ONNX export",
    "onnxscript": "ONNX export of traced models",
    "av": "reading audio",
    "soxr": "resampling audio",
    "plotly": "charts",
    "ipywidgets": "the panel",
    "anywidget": "the panel",
    "jupyterlab": "workbench lab",
}


@dataclass(frozen=True)
class Line:
    subject: str
    found: str
    cure: str = ""  # only a breakage has one

    def __str__(self) -> str:
        return f"{'✕' if self.cure else '✓'} {self.subject}: {self.found}" + (f"\n    {self.cure}" if self.cure else "")


def examine() -> Iterator[Line]:
    yield Line("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    checks: dict[str, Callable[[], Iterator[Line]]] = {"torch": _torch, "onnxruntime": _onnxruntime, "triton": _triton}
    for name, check in (checks | {"llvmlite": _our_kernels}).items():
        try:
            yield from check()
        except Exception as error:
            cure = f"Install it again: pip install --force-reinstall {name}"
            yield Line(name, f"does not load. {explain(error)}", cure)
    for name, purpose in _NEEDED.items():
        try:
            import_module(name)
            yield Line(name, metadata.version(name))
        except Exception as error:
            yield Line(name, f"does not load. {explain(error)}", f"It is needed for {purpose}: pip install {name}")
    if (_version("ipykernel") or "").startswith("7.0."):
        yield Line("ipykernel", "7.0 raises on widget updates from a thread", "pip install --upgrade ipykernel")
    if (_version("ipywidgets") or "").startswith("7.") and (_version("jupyterlab_widgets") or "").startswith("3."):
        cure = "Outside Colab, pip install --upgrade ipywidgets"
        yield Line("ipywidgets", "JupyterLab draws no widget of version 7 through jupyterlab_widgets 3", cure)


def _torch() -> Iterator[Line]:
    import torch

    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "a CPU build"
    yield Line("torch", f"{torch.__version__}, {build}")
    yield Line("cpu", f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    with warnings.catch_warnings(record=True, action="always") as caught:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count and not shutil.which("nvidia-smi"):
        yield Line("cuda", "no NVIDIA driver here, so runs are on the CPU")
    elif not count and not torch.version.cuda:
        yield Line("cuda", "there is an NVIDIA driver, but this torch cannot use it", "Install a CUDA build of torch.")
    elif not count:
        cause = " ".join(str(warning.message) for warning in caught) or "No device is visible."
        cure = f"Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.version.cuda} or later."
        cure += " If not, update the driver or install an older build."
        yield Line("cuda", f"torch sees no GPU. {cause}", cure)
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        about = f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, sm_{gpu.major}{gpu.minor}"
        try:
            square = torch.ones(8, 8, device=f"cuda:{index}")
            (square @ square).cpu()
            yield Line(f"cuda:{index}", about)
        except RuntimeError as error:
            yield Line(
                f"cuda:{index}", f"{about}, but no kernel runs. {explain(error)}", "Install a torch built for it."
            )


def _onnxruntime() -> Iterator[Line]:
    wheels = [name for name in ("onnxruntime", "onnxruntime-gpu") if _version(name)]
    cuda = import_module("torch").version.cuda
    if wheels[1:]:
        wanted = onnxruntime_wheel.requirement(cuda) or "onnxruntime-gpu"
        cure = f'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "{wanted}"'
        yield Line("onnxruntime", "both onnxruntime and onnxruntime-gpu are installed, and overwrite each other", cure)
    import onnxruntime

    yield Line("onnxruntime", f"{onnxruntime.__version__}, running on {_provider('CPUExecutionProvider')}")
    if not _has_gpu():
        return
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        yield Line("onnxruntime on cuda", "this is the wheel for CPUs", onnxruntime_wheel.cure(cuda, None))
        return
    onnxruntime.preload_dlls()
    if _provider("CUDAExecutionProvider") == "CUDAExecutionProvider":
        yield Line("onnxruntime on cuda", "CUDAExecutionProvider loads")
    else:
        cure = onnxruntime_wheel.cure(cuda, onnxruntime.cuda_version)
        yield Line("onnxruntime on cuda", "the CUDA provider does not load", cure)


def _provider(wanted: str) -> str:
    """The one that runs a graph when this one is asked for: a provider that cannot load is passed over silently."""
    import numpy as np
    import onnx.parser
    import onnxruntime

    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, [wanted])
    session.run(None, {"x": np.ones(1, np.float32)})
    return session.get_providers()[0]


def _triton() -> Iterator[Line]:
    if not (version := _version("triton")):
        cure = "pip install triton, on Linux. Without it, jagged runs on PyTorch's operators." if _has_gpu() else ""
        yield Line("triton", "not installed" + ("" if cure else ", and not needed without a GPU"), cure)
        return
    import_module("triton")
    if _has_gpu() and not any(map(shutil.which, ("cc", "gcc", "clang"))):
        yield Line(
            "triton", f"{version}, but there is no C compiler", "Install gcc: Triton builds its launchers with it."
        )
    else:
        yield Line("triton", version)


def _our_kernels() -> Iterator[Line]:
    from workbench.kernels import machine

    yield Line("llvmlite", metadata.version("llvmlite"))
    if not (reason := machine.unsupported_reason()):
        yield Line("our cpu kernels", f"for {machine.host()}")
        return
    cure = "Please report it, with the file that `workbench selftest --only jagged` writes."
    yield Line("our cpu kernels", f"PyTorch's operators run instead, as {reason}", cure * bool(machine.trial_failure()))


def _has_gpu() -> bool:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return bool(import_module("torch").cuda.is_available())
    return False


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
