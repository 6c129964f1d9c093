"""A long recording on a CPU: transcribe() beside long-form generate() and faster-whisper, and memory against length."""

import argparse
import itertools
import multiprocessing
import re
import statistics
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import psutil
import soundfile
import torch
from common import announce, matmul_share, ratio, target
from processes import Contestant, Processes
from transformers import logging

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.runtime.audio import read_audio
from workbench.units import duration, size_text

BASELINE, OURS = "generate() fp32", "jagged fp32"
CONTESTANTS = (BASELINE, OURS, "jagged int8", "onnx fp32", "onnx int8", "faster-whisper float32", "faster-whisper int8")
WORD = r"[\w']+"
RATE, FILE_RATE = 16000, 48000
FLAT = 1.1  # the most that the peak may grow, from the shortest recording to the longest


def record(path: Path, clips: list[Path], minutes: float) -> int:
    """Whole clips in turn, with pauses, in stereo at 48 kHz. Gives how many it holds."""
    waves, count = [np.pad(read_audio(clip, FILE_RATE), (0, FILE_RATE // 2)) for clip in clips], 0
    with soundfile.SoundFile(path, "w", FILE_RATE, channels=2) as file:
        while file.frames < minutes * 60 * FILE_RATE:
            file.write(np.stack([waves[count % len(waves)]] * 2, axis=1))
            count += 1
    return count


def word_errors(expected: str, found: str) -> str:
    """Whatever their case and punctuation."""
    return f"{jiwer.wer(*(' '.join(re.findall(WORD, text.lower())) for text in (expected, found))):.1%}"


def transcriber(name: str, label: str, beams: int, folder: Path) -> Callable[[Path], str]:
    """From a file to its text. All seek by timestamps, with no sampling or carried-over text."""
    logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    tool, precision = label.split()
    if tool == "onnx":
        runner = wb.onnx.load(folder / f"{precision}.onnx", "cpu")
        return lambda file: runner.transcribe(file, "en", num_beams=beams).text
    if tool == "faster-whisper":
        import faster_whisper
        from ctranslate2.converters import TransformersConverter

        if not (converted := folder / label).exists():
            TransformersConverter(name, copy_files=["tokenizer.json"]).convert(str(converted))
        peer = faster_whisper.WhisperModel(str(converted), "cpu", 0, precision, torch.get_num_threads())
        options = {"beam_size": beams, "temperature": 0.0, "condition_on_previous_text": False}
        options |= dict.fromkeys(("compression_ratio_threshold", "log_prob_threshold", "no_speech_threshold"))
        return lambda file: "".join(s.text for s in peer.transcribe(read_audio(file, RATE), "en", **options)[0]).strip()
    subject = wb.load(name, device="cpu")
    if tool == "jagged":
        fast = wb.jagged.substitute(subject, None if precision == "fp32" else precision)
        return lambda file: wb.jagged.transcribe(fast, subject.processor, file, "en", num_beams=beams).text

    def generate(file: Path) -> str:
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True, "return_tensors": "pt"}
        batch = subject.processor(read_audio(file, RATE), sampling_rate=RATE, **whole)
        tokens = subject.model.generate(**batch, language="en", num_beams=beams, return_timestamps=True)
        return subject.processor.decode(tokens[0], skip_special_tokens=True).strip()

    return generate


def build(make: Callable[[], Callable[[Path], str]], file: Path) -> Contestant:
    call = partial(make(), file)
    return Contestant({"whole": [call]}, call(), matmul_share)


def peak_bytes(make: Callable[[], Callable[[Path], str]], file: Path) -> int:
    """The most resident memory of this process while it transcribes, beyond what it held with the model loaded."""
    transcribe, process, done = make(), psutil.Process(), threading.Event()
    seen = [process.memory_info().rss] * 2

    def watch() -> None:
        while not done.wait(0.01):
            seen[1] = max(seen[1], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    transcribe(file)
    done.set()
    return seen[1] - seen[0]


def speed(makers: dict[str, Callable[[], Callable[[Path], str]]], file: Path, rounds: int, truth: str) -> None:
    processes = Processes({label: partial(build, make, file) for label, make in makers.items()})
    times, first = processes.times("whole", rounds), next(iter(makers))
    for label, samples in times.items():
        text, gain = processes.outputs[label], ratio(times, label, first)[1] * (label != first)
        errors = f"{word_errors(processes.outputs[first], text)} word errors against {first}"
        errors += f", {word_errors(truth, text)} against the transcripts" if truth else ""
        floor = f"; floor {duration(processes.floor_ms(label, 'whole', times) or 0)}" if "jagged" in label else ""
        print(f"  {label:24}{duration(statistics.median(samples)):>9} {gain:19} {errors}{floor}", flush=True)
    if {OURS, BASELINE} <= times.keys():
        target(times, OURS, BASELINE, 3.0)
    processes.close()


def memory(makers: dict[str, Callable[[], Callable[[Path], str]]], files: dict[float, Path]) -> None:
    print("\nPeak memory beyond the loaded model, in a new process for each")
    peaks: dict[str, list[int]] = {label: [] for label in makers if label in (BASELINE, OURS, "onnx fp32")}
    for minutes, file in files.items():
        for label, found in peaks.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found.append(pool.submit(peak_bytes, makers[label], file).result())
        print(
            f"  {minutes:4g} min", *(f"{label} {size_text(found[-1]):>8}" for label, found in peaks.items()), sep="   "
        )
    for label, growth in ((label, found[-1] / found[0]) for label, found in peaks.items() if label != BASELINE):
        outcome = "met" if growth <= FLAT else "MISSED"
        print(f"  target: {label} flat in the length: {growth:.2f}× the shortest's, {outcome}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--clips", type=Path, default=FOLDER, help="a folder of English speech")
    parser.add_argument("--minutes", type=float, default=5, help="of the recording that is timed")
    parser.add_argument("--memory", type=float, nargs="*", default=[2, 20], metavar="MINUTES", help="none skips it")
    parser.add_argument("--transcripts", type=Path, help="a line for each clip, in the order of their names")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    announce(torch.device("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        root, speech = Path(scratch), wb.read_inputs(arguments.clips)
        for kind in (label.split()[1] for label in arguments.only if label.startswith("onnx")):
            wb.onnx.export(arguments.model, root / f"{kind}.onnx", kind, device="cpu")
        makers = {each: partial(transcriber, arguments.model, each, arguments.beams, root) for each in arguments.only}
        print(
            f"\n{arguments.model}, {arguments.beams} beams, {arguments.minutes:g} min of stereo at 48 kHz, from a file"
        )
        count, lines = record(root / "timed.wav", speech, arguments.minutes), arguments.transcripts
        said = itertools.islice(itertools.cycle(lines.read_text(encoding="utf-8").splitlines() if lines else ()), count)
        speed(makers, root / "timed.wav", arguments.rounds, " ".join(said))
        files = {minutes: root / f"{minutes}.wav" for minutes in sorted(arguments.memory)}
        for minutes, file in files.items():
            record(file, speech, minutes)
        if files:
            memory(makers, files)
