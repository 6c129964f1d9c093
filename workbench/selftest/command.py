"""Run the checks, print a line for each, and save them."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from workbench import doctor
from workbench.errors import BadArgument
from workbench.files import as_path, free_name, staged
from workbench.measure import environment
from workbench.models.devices import choose_device
from workbench.selftest.checks import checks_for
from workbench.selftest.isolation import OUT_OF_TIME, Check, Outcome, run_checks
from workbench.units import duration

FORMAT = 1
FAILED, INCOMPLETE = 1, 3  # exit statuses; 2 is for a wrong argument
SECONDS = 440  # for all the checks, which leaves the command under 8 minutes


def selftest(device_name: str, file: str | None, only: Sequence[str]) -> int:
    """Returns the exit status. The file is written after each check, so an interrupt keeps what was found."""
    deadline, device = time.monotonic() + SECONDS, choose_device(device_name)
    checks = list(checks_for(device))
    paths = list(dict.fromkeys(check.path for check in checks))
    if unknown := [name for name in only if name not in paths]:
        raise BadArgument(f"There is no path {unknown[0]!r}. Choose from {', '.join(paths)}.")
    path = as_path(file or free_name("selftest", ".json"))
    rows: list[dict] = []
    record = {
        "selftest_format": FORMAT,
        "created": environment.now(),
        "device": str(device),
        "hardware": environment.hardware(device),
        "versions": environment.versions(),
        "doctor": _examined(),
        "complete": False,
        "checks": rows,
    }
    _save(record, path)
    print(f"{record['hardware']}. Weights are random, and times are rough. Each × is our speed over a peer's.")
    told: set[str] = set()
    chosen = [check for check in checks if check.path in (only or paths)]
    for check, outcome in run_checks(chosen, deadline - time.monotonic()):
        rows.append({"path": check.path, "case": check.case, "dtype": check.dtype, **asdict(outcome)})
        _save(record, path)
        print(_line(check, outcome, told), flush=True)
    unfinished = list(dict.fromkeys(row["path"] for row in rows if row["reason"].startswith(OUT_OF_TIME)))
    _save(record | {"complete": not unfinished}, path)
    counts = Counter(row["status"] for row in rows)
    advice = " Attach it to a bug report." if counts["fail"] else ""
    print(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped. Saved {path}.{advice}")
    if unfinished:
        print(f"It is incomplete, as the time ran out. For the rest, run it with --only {' '.join(unfinished)}.")
    if device.type == "cpu":
        print("The CUDA paths did not run, as the device is the CPU.")
    return FAILED if counts["fail"] else INCOMPLETE if unfinished else 0


def _examined() -> list[str]:
    """The doctor's lines. It runs kernels and loads providers, which can crash, so it has a process too."""
    ((_, outcome),) = run_checks([Check("doctor", "", "", _examine)], SECONDS)
    return outcome.details or [f"✕ doctor: {outcome.reason}", outcome.log]


def _examine() -> Outcome:
    return Outcome("pass", details=[str(line) for line in doctor.examine()])


def _save(record: dict, path: Path) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps(record, indent=1), encoding="utf-8")


def _line(check: Check, outcome: Outcome, told: set[str]) -> str:
    """`told` has the reasons for skips that were printed before, so that a long one is printed once."""
    text = outcome.reason
    if outcome.latency_ms:
        speedups = ", ".join(f"{speedup:.2f}× {peer}" for peer, speedup in outcome.speedups.items())
        text = f"{duration(outcome.latency_ms):>8}  {speedups}"
    elif outcome.status == "skip":
        text = text.partition(". ")[0].rstrip(".") + "." if text in told else text
        told.add(outcome.reason)
    status = "FAIL" if outcome.status == "fail" else outcome.status
    return f"{status}  {check.path:23}{check.case:17}{check.dtype:9}{text}"
