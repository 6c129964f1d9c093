"""Triton compiles a kernel at its first launch, which fails on some GPUs, drivers and C compilers."""

import warnings

import torch

from workbench.errors import explain

FAILED = "a Triton kernel failed to compile or launch"
CAPTURE_FAILED = "capturing a CUDA graph failed"


def is_before_ampere(device: torch.device) -> bool:
    """Triton does not support such a GPU. Its kernels may run there, but with no tensor cores."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


class TritonAttempt:
    """Around launches that have a fallback. An error in them becomes `failure`, and a warning that names `instead`."""

    def __init__(self, instead: str) -> None:
        self._instead, self.failure = instead, ""

    def __enter__(self) -> "TritonAttempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        # It may be of any type: Triton's own, its passes', or that of a program which it starts.
        if isinstance(error, Exception) and not isinstance(error, torch.OutOfMemoryError):
            self.failure = f"{FAILED} ({explain(error)[:200]})"
            warnings.warn(f"Falling back to {self._instead}, as {self.failure}.", stacklevel=2)
        return bool(self.failure)
