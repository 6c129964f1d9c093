"""The command line. It exits 0, 1 on a mismatch, a failed variant or a broken install, and 2 on bad input."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import workbench as wb
from workbench.errors import BadArgument, WorkbenchError, explain
from workbench.files import as_path
from workbench.units import size_text

if TYPE_CHECKING:
    from workbench.runs.compare import Progress


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, others = parser.parse_known_args(argv)
    if others and arguments.run is not _lab:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.others = others
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a redirected one has no ✓
        sys.stdout.reconfigure(errors="replace")
    try:
        return arguments.run(arguments)
    except WorkbenchError as error:
        print(f"workbench: {explain(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description=wb.__doc__, epilog=__doc__.partition(". ")[2])
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL", help="a Hub id or a folder")
    beams = argparse.ArgumentParser(add_help=False)
    beams.add_argument("--beams", type=int, metavar="N", help="for a model that generates (default: the checkpoint's)")

    lab = commands.add_parser("lab", help="open the workbench in JupyterLab", epilog="Other options go to jupyter lab.")
    lab.set_defaults(run=_lab)

    fetch = commands.add_parser("fetch", help="download the lessons' models, and say their size")
    fetch.add_argument("--dry-run", action="store_true", help="only say the sizes")
    fetch.set_defaults(run=_fetch)

    compare = commands.add_parser("compare", parents=[model, beams], help="check parity and speed of optimizations")
    compare.add_argument("--only", metavar="A,B", help="of bettertransformer, jagged, onnx, onnx:int8, compile, ...")
    compare.add_argument(
        "--inputs", metavar="PATH", help="texts, a table, audio or images (default: the built-in sample)"
    )
    compare.add_argument("--text", metavar="COLUMN", help="the table's column of texts")
    compare.add_argument("--pair", metavar="COLUMN", help="the table's column of second texts")
    compare.add_argument("--label", metavar="COLUMN", help="the table's column of right answers")
    compare.add_argument("--budget-ms", type=float, metavar="MS", help="a limit on the p95 latency of one batch")
    compare.add_argument("--sample", default="auto", metavar="N", help="how many inputs to check, or all")
    compare.add_argument("--batch-size", type=int, default=32, metavar="N", help="default: 32")
    compare.add_argument("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    compare.add_argument("--dtype", default="auto", metavar="T", help="auto, float32, float16 or bfloat16")
    compare.add_argument("--json", type=Path, metavar="FILE", help="save the report")
    compare.add_argument("--html", type=Path, metavar="FILE", help="save the report as one page that opens offline")
    compare.set_defaults(run=_compare)

    check = commands.add_parser("check", parents=[model], help="say which optimizations support a model")
    check.set_defaults(run=_check)

    commands.add_parser("doctor", help="say what loads on this machine, and what to mend").set_defaults(run=_doctor)

    export = commands.add_parser("export", parents=[model, beams], help="write a model as one ONNX or TorchScript file")
    export.add_argument("file", type=Path, metavar="FILE", help="FILE.onnx, or FILE.pt with the tokenizer inside")
    export.add_argument("--precision", default="fp32", choices=("fp32", "fp16", "int8"))
    export.add_argument("--no-vocab-mask", action="store_true", help="leave out the inputs that ban tokens")
    export.add_argument(
        "--no-prefix-vocab-mask", action="store_true", help="leave out the input that bans first tokens"
    )
    export.add_argument("--waveform", action="store_true", help="make Whisper take samples, not log-mel features")
    export.add_argument("--no-head", action="store_true", help="make FILE.pt give hidden states, not logits")
    export.set_defaults(run=_export)
    return parser


def _lab(arguments: argparse.Namespace) -> int:
    from workbench.ui.notebooks import launch

    launch(arguments.others)
    return 0


def _fetch(arguments: argparse.Namespace) -> int:
    from workbench.ui.notebooks import fetch

    fetch(arguments.dry_run)
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    from workbench.report.api import check_destination

    files = {path: suffix for path, suffix in ((arguments.json, ".json"), (arguments.html, ".html")) if path}
    for path, suffix in files.items():
        check_destination(as_path(path), [suffix])
    inputs, columns = arguments.inputs, (arguments.text, arguments.pair, arguments.label)
    if any(columns):
        if not inputs:
            raise BadArgument("--text, --pair and --label name columns of a table. Give the table with --inputs.")
        inputs = wb.read_inputs(inputs, *columns)
    report = wb.compare(
        arguments.model,
        None if arguments.only is None else [name.strip() for name in arguments.only.split(",")],
        inputs,
        batch_size=arguments.batch_size,
        generate=_generate(arguments),
        device=arguments.device,
        dtype=arguments.dtype,
        budget_ms=arguments.budget_ms,
        sample=int(arguments.sample) if arguments.sample.isdecimal() else arguments.sample,
        watch=_ProgressLine(),
    )
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)
    try:
        print(report)
    finally:  # the reader may have gone, as after `| head -1`
        for path in files:
            report.save(path)
    return int(any(result.status in ("mismatch", "failed") for result in report))


def _check(arguments: argparse.Namespace) -> int:
    for name, support in wb.check(arguments.model).items():
        print(f"{name}: {'supported' if support else 'unsupported'}. {support.reason}")
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from workbench.doctor import examine

    broken = False
    for line in examine():
        print(line, flush=True)
        broken = broken or bool(line.cure)
    return int(broken)


def _export(arguments: argparse.Namespace) -> int:
    if arguments.file.suffix.lower() == ".pt":
        return _export_script(arguments)
    if arguments.file.suffix.lower() != ".onnx":
        raise BadArgument(f"{arguments.file} must end in .onnx, or in .pt for TorchScript.")
    if arguments.no_head:
        raise BadArgument("--no-head is for a .pt file.")
    path = wb.onnx.export(
        arguments.model,
        arguments.file,
        arguments.precision,
        _generate(arguments),
        vocab_mask=not arguments.no_vocab_mask,
        prefix_vocab_mask=not arguments.no_prefix_vocab_mask,
        waveform=arguments.waveform,
    )
    print(f"Wrote {path} ({size_text(path.stat().st_size)}, {arguments.precision}). It passed its probe.")
    return 0


def _export_script(arguments: argparse.Namespace) -> int:
    usual = {"precision": "fp32", "beams": None} | dict.fromkeys(
        ("no_vocab_mask", "no_prefix_vocab_mask", "waveform"), False
    )
    if given := [name for name, value in usual.items() if getattr(arguments, name) != value]:
        raise BadArgument(f"--{given[0].replace('_', '-')} is for an .onnx file. A .pt file is an encoder in float32.")
    if not as_path(arguments.file).parent.is_dir():  # say so before the download
        raise BadArgument(f"Cannot write {arguments.file}: there is no such folder.")
    joined = wb.tensorizer.join(arguments.model, head=not arguments.no_head)
    path = wb.tensorizer.save(joined, arguments.file)
    print(f"Wrote {path} ({size_text(path.stat().st_size)}). {joined.describe()} It passed its probe.")
    return 0


def _generate(arguments: argparse.Namespace) -> dict[str, int] | None:
    return None if arguments.beams is None else {"num_beams": arguments.beams}


class _ProgressLine:
    """A terminal's one line is rewritten. A log gets a line for each new message."""

    _last = ""

    def __call__(self, progress: "Progress") -> None:
        line = f"{progress.fraction:4.0%} {progress.message}"
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
        elif progress.message != self._last:
            print(line, file=sys.stderr, flush=True)
        self._last = progress.message
