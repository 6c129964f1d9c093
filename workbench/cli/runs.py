"""The commands that measure: `compare`, `sweep`, `optimize` and `capacity`."""

import argparse
import math
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import workbench as wb
from workbench.errors import BadArgument
from workbench.files import as_path, check_folder
from workbench.variants import VARIANTS

if TYPE_CHECKING:
    from workbench.report.api import Capacity, Curves, Report
    from workbench.runs.work import Progress


def add_commands(commands: Any, model: argparse.ArgumentParser, search: argparse.ArgumentParser) -> None:
    files = argparse.ArgumentParser(add_help=False)
    add = files.add_argument
    add("--inputs", metavar="PATH", help="texts, a table, audio or images (default: the built-in sample)")
    add("--text", metavar="COLUMN", help="the table's column of texts")
    add("--pair", metavar="COLUMN", help="the table's column of second texts")
    add("--sheet", metavar="NAME", help="of a spreadsheet (default: the first that has the columns)")
    either = files.add_mutually_exclusive_group().add_argument
    either("--header", type=int, metavar="N", help="the row that names the columns (default: the first)")
    either("--no-header", dest="header", action="store_const", const=False, help="the columns are then 1, 2, ...")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--html", type=Path, metavar="FILE", help="save the results as one page that opens offline")
    shared = argparse.ArgumentParser(add_help=False, parents=[model, search, files])
    add = shared.add_argument
    add("--max-drop", type=float, metavar="X", help="the quality that a lossy variant may lose: 0.02 is 2%%")
    add("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    add("--dtype", default="auto", metavar="T", help="auto, float32, float16 or bfloat16")
    add("--threads", type=int, metavar="N", help="on a CPU (default: torch's)")

    chosen = argparse.ArgumentParser(add_help=False, parents=[shared])
    chosen.add_argument("--only", metavar="A,B", help=f"of {', '.join(sorted(VARIANTS))}, and plug-ins")
    sampled = argparse.ArgumentParser(add_help=False)
    add = sampled.add_argument
    add("--label", metavar="COLUMN", help="the table's column of right answers")
    add("--sample", default="auto", metavar="N", help="how many inputs to check, or all")
    add("--max-length", type=int, metavar="N", help="truncate texts to so many tokens (default: the model's limit)")
    add("--no-chat-template", action="store_true", help="give a chat model plain texts as they are")

    optimize = commands.add_parser("optimize", parents=[chosen, sampled], help="find the fastest model, and save it")
    add = optimize.add_argument
    add("rivals", nargs="*", metavar="MODEL", help="further models for the same task, to hold against the first")
    add("--goal", default="throughput", choices=("throughput", "latency"), help="many inputs at once, or one at a time")
    add("--out", type=Path, required=True, metavar="FOLDER", help="where to save it, with its run.py")
    optimize.set_defaults(run=_optimize)

    capacity = commands.add_parser("capacity", parents=[files], help="find how many requests a second a folder answers")
    add = capacity.add_argument
    add("folder", metavar="FOLDER", help="one that optimize or export saved")
    add("--p95-ms", type=float, required=True, metavar="MS", help="the time within which 95%% must be answered")
    add("--threads", type=int, metavar="N", help="how many cores to use (default: all)")
    add("--max-new-tokens", type=int, metavar="N", help="the most that a generator writes (default: the folder's)")
    capacity.set_defaults(run=_capacity, label=None)

    compare = commands.add_parser(
        "compare", parents=[chosen, sampled], help="check the answers and the speed of optimizations"
    )
    add = compare.add_argument
    add("--batch-size", type=int, default=32, metavar="N", help="default: 32")
    add("--sort", action="store_true", help="put texts of similar length in a batch, as an offline job can")
    add("--budget-ms", type=float, metavar="MS", help="the time within which 95%% of batches must be answered")
    add("--strict", action="store_true", help="also exit 1 on an unsupported variant, a fallback or a missed budget")
    add("--against", type=Path, metavar="FILE", help="exit 1 if a variant is worse than in this saved run")
    add("--max-slowdown", type=float, metavar="X", help="the slowing that --against allows (default: 0.2, or 20%%)")
    compare.set_defaults(run=_compare)

    sweep = commands.add_parser("sweep", parents=[chosen], help="the same over batch sizes, lengths and padding")
    add = sweep.add_argument
    add("--batch-size", type=_listed(int), metavar="N,N", help="such as 1,4,16")
    add("--length", type=_listed(int), metavar="N,N", help="in tokens, such as 32,128")
    add("--padding", type=_listed(float), metavar="X,X", help="shares of a batch, such as 0,0.7")
    sweep.set_defaults(run=_sweep, label=None)


def _listed(kind: type) -> Callable[[str], list[Any]]:
    def numbers(text: str) -> list[Any]:
        return [kind(part) for part in text.split(",")]

    return numbers


def _compare(arguments: argparse.Namespace) -> int:
    from workbench.report import gate

    shared, chosen = _shared(arguments) | _sampling(arguments), _chosen(arguments)
    saved, name = None, str(arguments.against)
    slowdown = gate.MAX_SLOWDOWN if arguments.max_slowdown is None else arguments.max_slowdown
    if not 0 <= slowdown < math.inf:
        raise BadArgument(f"--max-slowdown must be 0 or more, such as 0.2 for 20%, not {slowdown}.")
    if arguments.against:
        gate.check_comparable(saved := wb.Report.load(arguments.against), name)
        chosen = _with_saved(chosen, saved, name)
    elif arguments.max_slowdown is not None:
        raise BadArgument("--max-slowdown is a limit against a saved run. Give that with --against.")

    def watch(progress: "Progress") -> None:
        if saved and progress.report:
            gate.check_same_work(saved, progress.report, name)
        line.watch(progress)

    own = {option: getattr(arguments, option) for option in ("batch_size", "budget_ms", "sort")}
    with _ProgressLine() as line:
        report = wb.compare(**shared, **own, optimizations=chosen, watch=watch)
    gates = {f"Against {name}": gate.against(saved, report, slowdown)} if saved else {}
    gates |= {"--strict": found} if arguments.strict and (found := gate.strictly(report)) else {}
    said = [
        "\n".join([f"\n{title}:", *(f"{'✕' if x.fails else ' '} {x.text}" for x in xs)]) for title, xs in gates.items()
    ]
    _put_out(report, arguments, *said)
    has_fault = any(result.status in ("mismatch", "failed") for result in report)
    return int(has_fault or any(found.fails for lines in gates.values() for found in lines))


def _chosen(arguments: argparse.Namespace) -> list[str] | None:
    return None if arguments.only is None else [name.strip() for name in arguments.only.split(",")]


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments that `compare` and `optimize` take, and `sweep` does not."""
    sample = int(arguments.sample) if arguments.sample.isdecimal() else arguments.sample
    return {"sample": sample, "max_length": arguments.max_length, "chat_template": not arguments.no_chat_template}


def _optimize(arguments: argparse.Namespace) -> None:
    from workbench.runs.saved_files import MANIFEST

    check_folder(as_path(arguments.out), MANIFEST)
    own = {"goal": arguments.goal, "optimizations": _chosen(arguments), "model": [arguments.model, *arguments.rivals]}
    with _ProgressLine() as line:
        best = wb.optimize(**_shared(arguments) | own, **_sampling(arguments), watch=line.watch)
    said = list[str]()
    try:
        with _ProgressLine() as line, warnings.catch_warnings(record=True) as notes:
            line.show(1, "Saving the folder, and testing it in a new process")
            folder = best.save(arguments.out)
        said.append(f"Saved. Open it with wb.Optimized.load({str(folder)!r}).")
        if (folder / "run.py").exists():
            said += [best.verdict.removeprefix(best.report.verdict).strip(), how_to_run(folder)]
        said += [f"Note: {note.message}" for note in notes]
    finally:  # a save that fails loses no results
        _put_out(best.report, arguments, *said)


def _capacity(arguments: argparse.Namespace) -> int:
    inputs, own = _inputs(arguments), {name: getattr(arguments, name) for name in ("threads", "max_new_tokens")}
    with _ProgressLine() as line:
        found = wb.capacity(arguments.folder, inputs, p95_ms=arguments.p95_ms, **own, watch=line.watch)
    _put_out(found, arguments)
    return 130 if found.stopped and not found.failure else int(found.stopped or not found.requests_per_s)


def how_to_run(folder: Path) -> str:
    return f"Install its requirements.txt, and run: python {folder / 'run.py'} INPUT..."


def _with_saved(chosen: list[str] | None, saved: "Report", name: str) -> list[str]:
    """With none chosen, the saved run's variants."""
    names = saved.variants
    if chosen is not None and set(chosen).isdisjoint(names):
        raise BadArgument(f"{name} has none of the chosen variants. It has: {', '.join(names) or 'only the original'}.")
    return names if chosen is None else chosen


def _sweep(arguments: argparse.Namespace) -> int:
    shared, axes = _shared(arguments), {name: getattr(arguments, name) for name in ("batch_size", "length", "padding")}

    def watch(curves: "Curves") -> None:
        line.show(len(curves) / len(curves.planned), f"Point {len(curves)} of {len(curves.planned)} done")

    with _ProgressLine() as line:
        curves = wb.sweep(**shared, **axes, optimizations=_chosen(arguments), watch=watch)
    _put_out(curves, arguments)
    return int(any(not result.kept_parity for point in curves for result in point) or bool(curves.failed))


def _shared(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments that the commands for a model pass on."""
    as_given = {name: getattr(arguments, name) for name in ("model", "device", "dtype", "threads", "max_drop")}
    return as_given | {"inputs": _inputs(arguments), "generate": generate_settings(arguments)}


def _inputs(arguments: argparse.Namespace) -> Any:
    """A file that cannot be written is told here too, before the run."""
    from workbench.report.api import check_destination

    for path, suffix in ((arguments.json, ".json"), (arguments.html, ".html")):
        if path:
            check_destination(as_path(path), [suffix])
    inputs, columns = arguments.inputs, (arguments.text, arguments.pair, arguments.label)
    layout = {name: value for name in ("header", "sheet") if (value := getattr(arguments, name)) is not None}
    if any(columns) or layout:
        if not inputs:
            raise BadArgument("--text, --pair, --label, --sheet and --header are for a table. Give it with --inputs.")
        inputs = wb.read_inputs(inputs, *columns, **layout)
    return inputs


def generate_settings(arguments: argparse.Namespace) -> dict[str, Any] | None:
    given = {"num_beams": arguments.beams, "max_new_tokens": arguments.max_new_tokens, "language": arguments.language}
    return {name: value for name, value in given.items() if value is not None} or None


def _put_out(results: "Report | Curves | Capacity", arguments: argparse.Namespace, *more: str) -> None:
    try:
        print(results, f"\n{results.headline}.", *more, sep="\n")
    finally:  # the reader may have gone, as after `| head -1`
        for path in filter(None, (arguments.json, arguments.html)):
            print(f"Wrote {results.save(path)}", file=sys.stderr)


class _ProgressLine:
    """A terminal's one line is rewritten, unless it is to stay. A log gets a line for each new message."""

    _last = ""

    def watch(self, progress: "Progress") -> None:
        self.show(progress.fraction, progress.message, progress.is_estimate)

    def show(self, fraction: float, message: str, stays: bool = False) -> None:
        line = f"{fraction:4.0%} {message}"
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="\n" * stays, file=sys.stderr, flush=True)
        elif message != self._last:
            print(line, file=sys.stderr, flush=True)
        self._last = message

    def __enter__(self) -> "_ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
