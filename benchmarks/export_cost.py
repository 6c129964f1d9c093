"""The time and peak memory of exporting whisper-small, probe included, in a fresh process. For Linux."""

import resource
import tempfile
import time
from pathlib import Path

import torch
from common import announce

import workbench as wb

if __name__ == "__main__":
    announce(torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subject = wb.load("openai/whisper-small", device="cpu")
        size = wb.onnx.export(subject, Path(folder, "model.onnx")).stat().st_size
        seconds = time.perf_counter() - start
    weights = sum(parameter.nbytes for parameter in subject.model.parameters())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / weights
    print(f"The file is {size / weights:.2f}× the weights' {weights / 1e6:.0f} MB.")
    print(f"target: under 60 s, loading included: {seconds:.0f} s, {'met' if seconds < 60 else 'MISSED'}")
    print(f"target: the whole process peaks under 3× the weights: {peak:.2f}×, {'met' if peak < 3 else 'MISSED'}")
