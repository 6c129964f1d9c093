"""Whether OpenVINO's threads change the other variants' times, when it runs in the same process and the same rounds.

Two processes take turns. In one, a variant's calls follow OpenVINO's at once; the other never loads it.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import announce, ratio
from processes import Contestant, Processes

import workbench as wb
from workbench.data.calibration import own_calibration
from workbench.data.inputs import prepare

sys.path.append(str(Path(__file__).parents[1] / "extensions/openvino"))
MODEL, CALLS = "sentence-transformers/all-MiniLM-L6-v2", 8


def build(with_openvino: bool) -> Contestant:
    torch.set_grad_enabled(False)
    subject = wb.load(MODEL, device="cpu")
    batch = min(prepare(subject, None, 1, None).batches, key=lambda batch: abs(batch["input_ids"].numel() - 20))
    models = {"transformers": subject.model, "jagged": wb.jagged.substitute(subject.model)}
    before: Callable[..., Any] = models["jagged"]  # so that the cores are as awake in one process as in the other
    if with_openvino:
        import workbench_openvino

        before = workbench_openvino.FLOAT32.optimize(subject.model, own_calibration(subject, None))

    def after_the_other(model: Callable[..., Any]) -> float:
        before(**batch)
        start = time.perf_counter()
        for _ in range(CALLS):
            model(**batch)
        return time.perf_counter() - start

    return Contestant(
        {name: [partial(after_the_other, model)] for name, model in models.items()}, None, times_itself=True
    )


if __name__ == "__main__":
    announce(torch.device("cpu"))
    processes = Processes({"alone": partial(build, False), "beside OpenVINO": partial(build, True)})
    for work in ("transformers", "jagged"):
        speed = ratio(processes.times(work, 100), "beside OpenVINO", "alone")[1]
        print(f"{work}, on {CALLS} single queries: beside OpenVINO it has {speed} its speed alone")
    processes.close()
