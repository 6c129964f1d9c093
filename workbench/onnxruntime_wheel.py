"""Which build of ONNX Runtime works beside a build of torch. `make lab` runs this with nothing but torch installed."""

# From the table of requirements of ONNX Runtime's CUDA provider: PyPI's wheels need CUDA 13 from 1.27 on, and
# CUDA 12.8 or a later 12 before that. All use cuDNN 9, as torch does.
_BY_CUDA = {12: "onnxruntime-gpu>=1.22,<1.27", 13: "onnxruntime-gpu>=1.27"}
_OLDEST_CUDA = (12, 8)


def requirement(cuda: str | None) -> str:
    """For torch's CUDA version, such as "12.8". Empty where no wheel is known to fit."""
    return _BY_CUDA.get(int(cuda.split(".")[0]), "") if cuda else ""


def cure(torch_cuda: str | None, runtime_cuda: str | None) -> str:
    """What to do when the CUDA provider does not load. `runtime_cuda` is None for a wheel that has none."""
    built = f"is built for CUDA {runtime_cuda}" if runtime_cuda else "has no CUDA provider"
    found = f"This ONNX Runtime {built}, and torch brings CUDA {torch_cuda}."
    if not (torch_cuda and (wanted := requirement(torch_cuda))):
        return f"{found} No wheel is known to fit that. Install a torch that is built for CUDA 12.8 or 13."
    if not runtime_cuda or requirement(runtime_cuda) != wanted:
        return f'{found} Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install "{wanted}"'
    if tuple(map(int, torch_cuda.split("."))) < _OLDEST_CUDA:
        return f"{found} It needs 12.8 or later. Install a torch that is built for CUDA 12.8 or 13."
    return f'{found} They fit, so a library is missing. Run: pip install "{wanted.replace("gpu", "gpu[cuda,cudnn]")}"'


if __name__ == "__main__":
    import torch

    print(requirement(torch.version.cuda))
