"""Noticing that something else was using the machine."""

import itertools
import math
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from small_models import encoder, ragged

import workbench as wb
from workbench.measure.environment import exclusive
from workbench.measure.timing.noise import NoiseMonitor
from workbench.runs.operators.case import OperatorCase
from workbench.runs.operators.compare import compare_operator

CPU = torch.device("cpu")


def notes(*rounds_ms):
    return " ".join(NoiseMonitor(CPU).noise(*rounds_ms).notes)


def test_spread_rounds_are_noise():
    assert "time varied by" in notes([10, 10.2, 9.9, 30]) and not notes([10, 10.2, 9.9, 10.1, 30])


def test_a_stall_in_a_variant_is_noise_only_if_it_blurs_the_median():
    steady, stalled = [10.0] * 8, [3.0] * 7 + [7.5]
    assert "within a factor of 2.5" in notes(steady, steady, stalled)
    assert not notes(steady * 2, stalled + [3.0] * 8, [])


@pytest.fixture
def machine(monkeypatch):
    """Make the clocks those of 4 processors, of which others take `cores`, while our threads wait this share."""

    def busy(cores, waiting):
        ticks = itertools.count()
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
        monkeypatch.setattr(NoiseMonitor, "_clocks", lambda _: next(ticks) * np.array([1, cores, waiting]))

    return busy


@pytest.mark.parametrize(
    ("threads", "cores", "waiting", "noisy", "starved"),
    [
        (4, 0.1, 0.5, False, False),  # our own threads kept each other waiting
        (4, 0.6, 0.5, True, True),
        (4, 0.6, math.nan, True, True),
        (4, 1.0, 0.0, True, False),  # the pool was idle
        (2, 2.0, 0.5, True, False),
        (1, 3.9, 0.9, True, False),  # one thread is slowed as much in every variant
    ],
)
def test_a_thread_pool_is_starved_when_others_take_its_cores(machine, threads, cores, waiting, noisy, starved):
    machine(cores, waiting)
    with exclusive(CPU, threads):
        list((monitor := NoiseMonitor(CPU)).during(iter([1.0])))
        assert (monitor.noise().noisy, monitor.noise().starved) == (noisy, starved)


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.slow
def test_every_kind_of_run_warns_and_a_starved_one_names_no_winner(machine, threads, stopped, tmp_path):
    def instant(model):
        answers = {}
        return lambda **batch: (
            answers.get(key := str(batch["input_ids"].tolist())) or answers.setdefault(key, model(**batch))
        )

    def watch(message):
        if stopped and ("round 2" in message or message == "a point"):
            stop.set()

    machine(cores=2, waiting=1)
    model, starved, warning = encoder(num_hidden_layers=1), threads > 1, "unreliable" if threads > 1 else "noisy"
    model.register_forward_hook(lambda *_: time.sleep(0.02))
    options = {"threads": threads, "device": "cpu", "stop": (stop := threading.Event())}
    report = wb.compare(model, [instant], ragged(model), watch=lambda step: watch(step.message), **options)
    stop.clear()
    curves = wb.sweep(model, [instant], batch_size=[1, 2], length=4, watch=lambda _: watch("a point"), **options)
    stop.clear()
    with exclusive(CPU, threads):
        operator = compare_operator(OperatorCase("jagged_attention", 6, 5, 8), lambda text, *_: watch(text), stop)

    for found in (report, curves, operator):
        assert found.noisy and found.complete != stopped and warning in found.verdict
    for found in (wb.Report.load(report.save(tmp_path / "run.json")), curves.points[0], operator):
        assert found.starved == starved and "other processes took 50%" in found.notes[-1]
    if starved:
        assert report.winner is curves.points[0].winner is None
        assert not any(re.search(r"×|fastest", found.verdict) for found in (report, curves, operator))
        assert all("too few cores were free" in found.verdict for found in (report, curves, operator))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the wait for a core")
def test_real_processes_starve_a_real_pool(monkeypatch):
    monkeypatch.setattr("workbench.measure.timing.SAMPLE_S", 0.3)
    cpus, spin = len(os.sched_getaffinity(0)), [sys.executable, "-c", "while True: pass"]
    with ExitStack() as stack:
        for _ in range(2 * cpus):
            stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
        report = wb.compare(
            model := encoder(num_hidden_layers=1), ["jagged"], ragged(model), threads=cpus + 1, device="cpu"
        )
    assert report.starved and report.winner is None
