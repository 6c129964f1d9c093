"""A saved folder's README.md."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.shipping.costs import WORKBENCH, Costs
from workbench.units import counted, duration, size_text

_MOST_CHARACTERS = 300  # of the example's output
_ALONE = "It needs no PyTorch, transformers, workbench or network."
_STREAMS = (
    "`run.stream(input)` gives one text in pieces. All take `temperature`, `top_k`, `top_p` and `seed`, to sample.\n"
)
_NOT_ALONE = (
    "**It needs the optimization workbench, with PyTorch and transformers,** since only that can load this model. "
    "Install the workbench first. For a folder that needs none of them, save an ONNX variant, or on a CPU a jagged one."
)


def readme(
    title: str,
    verdict: str,
    settings: Mapping[str, Any],
    example: Mapping[str, Any],
    runs: str,
    costs: Costs,
    hardware: str,
    notes: Sequence[str],
) -> str:
    output, given = json.dumps(example["output"]), example["arguments"][-1]
    output = output if len(output) <= _MOST_CHARACTERS else f"{output[:_MOST_CHARACTERS]}..."
    packages = ", ".join(f"{name} {size_text(size)}" if size else name for name, size in costs.packages.items())
    work = "a few short inputs and answers. Longer ones take more" if "generate" in settings else "a full batch"
    streams = _STREAMS * ("stream" in settings["call_options"])
    measured = f"{_as_text(verdict)}\n\n" * bool(verdict)
    return f"""# {_as_text(title)}

{measured}This folder takes inputs as they come, and gives the model's answers. An input is {settings["takes"]}.
{_NOT_ALONE if WORKBENCH in costs.packages else _ALONE}

    pip install -r requirements.txt
    python run.py {shlex.join(example["arguments"])}

That prints one line of JSON for each input:

    {output}

With no input, it answers each line of standard input. `python run.py --help` lists its options. From Python:

    import run

    run.load(threads=None)  # or the first answer opens the model
    one = run.answer({given!r})
    many = run.answers([{given!r}] * 100)  # batched by length

{streams}Threads may call these at once, and so may a worker that was forked after `load`.

## What it costs

| | |
|---|---|
| Packages | {size_text(costs.packages_bytes)} installed, with all that they need: {packages} |
| This folder | {size_text(costs.folder_bytes)} |
| Cold start | {duration(1e3 * costs.cold_start_s)}, from starting Python to the first answer |
| Memory | {size_text(costs.memory_bytes)} for the whole process, at its peak on {work} |

These were measured as it was saved, in one new process with {counted(costs.threads, "thread")},
on {_as_text(hardware)}. That process was also checked to give the model's answers on built-in test inputs.
{_as_text(runs)}
""" + "".join(f"\n{_as_text(note)}\n" for note in notes)


def _as_text(text: str) -> str:
    """A model's name or a prompt stays text in Markdown."""
    return re.sub(r"[\\`*_\[\]<>&|#]", r"\\\g<0>", " ".join(text.split()))
