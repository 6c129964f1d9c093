"""Devices and dtypes, from the names that users give them."""

import psutil
import torch

from workbench.errors import BadArgument
from workbench.runtime import cgroups
from workbench.variants import FLOATS, PRECISIONS

OTHER_ACCELERATORS = ("mps", "xpu")
DTYPES = {name: getattr(torch, full) for full in FLOATS for name in (full, PRECISIONS[full])}  # "float16" or "fp16"


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind in OTHER_ACCELERATORS:
        raise BadArgument(f"The workbench runs on a CPU or an NVIDIA GPU, and not on {kind}. Pass device='cpu'.")
    if kind != "cuda" or (index and not index.isdigit()):
        raise BadArgument(f"Unknown device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        cause = "no NVIDIA GPU is visible" if torch.version.cuda else "this is a CPU build of torch"
        raise BadArgument(f"Cannot use {name}: {cause}. Choose cpu.")
    if index and int(index) >= torch.cuda.device_count():
        raise BadArgument(f"Cannot use {name}: the last GPU here is cuda:{torch.cuda.device_count() - 1}.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.float16 if device.type == "cuda" else torch.float32
    dtype = DTYPES.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise BadArgument(f"Unknown dtype {name!r}. Choose auto, float32, float16 or bfloat16.")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_names() -> list[str]:
    """GPUs first."""
    return [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(min(psutil.virtual_memory().available, cgroups.memory_left()))
