"""Encoders on a CPU beside what people deploy: ONNX Runtime, OpenVINO and CTranslate2, each in its own process."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Times, announce, ratio, target
from processes import Contestant, Processes
from transformers import AutoModel, AutoTokenizer, logging

import workbench as wb
from workbench.data.batches import padding_share
from workbench.data.samples import FOLDER
from workbench.kernels import machine
from workbench.runtime.kernels.profile import profiled
from workbench.tasks import Batch
from workbench.units import duration

sys.path.append(str(Path(__file__).parents[1] / "extensions/openvino"))
MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "modernbert": "answerdotai/ModernBERT-base",
}
INT8_PEERS = ("ONNX Runtime int8", "OpenVINO int8", "CTranslate2 int8")
OURS = ("jagged fp32", "jagged bf16", "jagged int8", "onnx int8", "onnx file int8")  # the last is without our runner
NAMES = ("ONNX Runtime fp32", "OpenVINO bf16", *INT8_PEERS, *OURS)
BATCH, QUERIES, CALIBRATION = 16, 24, 32
Run = Callable[[Batch], Any]


def in_onnx_runtime(path: Path) -> Run:
    """A file in a plain session, as any language would run it."""
    import onnxruntime

    threads = onnxruntime.SessionOptions()
    threads.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, threads, providers=["CPUExecutionProvider"])
    needed = [value for value in session.get_inputs() if not value.type.startswith("optional")]
    types = {"tensor(int32)": np.int32, "tensor(float)": np.float32}
    kinds = {value.name: types.get(value.type, np.int64) for value in needed}
    return lambda batch: session.run(None, {name: batch[name].numpy().astype(kinds[name]) for name in kinds})[0]


def onnx_runtime(model: Any, precision: str, calibration: list[Batch], folder: Path) -> Run:
    """Its own export recipe: a trace, its transformer fusions, and dynamic quantization."""
    if (finished := folder / f"{precision}.onnx").exists():
        return in_onnx_runtime(finished)
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from workbench_openvino import _Positional

    example, traced, path = calibration[0], str(folder / "traced.onnx"), str(folder / "fp32.onnx")
    plain, axes = _Positional(model, list(example), ["last_hidden_state"]).eval(), {0: "batch", 1: "length"}
    options = {"input_names": list(example), "dynamic_axes": dict.fromkeys(example, axes), "opset_version": 17}
    torch.onnx.export(plain, tuple(example.values()), traced, dynamo=False, **options)
    optimize_model(traced, "bert", model.config.num_attention_heads, model.config.hidden_size).save_model_to_file(path)
    if precision == "int8":  # without VNNI, its manual asks for 7-bit weights, as 8 saturate
        settings = {"per_channel": True, "weight_type": QuantType.QInt8, "reduce_range": machine.host().needs_narrow}
        quantize_dynamic(path, finished, extra_options={"DefaultTensorType": 1}, **settings)
    return in_onnx_runtime(finished)


def openvino(model: Any, precision: str, calibration: list[Batch], folder: Path) -> Run:
    import workbench_openvino

    plugin = workbench_openvino.INT8 if precision == "int8" else workbench_openvino.BFLOAT16
    if refusal := plugin.refusal(model.config):
        raise wb.WorkbenchError(refusal)
    compiled = plugin.optimize(model, calibration)
    return lambda batch: compiled(**batch)[0]


def ctranslate2(model: Any, precision: str, calibration: list[Batch], folder: Path) -> Run:
    import ctranslate2

    converted = ctranslate2.converters.TransformersConverter(model.name_or_path).convert(str(folder / "model"))
    encoder = ctranslate2.Encoder(converted, compute_type=precision, intra_threads=torch.get_num_threads())

    def run(batch: Batch) -> Any:
        rows = [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        return np.asarray(encoder.forward_batch(rows).last_hidden_state)

    return run


def ours(tool: str, model: Any, precision: str, texts: list[str], folder: Path) -> Run:
    calibration = texts if precision == "int8" else None
    if tool == "jagged":
        model = wb.jagged.substitute(model, None if precision == "fp32" else precision, calibration)
    elif tool.startswith("onnx"):
        if not (path := folder / "model.onnx").exists():
            wb.onnx.export(model, path, precision, calibration=calibration)
        if tool == "onnx file":
            return in_onnx_runtime(path)
        model = wb.onnx.load(path, "cpu")
    return lambda batch: model(**batch)[0]


def product_share(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    with profiled() as profile:
        call()
    return sum(value for name, value in profile.seconds.items() if "matmul" in name) / (time.perf_counter() - start)


def build(
    name: str, label: str, passages: list[str], queries: list[str], texts: list[str], keep: Path | None
) -> Contestant:
    """All calibrate on the same `texts`. The outputs are mean-pooled."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    model, tokenizer = AutoModel.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)

    def batches(items: list[str], size: int) -> list[Batch]:
        options = {"padding": True, "truncation": True, "max_length": 256, "return_token_type_ids": False}
        return [
            dict(tokenizer(items[i : i + size], return_tensors="pt", **options)) for i in range(0, len(items), size)
        ]

    (tool, _, precision), peers = label.rpartition(" "), {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep / name / label if keep and tool.lower().startswith("onnx") else Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if peer := (peers | {"CTranslate2": ctranslate2}).get(tool):
            run = peer(model, precision, batches(texts, 8), folder)
        else:
            run = ours(tool, model, precision, texts, folder)
    bulk = batches(sorted(passages, key=lambda text: len(tokenizer(text).input_ids)), BATCH)
    single = batches(queries, 1)
    if tool == "transformers":
        print(f"  The batches have {padding_share(bulk):.0%} padding.", flush=True)
    pooled = [(torch.as_tensor(run(b)).nan_to_num() * b["attention_mask"][..., None]).sum(1) for b in bulk + single]
    calls = {"bulk": [partial(run, batch) for batch in bulk], "queries": [lambda: [run(batch) for batch in single]]}
    return Contestant(calls, torch.cat(pooled).numpy(), product_share if tool == "jagged" else None)


def against_best(times: Times, own: tuple[str, ...], peers: tuple[str, ...], least: float) -> None:
    sides = [[name for name in names if name in times] for names in (own, peers)]
    if all(sides):
        target(times, *(min(names, key=lambda name: statistics.median(times[name])) for names in sides), least)


def contest(
    name: str,
    labels: list[str],
    passages: list[str],
    queries: list[str],
    texts: list[str],
    rounds: int,
    keep: Path | None,
) -> None:
    print(f"\n{name}: {len(passages)} sorted passages in batches of {BATCH}, and {len(queries)} queries one by one")
    baseline = "transformers fp32"
    processes = Processes(
        {label: partial(build, name, label, passages, queries, texts, keep) for label in (baseline, *labels)}
    )
    works = {"bulk": processes.times("bulk", rounds), "queries": processes.times("queries", 3 * rounds)}
    expected, cosines = torch.tensor(processes.outputs[baseline]), {}
    print(f"  {'':18}{'bulk':>9}{'':20}{'floor':>9}{'a query':>10}{'':20}{'floor':>9}  cosine: mean, least")
    for label, vectors in processes.outputs.items():
        found, line = torch.cosine_similarity(torch.tensor(vectors), expected), f"  {label:18}"
        for (work, times), count in zip(works.items(), (1, len(queries)), strict=True):
            floor, gain = processes.floor_ms(label, work, times), ratio(times, label, baseline)[1] * (label != baseline)
            line += f"{duration(statistics.median(times[label]) / count):>9} {gain:19}"
            line += f"{duration(floor / count) if floor else '':>9} "
        cosines[label] = float(found.mean())
        print(f"{line}  {cosines[label]:.4f}  {found.min():.4f}")
    processes.close()
    for work, least in (("bulk", 1.3), ("queries", 1.1)):
        print(f" {work}")
        against_best(works[work], ("jagged int8", "onnx int8"), INT8_PEERS, least)
        if work == "bulk":
            against_best(works[work], ("jagged bf16",), ("OpenVINO bf16",), 1.3)
    against_best(works["queries"], ("jagged fp32",), ("ONNX Runtime fp32",), 0.9)
    against_best(works["queries"], ("onnx file int8",), ("ONNX Runtime int8",), 0.95)
    if own := cosines.get("onnx file int8"):
        print(f"  target: a mean cosine of 0.998 for our file: {own:.4f}, {'met' if own >= 0.998 else 'MISSED'}")
    if own := cosines.get("jagged int8"):
        least = max(0.998, *(cosines.get(peer, 0) for peer in INT8_PEERS))
        print(f"  target: a mean cosine over {least:.4f} for int8: {own:.4f}, {'met' if own > least else 'MISSED'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--passages", type=Path, default=FOLDER / "texts.txt", help="with more, its last 32 calibrate")
    parser.add_argument("--queries", type=Path, default=FOLDER / "texts.txt", help="short texts, one on each line")
    parser.add_argument("--count", type=int, default=64, help="of passages")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the ONNX files, for the next run to use")
    arguments = parser.parse_args()
    announce(torch.device("cpu"))
    print(f"Instructions: {machine.host()}")
    everything, short = wb.read_inputs(arguments.passages), wb.read_inputs(arguments.queries)[:QUERIES]
    is_enough = len(everything) >= arguments.count + CALIBRATION
    unseen = everything[-CALIBRATION:] if is_enough else wb.read_inputs(FOLDER / "calibration/texts.txt")
    for key in arguments.models:
        contest(
            MODELS[key], arguments.only, everything[: arguments.count], short, unseen, arguments.rounds, arguments.keep
        )
