"""An int8 folder on our kernels, where it is deployed: on other CPUs, in containers, and in a server's workers."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from small_models import encoder, word_tokenizer
from targets import HOST, INTEL_MAC, LINUX_ON_ARM, MAC, arm_command

import workbench as wb
from workbench.errors import WorkbenchError
from workbench.runtime.folder import Folder
from workbench.runtime.kernels.arm import Neon
from workbench.runtime.kernels.x86 import X86

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not isinstance(HOST, X86), reason="needs x86-64 Linux"),
    pytest.mark.filterwarnings("ignore:The model names no pooling"),
]
TEXTS = ["thanks", "The soup was cold.", *["the ferry leaves at seven so bring a coat " * count for count in (2, 5, 6)]]
# Each program starts with this, in a folder's copy. `compiled` lists the kernels that were not found on disk.
START = f"""
import json, os, signal, sys, threading, time
sys.path.insert(0, sys.argv[1])
import run
signal.alarm(170)
compiling, compiled, TEXTS = run._runtime("kernels.compiling"), [], {TEXTS}
compile_kernel = compiling.machine_code
compiling.machine_code = lambda *given: compiled.append(given[-1]) or compile_kernel(*given)
tokens = lambda: [row for each in run.answers(TEXTS) for row in each["token_embeddings"]]
others = lambda: sorted(set(map(int, os.listdir("/proc/self/task"))) - {{os.getpid()}})
say = lambda *found: print(json.dumps(found), flush=True)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, and the embedding that the measured model gave each token."""
    tokenizer = word_tokenizer()
    subject = wb.load(encoder(vocab_size=len(tokenizer), num_hidden_layers=2), tokenizer, device="cpu")
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr("workbench.measure.timing.BUDGET_S", 0.0)
        best = wb.optimize(subject, max_drop=0.5, optimizations="jagged:int8")
        folder = best.save(tmp_path_factory.mktemp("saved") / "folder", name="jagged:int8")
    return folder, [row for each in Folder(folder).answers(TEXTS) for row in each["token_embeddings"]]


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "copy")


def run(folder, program, python=sys.executable, environment=os.environ, **more):
    """What the program said last. It has an empty cache of its own, and no threads but ours."""
    own = {"XDG_CACHE_HOME": str(folder.with_name("cache")), "OMP_NUM_THREADS": ""}
    own |= {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    command, environment = [python, "-c", START + program, folder], environment | own | more
    ran = subprocess.run(command, env=environment, cwd=folder.parent, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("triple", "target"),
    [pytest.param(LINUX_ON_ARM, Neon(), marks=pytest.mark.exhaustive), (MAC, Neon(dotprod=True)), (INTEL_MAC, X86(8))],
    ids=str,
)
def test_another_cpu_gives_the_same_answers(saved, folder, triple, target):
    """ARM is qemu's. A Mac's machine code is loaded and run on Linux, without the calls that only Linux has."""
    program = (
        "run.load(2); say(tokens(), run.MODEL.load().backend.describe(), compiled, open('/proc/self/maps').read())"
    )
    if triple != LINUX_ON_ARM:
        other = "import mmap; del os.sched_getaffinity, mmap.MADV_HUGEPAGE; run._runtime('cores').usable_cores()\n"
        program = f"{other}compiling.binding.get_process_triple = lambda: {triple!r}\n{program}"
    python = arm_command(target) if isinstance(target, Neon) else ()
    tokens, ran, compiled, libraries = run(folder, program, *python, ATEN_CPU_CAPABILITY="avx2")
    assert f"int8 kernels for {target}" in ran and compiled and "libgomp" not in libraries
    # Only x86 attends in int16. With that alike, all that differs is a value on a half that is rounded the other way.
    (alike,) = run(folder, f"run._runtime('kernels.x86').X86.has_int16 = {target.has_int16}; say(tokens())")
    for expected, most in ((alike, 1e-5), (saved[1], 0.005)):
        errors = np.linalg.norm(np.subtract(tokens, expected), axis=1) / np.linalg.norm(expected, axis=1)
        assert np.median(errors) < most and errors.max() < 0.02


def test_kernels_are_kept_and_a_damaged_one_is_compiled_again(saved, folder):
    assert run(folder, "say(tokens(), compiled)") == [saved[1], []]
    empty, short, changed, swapped, other, *_ = files = sorted((folder / "kernels").iterdir())
    content = changed.read_bytes()
    damage = {empty: b"", short: short.read_bytes()[:-9], swapped: other.read_bytes()}
    for file, damaged in (damage | {changed: content[:200] + bytes([content[200] ^ 1]) + content[201:]}).items():
        file.write_bytes(damaged)
    assert run(folder, "say(tokens(), sorted(compiled))") == [saved[1], [file.name for file in files[:4]]]
    assert run(folder, "say(tokens(), compiled)") == [saved[1], []] and not folder.with_name("cache").exists()


def test_a_folder_that_cannot_be_written_to_uses_the_users_cache_or_none(saved, folder):
    count = len(list((folder / "kernels").iterdir()))
    shutil.rmtree(folder / "kernels")
    (folder / "kernels").touch()  # this stops root too, which a folder's permissions do not
    program, homeless = "say(tokens(), len(compiled))", "os.path.expanduser = str\n"
    assert run(folder, homeless + program, XDG_CACHE_HOME="") == [saved[1], count]
    assert list(folder.parent.iterdir()) == [folder]
    assert [run(folder, program) for _ in range(2)] == [[saved[1], count], [saved[1], 0]]


QUOTA = """
cgroups, os.sched_getaffinity = run._runtime("cgroups"), lambda _: range(64)
cgroups._MOUNT, cgroups._MEMBERSHIP = run.FOLDER, run.FOLDER / "membership"
cgroups._MEMBERSHIP.write_text("0::/"), (run.FOLDER / "cpu.max").write_text("450000 100000")
"""
ONE_CORE = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"


@pytest.mark.parametrize(
    ("before", "options", "named", "threads"),
    [(ONE_CORE, [], "", 1), (ONE_CORE, ["--threads", "3"], "5", 3), ("", [], "5", 5), (QUOTA, [], "", 4)],
    ids=["affinity", "--threads", "OMP_NUM_THREADS", "quota"],
)
def test_it_starts_the_threads_that_it_was_given_on_the_cores_that_it_was_given(
    folder, before, options, named, threads
):
    cores = "[open(f'/proc/self/task/{each}/status').read().split('Cpus_allowed:')[1].split()[0] for each in every]"
    program = f"{before}assert not run.main({[*options, 'thanks']}); every = [os.getpid(), *others()]; say(*{cores})"
    found = run(folder, program, OMP_NUM_THREADS=named)
    assert found == [found[0]] * threads and (before != ONE_CORE or int(found[0].replace(",", ""), 16).bit_count() == 1)


def test_an_idle_thread_sleeps_and_is_woken(saved, folder):
    program = """
def asleep():
    while "State:\\tS" not in (status := open(f"/proc/self/task/{worker}/status").read()):
        time.sleep(0.01)
    return status.split("ctxt_switches")[1:]  # how often it has left its core

run.load(2), run.answer("thanks")
(worker,) = others()
first, _, second = asleep(), time.sleep(0.3), asleep()
say(first == second, tokens(), asleep() != second)
"""
    assert run(folder, program) == [True, saved[1], True]


def test_workers_that_are_forked_in_the_middle_of_a_call_answer_on_threads_of_their_own(saved, folder):
    program = """
run.load(2)
expected, done = tokens(), threading.Event()
def serve():
    while not done.is_set():
        run.answer(TEXTS[-1])

(server := threading.Thread(target=serve)).start()
statuses = []
for _ in range(10):
    time.sleep(0.005)
    if not (worker := os.fork()):
        signal.alarm(20)
        os._exit(0 if tokens() == expected and len(others()) == 1 else 1)
    statuses.append(os.waitpid(worker, 0)[1])
done.set(), server.join()
say(statuses, tokens())
"""
    assert run(folder, program) == [[0] * 10, saved[1]]


def test_a_release_of_tokenizers_with_another_interface_is_named(saved, monkeypatch):
    monkeypatch.setattr("tokenizers.Tokenizer", object)
    with pytest.raises(WorkbenchError, match=r"too new for this folder\. Install its requirements\.txt"):
        Folder(saved[0]).load()
