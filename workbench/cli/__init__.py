"""The command line. It exits 0, 1 on a mismatch, a failed variant or gate or a broken install, and 2 on bad input."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import workbench as wb
from workbench.cli import runs
from workbench.errors import BadArgument, WorkbenchError, explain
from workbench.files import as_path
from workbench.units import size_text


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

    runs.add_commands(commands, [model, beams])

    check = commands.add_parser("check", parents=[model], help="say which optimizations support a model")
    check.set_defaults(run=_check)

    commands.add_parser("doctor", help="say what loads on this machine, and what to mend").set_defaults(run=_doctor)

    export = commands.add_parser("export", parents=[model, beams], help="write a model as one ONNX or TorchScript file")
    export.add_argument("file", type=Path, metavar="FILE", help="FILE.onnx, or FILE.pt with the tokenizer inside")
    export.add_argument("--precision", default="fp32", choices=("fp32", "fp16", "int8"))
    export.add_argument("--device", default="auto", choices=("auto", "cpu", "cuda"), help="what it is written for")
    export.add_argument("--calibration", metavar="PATH", help="inputs for int8 (default: a built-in sample)")
    export.add_argument("--no-vocab-mask", action="store_true", help="leave out the inputs that ban tokens")
    export.add_argument(
        "--no-prefix-vocab-mask", action="store_true", help="leave out the input that bans first tokens"
    )
    export.add_argument("--waveform", action="store_true", help="make Whisper take samples, not log-mel features")
    export.add_argument("--max-length", type=int, metavar="N", help="the longest input to probe a traced file at")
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


def _check(arguments: argparse.Namespace) -> int:
    found = wb.check(arguments.model)
    for name, support in (*found.items(), *found.precisions.items()):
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
    with warnings.catch_warnings(record=True) as notes:
        path = wb.onnx.export(
            arguments.model,
            arguments.file,
            arguments.precision,
            None if arguments.beams is None else {"num_beams": arguments.beams},
            vocab_mask=not arguments.no_vocab_mask,
            prefix_vocab_mask=not arguments.no_prefix_vocab_mask,
            waveform=arguments.waveform,
            max_length=arguments.max_length,
            calibration=arguments.calibration,
            device=arguments.device,
        )
    print(f"Wrote {path} ({size_text(path.stat().st_size)}, {arguments.precision}). It passed its probe.")
    for note in notes:
        print(f"Note: {note.message}")
    return 0


def _export_script(arguments: argparse.Namespace) -> int:
    usual = {
        "precision": "fp32",
        "device": "auto",
        "beams": None,
        "max_length": None,
        "calibration": None,
    } | dict.fromkeys(("no_vocab_mask", "no_prefix_vocab_mask", "waveform"), False)
    if given := [name for name, value in usual.items() if getattr(arguments, name) != value]:
        raise BadArgument(f"--{given[0].replace('_', '-')} is for an .onnx file. A .pt file is an encoder in float32.")
    if not as_path(arguments.file).parent.is_dir():  # say so before the download
        raise BadArgument(f"Cannot write {arguments.file}: there is no such folder.")
    joined = wb.tensorizer.join(arguments.model, head=not arguments.no_head)
    path = wb.tensorizer.save(joined, arguments.file)
    print(f"Wrote {path} ({size_text(path.stat().st_size)}). {joined.describe()} It passed its probe.")
    return 0
