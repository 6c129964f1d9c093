"""The command line. It exits 0; 1 on a mismatch, on any failure or on a broken install; and 2 on bad input."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import workbench as wb
from workbench.cli import runs
from workbench.errors import BadArgument, WorkbenchError, explain
from workbench.files import as_path, check_parents
from workbench.units import size_text
from workbench.variants import precisions_of

_EXPORT_KINDS = {".onnx": "an .onnx file", ".pt": "a .pt file", "": "a folder"}
_FOR_ONNX = {"precision", "calibration", "max_length", "beams", "max_new_tokens", "language"}
_EXPORT_OPTIONS = {
    ".onnx": _FOR_ONNX | {"device", "no_vocab_mask", "no_prefix_vocab_mask", "waveform"},
    ".pt": {"no_head"},
    "": _FOR_ONNX | {"no_chat_template"},
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, others = parser.parse_known_args(argv)
    if others and arguments.run is not _lab:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.others = others
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a redirected one has no ✓
        sys.stdout.reconfigure(errors="replace")
    try:
        return arguments.run(arguments) or 0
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
    search = argparse.ArgumentParser(add_help=False)
    add = search.add_argument
    add("--beams", type=int, metavar="N", help="for a model that generates (default: the checkpoint's)")
    add("--max-new-tokens", type=int, metavar="N", help="the most to generate (default: the checkpoint's)")
    add("--language", metavar="L", help="that Whisper hears, or that NLLB or mBART writes")

    lab = commands.add_parser("lab", help="open the workbench in JupyterLab", epilog="Other options go to jupyter lab.")
    lab.set_defaults(run=_lab)

    fetch = commands.add_parser("fetch", help="download the lessons' models, and say their size")
    fetch.add_argument("--dry-run", action="store_true", help="only say the sizes")
    fetch.set_defaults(run=_fetch)

    runs.add_commands(commands, model, search)

    check = commands.add_parser("check", parents=[model], help="say which optimizations support a model")
    check.set_defaults(run=_check)

    commands.add_parser("doctor", help="say what loads on this machine, and what to mend").set_defaults(run=_doctor)

    selftest = commands.add_parser("selftest", help="check and time every path on this machine, with no downloads")
    selftest.add_argument("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    selftest.add_argument("--json", metavar="FILE", help="where to save the results (default: a new selftest.json)")
    selftest.add_argument("--only", nargs="+", default=(), metavar="PATH", help="names from the output's second column")
    selftest.set_defaults(run=_selftest)

    export = commands.add_parser("export", parents=[model, search], help="write a model as a file, or a folder to ship")
    add = export.add_argument
    add("file", metavar="PATH", help="FILE.onnx; FILE.pt, with the tokenizer inside; or FOLDER/")
    add("--no-chat-template", action="store_true", help="make FOLDER/ take texts as they are")
    add("--precision", default="fp32", choices=precisions_of("onnx"))
    add("--device", default="auto", choices=("auto", "cpu", "cuda"), help="what it is written for")
    add("--calibration", metavar="PATH", help="inputs for int8 (default: a built-in sample)")
    add("--no-vocab-mask", action="store_true", help="leave out the inputs that ban tokens")
    add("--no-prefix-vocab-mask", action="store_true", help="leave out the input that bans first tokens")
    add("--waveform", action="store_true", help="make Whisper take samples, not log-mel features")
    add("--max-length", type=int, metavar="N", help="of inputs, for a traced file or a folder")
    add("--no-head", action="store_true", help="make FILE.pt give hidden states, not logits")
    export.set_defaults(run=_export)
    return parser


def _lab(arguments: argparse.Namespace) -> None:
    from workbench.ui.notebooks import launch

    launch(arguments.others)


def _fetch(arguments: argparse.Namespace) -> None:
    from workbench.ui.notebooks import fetch

    fetch(arguments.dry_run)


def _check(arguments: argparse.Namespace) -> None:
    found = wb.check(arguments.model)
    for name, support in found.items():
        plain = found.get(name.partition(":")[0], support)  # a precision tells only what it adds to that one's reason
        reason = support.reason if support is plain else support.reason.removeprefix(plain.reason).strip()
        print(f"{name}: {replace(support, reason=reason)}")


def _doctor(arguments: argparse.Namespace) -> int:
    from workbench.doctor import examine

    broken = False
    for line in examine():
        print(line, flush=True)
        broken = broken or bool(line.cure)
    return int(broken)


def _selftest(arguments: argparse.Namespace) -> int:
    from workbench.selftest.command import selftest

    return selftest(arguments.device, arguments.json, arguments.only)


def _export(arguments: argparse.Namespace) -> None:
    path = as_path(arguments.file)
    is_folder = arguments.file.endswith(("/", os.sep)) or not path.suffix
    suffix = "" if is_folder else path.suffix.lower()
    if suffix not in _EXPORT_OPTIONS:
        raise BadArgument(f"{path} must end in .onnx, in .pt for TorchScript, or in / for a folder to ship.")
    _check_export_options(arguments, suffix)
    if suffix == ".pt":
        _export_script(arguments.model, path, head=not arguments.no_head)
    else:
        _export_onnx(arguments, path, is_folder)


def _export_onnx(arguments: argparse.Namespace, path: Path, is_folder: bool) -> None:
    common = arguments.model, path, arguments.precision, runs.generate_settings(arguments)
    options = {"max_length": arguments.max_length, "calibration": arguments.calibration}
    with warnings.catch_warnings(record=True) as notes:
        if is_folder:
            wb.onnx.bundle(*common, **options, chat_template=not arguments.no_chat_template)
        else:
            masks = not arguments.no_vocab_mask, not arguments.no_prefix_vocab_mask
            wb.onnx.export(*common, *masks, arguments.waveform, **options, device=arguments.device)
    if is_folder:
        from workbench.shipping.folder import costs_of

        print(f"Wrote {path} ({arguments.precision}). It passed its probes. The folder {costs_of(path)}")
        print(runs.how_to_run(path))
    else:
        print(f"Wrote {path} ({size_text(path.stat().st_size)}, {arguments.precision}). It passed its probe.")
    for note in notes:
        print(f"Note: {note.message}")


def _check_export_options(arguments: argparse.Namespace, suffix: str) -> None:
    usual = vars(_parser().parse_args(["export", "MODEL", "PATH"]))
    for name in sorted(set().union(*_EXPORT_OPTIONS.values()) - _EXPORT_OPTIONS[suffix]):
        if (value := getattr(arguments, name)) != usual[name] and (name, value, suffix) != ("device", "cpu", ""):
            takers = " or ".join(_EXPORT_KINDS[kind] for kind, names in _EXPORT_OPTIONS.items() if name in names)
            why = {".pt": " A .pt file is an encoder in float32.", "": " A folder is for a CPU." * (name == "device")}
            raise BadArgument(f"--{name.replace('_', '-')} is for {takers}.{why.get(suffix, '')}")


def _export_script(model: str, path: Path, head: bool) -> None:
    check_parents(path)  # say so before the download
    wb.tensorizer.save(joined := wb.tensorizer.join(model, head=head), path)
    print(f"Wrote {path} ({size_text(path.stat().st_size)}). {joined.describe()} It passed its probe.")
