"""A server that prepares a model and then forks, in its own process. It takes a model's folder and an empty one."""

import gc
import os
import signal
import sys
import threading
from pathlib import Path

import torch

import workbench as wb

CPU = torch.device("cpu")
torch.set_grad_enabled(False)
subject = wb.load(sys.argv[1], device="cpu")
batch = subject.processor(["the soup was cold " * 12] * 64, return_tensors="pt")
expected = subject.model(**batch).logits  # this starts OpenMP's threads


def serve(name, make, tolerance=1e-4):
    """The worker and then the parent must answer, on all their threads. `make` gives the model."""

    def answer():
        torch.testing.assert_close(make()(**batch)["logits"], expected, atol=tolerance, rtol=0)
        assert torch.get_num_threads() == 2

    if not (worker := os.fork()):
        signal.alarm(40)
        answer()
        models.clear()
        gc.collect()
        os._exit(0)
    assert os.waitpid(worker, 0)[1] == 0, f"{name}: the worker hung or failed"
    print(name, "answered", flush=True)
    return answer


models = [subject.model]
serve("plain", lambda: models[0])()

from workbench.kernels import machine  # noqa: E402 - loading alone must have been enough so far
from workbench.measure.environment import exclusive  # noqa: E402

conversions = {"jagged": wb.jagged.substitute, "bettertransformer": wb.bettertransformer.convert}
conversions["onnx"] = lambda _: wb.onnx.load(wb.onnx.export(subject, Path(sys.argv[2], "model.onnx")), "cpu")
if machine.host():
    conversions["int8"] = lambda model: wb.jagged.substitute(model, "int8", dict(batch))
for name, convert in conversions.items():
    models[0] = convert(subject.model)
    for state in ("cold", "warmed up"):
        serve(f"{name}, {state},", lambda: models[0], 0.2 if name == "int8" else 1e-4)()

holding, done = threading.Event(), threading.Event()


def measure():
    with exclusive(CPU):
        holding.set()
        done.wait()


threading.Thread(target=measure, daemon=True).start()
holding.wait()
serve("converted while the parent measures", lambda: wb.jagged.substitute(subject.model))
done.set()
