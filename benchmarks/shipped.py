"""A saved int8 folder, from raw text to embeddings: beside the winner as measured, our ONNX folder, and the peers."""

import argparse
import runpy
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import announce, ratio
from encoder_peers import BATCH, INT8_PEERS, MODELS, QUERIES, against_best, ctranslate2, onnx_runtime, openvino
from processes import Contestant, Processes
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer
from transformers import AutoModel, logging

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.kernels import machine
from workbench.shipping.costs import folder_size
from workbench.tasks import Batch
from workbench.units import duration, size_text

KERNELS, ONNX, WINNER = "the folder", "our ONNX folder", "the winner"
FOLDERS = {KERNELS: "kernels", ONNX: "onnx"}
PEERS = dict(zip(INT8_PEERS, (onnx_runtime, openvino, ctranslate2), strict=True))
CALIBRATION, LONGEST, STARTS = 32, 256, 9
Embed = Callable[[list[str]], Any]


def save(name: str, texts: list[str], root: Path) -> None:
    """A checkpoint with no pooling of its own gets the mean. Each int8 variant is saved, whichever of them wins."""
    embedder = SentenceTransformer(name, device="cpu")
    embedder.max_seq_length = LONGEST
    embedder.save(str(root / "checkpoint"))
    best = wb.optimize(root / "checkpoint", texts, max_drop=0.5, optimizations=["jagged:int8", "onnx:int8"])
    best.save(root / FOLDERS[KERNELS], name="jagged:int8")
    best.save(root / FOLDERS[ONNX], name="onnx:int8")


def peer(label: str, root: Path, calibration: list[str]) -> Embed:
    """As a careful user writes it: the tokenizers package alone, batches sorted by length, and the mean in NumPy."""
    tokenizer = Tokenizer.from_file(str(root / FOLDERS[KERNELS] / "tokenizer.json"))

    def padded(rows: list[list[int]]) -> Batch:
        ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
        for number, row in enumerate(rows):
            ids[number, : len(row)], mask[number, : len(row)] = row, 1
        return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}

    def rows_of(texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]

    model = AutoModel.from_pretrained(root / "checkpoint").eval()
    examples = [padded(rows_of(calibration[start : start + 8])) for start in range(0, len(calibration), 8)]
    with tempfile.TemporaryDirectory() as scratch:
        run = PEERS[label](model, "int8", examples, Path(scratch))

    def embed(texts: list[str]) -> np.ndarray:
        rows, found = rows_of(texts), np.empty((len(texts), model.config.hidden_size), np.float32)
        order = sorted(range(len(rows)), key=lambda row: len(rows[row]))
        for start in range(0, len(rows), BATCH):
            hidden = np.asarray(run(padded([rows[row] for row in order[start : start + BATCH]])))
            for row, tokens in zip(order[start : start + BATCH], hidden, strict=True):
                found[row] = tokens[: len(rows[row])].sum(axis=0)
        return found / np.linalg.norm(found, axis=1, keepdims=True)

    return embed


def build(label: str, root: Path, passages: list[str], queries: list[str], calibration: list[str]) -> Contestant:
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if label in FOLDERS:
        embed = runpy.run_path(str(root / FOLDERS[label] / "run.py"))["answers"]
    else:
        embed = peer(label, root, calibration) if label in PEERS else wb.Optimized.load(root / "kernels").predict
    found = [*embed(passages), *(embed([query])[0] for query in queries)]
    calls = {"bulk": [partial(embed, passages)], "queries": [lambda: [embed([query]) for query in queries]]}
    return Contestant(calls, np.array([row if label in PEERS else row["embedding"] for row in found], np.float32))


def start(folder: Path, query: str, passages: list[str]) -> tuple[float, int]:
    """Milliseconds from starting run.py to its first answer, and its peak bytes once it has answered the passages."""
    started, pipes = time.perf_counter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([sys.executable, folder / "run.py"], **pipes) as process:
        send = partial(print, sep="\n", file=process.stdin, flush=True)
        send(query)
        process.stdout.readline()
        cold_ms = 1e3 * (time.perf_counter() - started)
        threading.Thread(target=send, args=passages).start()
        for _ in passages:
            process.stdout.readline()
        status = Path(f"/proc/{process.pid}/status").read_text()
    return cold_ms, 1024 * int(status.partition("VmHWM:")[2].split()[0])


def at_most(what: str, found: float, most: float) -> None:
    print(f"  target: {what} at most {most}×: {found:.2f}×, {'met' if found <= most else 'MISSED'}", flush=True)


def costs(root: Path, query: str, passages: list[str]) -> None:
    folders, times = {label: root / name for label, name in FOLDERS.items()}, {label: [] for label in FOLDERS}
    memory = {label: start(folder, query, passages)[1] for label, folder in folders.items()}
    for _ in range(STARTS):
        for label, folder in folders.items():
            times[label].append(start(folder, query, [])[0])
    for label, folder in folders.items():
        cold, size = duration(statistics.median(times[label])), size_text(folder_size(folder))
        print(f"  {label:18} starts in {cold}, peaks at {size_text(memory[label])} and takes {size} on disk")
    at_most("its cold start, of the ONNX folder's,", 1 / ratio(times, KERNELS, ONNX)[0], 1)
    at_most("its memory, of the ONNX folder's,", memory[KERNELS] / memory[ONNX], 1.5)
    weights = (root / "checkpoint/model.safetensors").stat().st_size
    at_most("its size, of the float32 weights,", folder_size(folders[KERNELS]) / weights, 0.4)


def contest(root: Path, passages: list[str], queries: list[str], calibration: list[str], rounds: int) -> None:
    expected = SentenceTransformer(str(root / "checkpoint"), device="cpu").encode(passages + queries)
    labels = KERNELS, WINNER, ONNX, *PEERS
    processes = Processes({label: partial(build, label, root, passages, queries, calibration) for label in labels})
    works = {"bulk": processes.times("bulk", rounds), "queries": processes.times("queries", 3 * rounds)}
    processes.close()
    print(f"  {'':18}{'bulk':>9}{'a query':>10}  cosine to encode(): mean, least")
    for label, vectors in processes.outputs.items():
        bulk, query = (statistics.median(times[label]) for times in works.values())
        cosines = torch.cosine_similarity(torch.tensor(vectors), torch.tensor(expected))
        spent = f"{duration(bulk):>9}{duration(query / len(queries)):>10}"
        print(f"  {label:18}{spent}  {cosines.mean():.4f}  {cosines.min():.4f}")
    for work, least in (("bulk", 1.4), ("queries", 1.5)):
        print(f" {work}")
        against_best(works[work], (KERNELS,), (WINNER,), 0.97)
        against_best(works[work], (KERNELS,), INT8_PEERS, least)
    costs(root, queries[0], passages)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["minilm", "bert"])
    parser.add_argument("--passages", type=Path, default=FOLDER / "texts.txt", help="with more, its last 32 calibrate")
    parser.add_argument("--queries", type=Path, default=FOLDER / "texts.txt", help="short texts, one on each line")
    parser.add_argument("--count", type=int, default=192, help="of passages")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--keep", type=Path, help="where the saved folders stay, for the next run to use again")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    announce(torch.device("cpu"))
    print(f"Instructions: {machine.host()}")
    everything, short = wb.read_inputs(arguments.passages), wb.read_inputs(arguments.queries)[:QUERIES]
    is_enough, long = len(everything) >= arguments.count + CALIBRATION, everything[: arguments.count]
    unseen = everything[-CALIBRATION:] if is_enough else wb.read_inputs(FOLDER / "calibration/texts.txt")
    with tempfile.TemporaryDirectory() as scratch:
        for key in arguments.models:
            if not (place := (arguments.keep or Path(scratch)) / key).exists():
                save(MODELS[key], unseen, place)
            print(f"\n{MODELS[key]}: {len(long)} passages at once, and {len(short)} queries one by one", flush=True)
            contest(place, long, short, unseen, arguments.rounds)
