"""The command line of a saved folder's run.py."""

import codecs
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .cores import thread_count
from .errors import BadArgument, WorkbenchError, explain
from .folder import Folder

if TYPE_CHECKING:
    from .pipelines import Pipeline

_USAGE = """usage: python run.py [OPTION...] [INPUT...]

It prints one line of JSON for each input. With no INPUT, each line of standard input is one.
An input is {takes}.
One that cannot be used gets an "error", and the exit code is 2.

"""
# Each option's value and purpose, by the name of its argument in Python.
_OPTIONS = {
    "threads": "--threads N           how many to compute on (default: OMP_NUM_THREADS, or the cores it was given)",
    "prompt_name": "--prompt-name NAME    which of the model's prompts to put before each text",
    "max_new_tokens": "--max-new-tokens N    the most tokens to write for each input",
    "temperature": "--temperature X       sample, and the higher X, the more freely (default: it does not sample)",
    "top_k": "--top-k N             sample from the N likeliest tokens (default: the checkpoint's, or 50; 0 is all)",
    "top_p": "--top-p X             sample from the likeliest tokens that together have this probability",
    "seed": "--seed N              sample, and give an input the same text each time",
    "stream": "--stream              print each answer's text as it is written, in place of JSON",
    "language": "--language NAME       such as fr or French (default: it is detected)",
    "prompt": "--prompt TEXT         names and terms, as they should be spelled",
    "subtitles": "--srt, --vtt          print one recording's subtitles, in place of JSON",
}
_COUNTS = ("threads", "max_new_tokens")
_NUMBERS = {"temperature": float, "top_k": int, "top_p": float, "seed": int}
_READ_BYTES = 2**20


def main(folder: Folder, arguments: Sequence[str]) -> int:
    try:
        return _run(folder, arguments)
    except WorkbenchError as error:
        print(f"run.py: {explain(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has gone, as after `| head -1`, and Python would fail again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(folder: Folder, arguments: Sequence[str]) -> int:
    settings = folder.settings()
    offered = ("threads", *settings["call_options"])
    inputs, options = _parsed(arguments, offered)
    if "help" in options:
        print(_USAGE.format(takes=settings["takes"]) + "\n".join(f"  {_OPTIONS[name]}" for name in offered))
        return 0
    if "subtitles" in options and len(inputs) != 1:
        raise BadArgument(f"--{options['subtitles']} prints the subtitles of one recording. Name one file.")
    threads = thread_count(options.pop("threads", None))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(threads))  # NumPy would start a thread for each core
    pipeline = folder.load(threads)
    if "subtitles" in options:
        _print_subtitles(pipeline.answers(inputs, **options)[0])
        return 0
    if not inputs and sys.stdin.isatty():
        print("Type an input on each line. Ctrl-D ends, or on Windows, Ctrl-Z.", file=sys.stderr)
    failed, streams = False, options.pop("stream", False)
    for arrived in [inputs] if inputs else _arriving_lines():
        if streams:
            failed = sum(not _print_stream(pipeline, given, options) for given in arrived) > 0 or failed
            continue
        for start in range(0, len(arrived), pipeline.at_once):
            lines, has_error = _lines(pipeline, arrived[start : start + pipeline.at_once], options)
            print(*lines, sep="\n", flush=True)
            failed = failed or has_error
    return 2 * failed


def _parsed(arguments: Sequence[str], offered: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """By hand, since argparse would refuse a text that starts with a dash."""
    inputs, options, remaining = list[str](), dict[str, Any](), iter(arguments)
    for argument in remaining:
        flag, has_value, value = argument.partition("=")
        name = flag[2:].replace("-", "_")
        if argument == "--":
            inputs += remaining
        elif argument in ("-h", "--help"):
            options["help"] = True
        elif not re.fullmatch("--[a-z][a-z-]*", flag):
            inputs.append(argument)
        elif argument in ("--srt", "--vtt") and "subtitles" in offered:
            options["subtitles"] = name
        elif argument == "--stream" and name in offered:
            options[name] = True
        elif name not in offered or name in ("subtitles", "stream"):
            raise BadArgument(f"This model has no option {flag}. See --help. If it is a text, put -- before it.")
        elif (given := value if has_value else next(remaining, None)) is None:
            raise BadArgument(f"{flag} needs a value.")
        elif name in _COUNTS and not (given.isdecimal() and int(given)):
            raise BadArgument(f"{flag} must be a whole number from 1 up, not {given!r}.")
        else:
            try:
                options[name] = int(given) if name in _COUNTS else _NUMBERS.get(name, str)(given)
            except ValueError:
                kind = "a whole number" if _NUMBERS[name] is int else "a number"
                raise BadArgument(f"{flag} must be {kind}, not {given!r}.") from None
    return inputs, options


def _arriving_lines() -> Iterator[list[str]]:
    """The whole lines that standard input has ready each time, without the blank ones. It never waits for more."""
    stream: Any = sys.stdin.buffer
    chunk, unfinished = stream.read1(_READ_BYTES), list[str]()
    is_utf16 = chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as Windows PowerShell writes files
    decoder = codecs.getincrementaldecoder("utf-16" if is_utf16 else "utf-8-sig")("surrogateescape")
    while True:
        try:
            *whole, rest = re.split("[\r\n]", decoder.decode(chunk, final=not chunk) + "\n" * (not chunk))
        except UnicodeDecodeError as error:
            raise BadArgument(f"Standard input is damaged: {error.reason}. Save it as UTF-8.") from error
        if whole:
            whole[0], unfinished = "".join([*unfinished, whole[0]]), []
        unfinished.append(rest)
        yield list(filter(None, map(str.strip, whole)))
        if not chunk:
            return
        chunk = stream.read1(_READ_BYTES)


def _lines(pipeline: "Pipeline", inputs: list[str], options: Mapping[str, Any]) -> tuple[list[str], bool]:
    """A line for each input, and whether any is an error. A batch that fails is halved until the bad input is alone."""
    try:
        return [json.dumps(answer, allow_nan=False) for answer in pipeline.answers(inputs, **options)], False
    except Exception as error:  # whatever went wrong, the other inputs still get their answers
        if len(inputs) == 1:
            return [json.dumps({"input": inputs[0], "error": explain(error)})], True
    middle = len(inputs) // 2
    (first, first_failed), (second, second_failed) = (
        _lines(pipeline, half, options) for half in (inputs[:middle], inputs[middle:])
    )
    return first + second, first_failed or second_failed


def _print_stream(pipeline: "Pipeline", given: str, options: Mapping[str, Any]) -> bool:
    """Whether the input could be used. Its text ends with a new line either way."""
    try:
        for piece in pipeline.stream(given, **options):
            _print_text(piece)
    except WorkbenchError as error:
        print(f"run.py: {explain(error)}", file=sys.stderr)
        return False
    finally:
        _print_text("\n")
    return True


def _print_text(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a redirected one is not UTF-8
        sys.stdout.reconfigure(encoding="utf-8")
    print(text, end="", flush=True)


def _print_subtitles(answer: Mapping[str, Any]) -> None:
    _print_text(answer["subtitles"])
    if "note" in answer:
        print(f"run.py: {answer['note']}", file=sys.stderr)
