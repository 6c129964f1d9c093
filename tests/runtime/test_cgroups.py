"""A container's limits, read from folders that are laid out as Linux lays them out."""

import math

import numpy as np
import pytest
import torch

from workbench.measure.environment import SETTINGS, exclusive, hardware
from workbench.measure.timing.noise import NoiseMonitor
from workbench.models.devices import free_bytes
from workbench.runtime import cgroups

CPU = torch.device("cpu")
V1 = "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/"


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")

    def write(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("membership", "files", "left"),
    [
        ("0::/", {"memory.max": 900, "memory.current": 500, "memory.stat": "active_file 50\ninactive_file 20"}, 470),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 900, "job/memory.current": 100}, 800),
        ("0::/a/b", {"a/b/memory.max": 500, "a/memory.max": 900, "a/memory.current": 800}, 100),
        ("0::/", {"memory.max": 900, "memory.current": 901}, 0),
        (V1, {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 300}, 600),
        (V1, {"memory/docker/abc/memory.limit_in_bytes": 900, "memory/memory.limit_in_bytes": 2**63 - 4096}, 900),
    ],
)
def test_free_memory_is_what_the_tightest_group_has_left(lay_out, membership, files, left):
    lay_out(membership, files)
    assert free_bytes(CPU) == left


@pytest.mark.parametrize(
    ("membership", "files", "quota", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5, 2),
        (V1, {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 0.5, 1),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, math.inf, 4),
    ],
)
def test_a_run_keeps_to_the_cpu_quota_unless_it_is_given_threads(lay_out, membership, files, quota, threads):
    lay_out(membership, files)
    assert cgroups.cpu_quota() == quota
    with SETTINGS["number of threads"].at(4):
        with exclusive(CPU):
            assert torch.get_num_threads() == threads
        with exclusive(CPU, 3), exclusive(CPU):
            assert torch.get_num_threads() == 3
        assert torch.get_num_threads() == 4


def test_a_system_without_groups_has_no_limits(lay_out):
    assert cgroups.memory_left() == cgroups.cpu_quota() == math.inf and "quota" not in hardware(CPU)


@pytest.mark.parametrize(("paused", "starved"), [("throttled_usec 600000", True), ("throttled_time 600000", False)])
def test_a_run_that_its_quota_pauses_is_starved(lay_out, monkeypatch, paused, starved):
    def rounds():
        lay_out("0::/", {"cpu.stat": paused})
        seconds[0] += 1
        yield 1.0

    seconds = np.zeros(3)
    lay_out("0::/", {"cpu.max": "50000 100000"})
    monkeypatch.setattr(NoiseMonitor, "_clocks", lambda _: seconds.copy())
    with exclusive(CPU, 2):
        list((monitor := NoiseMonitor(CPU)).during(rounds()))
        noise = monitor.noise()
    assert noise.starved == ("CPU quota of 0.5" in " ".join(noise.notes)) == starved
