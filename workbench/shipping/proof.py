"""Proving that a folder gives the model's own answers, in three steps.

1. On probes, the pipeline over the original gives what the model's own `encode()`, `predict()` or `pipeline()` does.
2. In a new process, the folder gives what the pipeline over the measured variant gives here.
3. That differs from the original by no more than the variant's rounding explains.
"""

import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from PIL import Image

from workbench.data import samples
from workbench.errors import Unsupported, WorkbenchError, explain
from workbench.measure import reference_pipeline
from workbench.models.copies import shared_copy
from workbench.models.loading import Subject
from workbench.runtime.audio import read_audio
from workbench.runtime.pipelines import Pipeline
from workbench.shipping import driver
from workbench.shipping.bundle import Bundle
from workbench.shipping.driver import Observed, observe
from workbench.shipping.images import probe_pictures
from workbench.shipping.in_process import InProcess

Probe: TypeAlias = tuple[list[Any], dict[str, Any]]  # the inputs and the options of one call
RECORDING = samples.FOLDER / "fixed.flac"
NEW_TOKENS = 6  # for each probe of a generator
_TEXTS = ("The Café is OPEN, isn't it?", "Thanks!", "The ferry leaves at seven, so bring a warm coat and some bread.")
_MOST_TOKENS, _WORDS_OTHERWISE = 1024, 400  # a higher limit is passed only in the probe of the tokenizer
_MOST_SECONDS = 1800
# Relative errors of a row's output. float32 gives 1e-6, and at a token that amplifies rounding, a thousand times that.
_SAME, _SAME_IN_HALF, _SAME_IF_ROUNDED = 5e-3, 0.1, 0.5
_REROUNDING = 4  # a tiny difference can round a value the other way, so two runs may differ as much as rounding does
_NOT_IN_A_FOLDER = ("torch", "transformers", "workbench")


class NoMemory(Unsupported):
    """The machine cannot hold a second copy of the model, so the proof could not run."""


class Run(NamedTuple):
    """What the folder did in a process of its own."""

    output: dict[str, Any]  # for its example
    runs: str  # what computed it
    cold_start_s: float
    memory_bytes: int


def probes_for(bundle: Bundle) -> list[Probe]:
    """Short inputs of each form that it takes; one past its length limit; and one with each kind of option."""
    settings, name = bundle.settings, bundle.settings["pipeline"]
    if "image_steps" in settings:
        return [(list(map(np.asarray, probe_pictures())), {})]
    if "sampling_rate" in settings:
        wave = read_audio(RECORDING, settings["sampling_rate"])
        return [([wave, wave[: len(wave) // 3]], {})]
    if name == "transcribe":
        return [([str(RECORDING)], {})]
    limit, words = _limit(bundle), (samples.FOLDER / "texts.txt").read_text(encoding="utf-8").split()
    count = limit + 8 if limit and limit <= _MOST_TOKENS else _WORDS_OTHERWISE
    texts: list[Any] = [*_TEXTS, " ".join(itertools.islice(itertools.cycle(words), count))]
    if name == "fill_mask":
        texts = [f"{settings['mask_token']} {text}" for text in texts]
    if settings["pairs"] == "always":
        texts = [("When?", text) for text in texts]
    short, long, options = texts[:-1], texts[-1:], {"max_new_tokens": NEW_TOKENS} if name == "generate" else {}
    if settings["pairs"] in ("json", "often"):
        short.append(_TEXTS[:2])
    if settings.get("chat_template"):
        roles = ("user", "assistant", "user")
        short.append([{"role": role, "content": text} for role, text in zip(roles, _TEXTS, strict=True)])
    prompts = [{"prompt_name": prompt} for prompt in settings.get("prompts", ())][:2]
    return [(short, options), (long, options), *((short[:1], each) for each in prompts)]


def _limit(bundle: Bundle) -> int | None:
    truncation = json.loads(bundle.tokenizer)["truncation"] if bundle.tokenizer else None
    return truncation and truncation["max_length"]


def with_expected(bundle: Bundle, subject: Subject) -> Bundle:
    """The first step. It also finds out whether padding changes this model's outputs, which then get no batches."""
    probes, same = probes_for(bundle), _SAME if subject.dtype.itemsize > 2 else _SAME_IN_HALF

    def on_original(probes: Sequence[Probe], batched: bool) -> list[Observed]:
        model = shared_copy(subject.model)  # BigBird gives up its sparse attention for good after one short input
        backend = InProcess(model, bundle, subject.device, subject.dtype, subject.processor)
        return _observed(bundle.with_settings(batched=batched).pipeline(backend, 1), probes)

    expected = [on_original([probe], batched=False)[0] for probe in probes]
    for (inputs, options), found in zip(probes, expected, strict=True):
        if values := [value for answer in found.answers if (value := _values_in(answer))]:
            items = [Image.fromarray(item) for item in inputs] if "image_steps" in bundle.settings else inputs
            reference_pipeline.verify_answers(subject, items, values, _limit(bundle), **options)
    if bundle.settings.get("batched") and expected[0].outputs:
        errors = np.array([np.inf])
        with suppress(Unsupported):  # a decoder's classifier takes no batch unless it has a padding token
            errors = _errors(on_original(probes[:1], batched=True), expected[:1])
        bundle = bundle.with_settings(batched=bool(errors.max() <= same))
    return replace(bundle, expected=expected)


def _values_in(answer: Mapping[str, Any]) -> list[float]:
    """An embedding, or scores in falling order. It is empty for any other answer."""
    if "scores" in answer:
        return sorted(answer["scores"].values(), reverse=True)[:2]
    return [answer["score"]] if "score" in answer and "answer" not in answer else answer.get("embedding", [])


def _observed(pipeline: Pipeline, probes: Sequence[Probe]) -> list[Observed]:
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about the probes, as that six tokens are too few
            return observe(pipeline, probes)
    except Exception as error:  # a model may raise anything
        cause = str(error) if isinstance(error, WorkbenchError) else explain(error)[:300]
        raise Unsupported(f"The model fails on a probe of raw inputs. {cause}") from error


def prove(folder: Path, bundle: Bundle, here: Pipeline, arguments: list[str], backend: str, is_rounded: bool) -> Run:
    """The other two steps. `here` is the pipeline over the measured variant, and `arguments` are run.py's example."""
    probes = probes_for(bundle)
    job: dict[str, Any] = {
        "script": str(folder.absolute() / "run.py"),
        "arguments": arguments,
        "threads": torch.get_num_threads(),
    }
    job |= {"absent": () if backend == "workbench" else _NOT_IN_A_FOLDER, "probes": probes, "filling": None}
    if backend == "kernels":  # the first start compiles the kernels, and the folder keeps them
        _in_new_process(folder, job)
    if not bundle.tokenizer:  # images or waveforms
        job["filling"] = probes[0][0][0], 1
    elif "generate" not in bundle.settings:  # the long probe, with about how many tokens it has
        job["filling"] = probes[1][0][0], min(_limit(bundle) or _WORDS_OTHERWISE, _MOST_TOKENS)
    found = _in_new_process(folder, job)
    there = [Observed(*each) for each in found["observed"]]
    if fault := _difference(there, _observed(here, probes), bundle.expected, is_rounded):
        raise Unsupported(f"The folder was not written: on a probe, {fault}.")
    return Run(json.loads(found["printed"]), found["runs"], found["cold_start_s"], found["memory_bytes"])


def _difference(there: list[Observed], here: list[Observed], original: list[Observed], is_rounded: bool) -> str:
    answers = [[answer for probe in side for answer in probe.answers] for side in (there, here, original)]
    if not here[0].outputs:  # Rounding may change any token of a generator, so the run has judged those by quality.
        sides = {"the model in this process": answers[1]} | ({} if is_rounded else {"the original": answers[2]})
        for whose, theirs in sides.items():
            for ours, other in zip(answers[0], theirs, strict=True):
                if ours["text"] != other["text"]:
                    return f"its run.py writes {ours['text']!r:.100}, and {whose} {other['text']!r:.100}"
        return ""
    rounding = _errors(here, original)
    off, allowed = (np.median(rounding), _SAME_IF_ROUNDED) if is_rounded else (rounding.max(), _SAME)
    if not off <= allowed:
        return f"the model's outputs differ from the original's by {off:.1%}. Has it changed since it was measured?"
    if not (apart := _errors(there, here).max()) <= _SAME + is_rounded * _REROUNDING * rounding.max():
        return f"the outputs in its run.py differ from those of the model in this process by {apart:.1%}"
    for ours, other in zip(answers[0], answers[1], strict=True):
        if ours.keys() != other.keys() or not (is_rounded or _are_same(ours, other)):
            return f"its run.py answers {ours!r:.200}, and the model in this process {other!r:.200}"
    return ""


def _errors(found: Sequence[Observed], expected: Sequence[Observed]) -> np.ndarray:
    """Each row's relative error. A few logits can lie near zero by chance, so their size counts as 1 at least."""
    ours, theirs = ([row for probe in side for row in probe.outputs] for side in (found, expected))
    if list(map(np.shape, ours)) != list(map(np.shape, theirs)):
        return np.array([np.inf])
    sizes = np.maximum([np.linalg.norm(row) for row in theirs], 1)
    return np.array([np.linalg.norm(a - b) for a, b in zip(ours, theirs, strict=True)]) / sizes


def _are_same(ours: Any, other: Any) -> bool:
    if isinstance(ours, dict) and isinstance(other, dict):
        return ours.keys() == other.keys() and all(_are_same(ours[key], other[key]) for key in ours)
    if isinstance(ours, list) and isinstance(other, list):
        return len(ours) == len(other) and all(map(_are_same, ours, other))
    return abs(ours - other) <= _SAME * max(1, abs(other)) if isinstance(ours, float) else ours == other


def child_environment() -> dict[str, str]:
    """For a process that runs a folder. It finds the packages that this one does, and does not ask the Hub."""
    paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    return os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}


def _in_new_process(folder: Path, job: Mapping[str, Any]) -> dict[str, Any]:
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as scratch:
        given, result = Path(scratch, "job"), Path(scratch, "result")
        given.write_bytes(pickle.dumps(job))
        command, started = [sys.executable, "-P", driver.__file__, str(given), str(result)], time.time()
        try:
            ran = subprocess.run(
                command,
                cwd=folder,
                env=child_environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_MOST_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Unsupported(f"The folder was not written: its run.py took over {_MOST_SECONDS} s.") from None
        said = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        if "MemoryError" in said or -ran.returncode == getattr(signal, "SIGKILL", None):
            raise NoMemory("It has to be proved in a second process, for which there was too little memory.")
        if ran.returncode:
            raise Unsupported(f"The folder was not written: its run.py fails. {said or f'It exits {ran.returncode}.'}")
        found = pickle.loads(result.read_bytes())
    return found | {"cold_start_s": found["answered_at"] - started}
