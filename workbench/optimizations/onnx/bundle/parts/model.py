"""What every run.py starts with."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

FOLDER = Path(__file__).resolve().parent
CONFIG = json.loads((FOLDER / "bundle.json").read_bytes())
TOKENIZER = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
TOKENIZER.encode_special_tokens = CONFIG["split_special_tokens"]
if CONFIG["provider"] == "CUDAExecutionProvider":
    onnxruntime.preload_dlls()
# Left to itself, ONNX Runtime pins a thread to each of the machine's cores, even those that this process was not given.
OPTIONS = onnxruntime.SessionOptions()
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
THREADS = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
OPTIONS.intra_op_num_threads = int(THREADS or 0) or (0 if os.cpu_count() == CORES else CORES)
SESSION = onnxruntime.InferenceSession(FOLDER / CONFIG["model"], OPTIONS, [(CONFIG["provider"], CONFIG["options"])])
if SESSION.get_providers()[0] != CONFIG["provider"]:
    sys.exit(f"ONNX Runtime could not load its {CONFIG['provider']}, which this model was written for.")


def run(**inputs: Any) -> dict[str, np.ndarray]:
    """The model's outputs for one row, from those of the inputs that it takes."""
    types = {"int32": np.int32, "int64": np.int64, "float": np.float32}
    taken = {value.name: types[value.type.rstrip(")").rpartition("(")[2]] for value in SESSION.get_inputs()}
    feeds = {name: np.array(inputs[name], taken[name], ndmin=1) for name in inputs if name in taken}
    outputs = SESSION.run(None, feeds)
    return {value.name: output[0] for value, output in zip(SESSION.get_outputs(), outputs, strict=True)}


def print_answers(answer: Callable[[str], dict[str, Any]], inputs: list[str]) -> None:
    """One line of JSON for each input. One that cannot be used gets an error in its line, and the exit code is 2."""
    if not inputs or inputs == ["--help"]:
        print(__doc__, file=sys.stderr)
        sys.exit(0 if inputs else 2)
    failed = False
    for given in inputs:
        try:
            line = json.dumps({"input": given, **answer(given)}, allow_nan=False)
        except Exception as error:  # ONNX Runtime's have no base class of their own
            line, failed = json.dumps({"input": given, "error": str(error)}), True
        print(line, flush=True)
    sys.exit(2 * failed)
