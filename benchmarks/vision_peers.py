"""ViT-base on one image at a time, beside the int8 of ONNX Runtime and of OpenVINO, each in its own process."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from common import announce, ratio
from encoder_peers import Run, against_best, in_onnx_runtime, product_share
from processes import Contestant, Processes
from transformers import logging

import workbench as wb
from workbench.data import samples
from workbench.data.inputs import prepare
from workbench.kernels import machine
from workbench.tasks import Batch
from workbench.units import duration

MODEL, BASELINE = "google/vit-base-patch16-224", "transformers fp32"
INT8_PEERS = ("ONNX Runtime dynamic int8", "ONNX Runtime static int8", "OpenVINO int8")
NAMES = (*INT8_PEERS, "jagged fp32", "jagged bf16", "jagged int8")
LEAST_GAIN, LEAST_COSINE = 1.2, 0.998


def onnx_runtime(model: Any, is_static: bool, calibration: list[Batch], folder: Path) -> Run:
    """A trace for one image. Dynamic quantization follows its transformer fusions, and static its own preparation."""
    if not (finished := folder / "int8.onnx").exists():
        from onnxruntime import quantization
        from onnxruntime.transformers.optimizer import optimize_model
        from workbench_openvino import _Positional

        model.set_attn_implementation("eager")  # whose trace has fewer nodes
        plain, path = _Positional(model, ["pixel_values"], ["logits"]).eval(), str(folder / "fp32.onnx")
        example = tuple(calibration[0].values())
        opset = 20 if is_static else 17  # 20 has one operator for GELU, which the fusions otherwise provide
        torch.onnx.export(plain, example, path, dynamo=False, input_names=["pixel_values"], opset_version=opset)
        settings = {"per_channel": True, "reduce_range": machine.host().needs_narrow}
        settings |= {"op_types_to_quantize": ["MatMul", "Gemm", "Attention"]}
        if is_static:
            quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
            rows = iter([{"pixel_values": batch["pixel_values"].numpy()} for batch in calibration])
            reader, unsigned = SimpleNamespace(get_next=partial(next, rows, None)), quantization.QuantType.QUInt8
            quantization.quantize_static(path, finished, reader, activation_type=unsigned, **settings)
        else:
            sizes = model.config.num_attention_heads, model.config.hidden_size
            optimize_model(path, "vit", *sizes).save_model_to_file(path)
            quantization.quantize_dynamic(path, finished, extra_options={"DefaultTensorType": 1}, **settings)
    return in_onnx_runtime(finished)


def openvino(model: Any, calibration: list[Batch], folder: Path) -> Run:
    """NNCF's recipe for transformers, compiled for the one shape."""
    from workbench_openvino import INT8, library

    if not (folder / "model.xml").exists():
        graph = INT8.optimize(model, calibration).graph
        graph.reshape(list(calibration[0]["pixel_values"].shape))
        library("openvino").save_model(graph, folder / "model.xml", compress_to_fp16=False)
    compiled = INT8.load(folder)
    return lambda batch: compiled(**batch)[0]


def build(label: str, images: Path | None, keep: Path | None) -> Contestant:
    """All calibrate on the built-in photographs, and start from the processor's pixels."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    subject, (tool, _, precision) = wb.load(MODEL, device="cpu"), label.rpartition(" ")
    given = samples.photographs(), images or samples.pictures()
    model, (calibration, batches) = subject.model, (prepare(subject, each, 1).batches for each in given)
    if tool == "jagged":
        model = wb.jagged.substitute(subject, None if precision == "fp32" else precision)

    def run(batch: Batch) -> Any:
        return model(**batch).logits

    with tempfile.TemporaryDirectory() as scratch:
        (folder := (keep or Path(scratch)) / label).mkdir(parents=True, exist_ok=True)
        if tool == "OpenVINO":
            run = openvino(model, calibration, folder)
        elif tool.startswith("ONNX Runtime"):
            run = onnx_runtime(model, "static" in tool, calibration, folder)
    logits = torch.cat([torch.as_tensor(run(batch)) for batch in batches]).numpy()
    calls = {"images": [lambda: [run(batch) for batch in batches]]}
    return Contestant(calls, logits, product_share if tool == "jagged" else None)


def contest(labels: list[str], images: Path | None, rounds: int, keep: Path | None) -> None:
    processes = Processes({label: partial(build, label, images, keep) for label in (BASELINE, *labels)})
    times, expected = processes.times("images", rounds), torch.tensor(processes.outputs[BASELINE])
    print(f"\n{MODEL}: {len(expected)} images one by one")
    print(f"  {'':26}{'an image':>9}{'':22}{'floor':>9}  the logits' cosine: mean, least; the same label")
    cosines = {}
    for label, logits in processes.outputs.items():
        cosines[label] = found = torch.cosine_similarity(logits := torch.tensor(logits), expected)
        same, floor = int((logits.argmax(1) == expected.argmax(1)).sum()), processes.floor_ms(label, "images", times)
        gain = ratio(times, label, BASELINE)[1] * (label != BASELINE)
        line = f"  {label:26}{duration(statistics.median(times[label]) / len(expected)):>9} {gain:21}"
        line += f"{duration(floor / len(expected)) if floor else '':>9}"
        print(f"{line}  {found.mean():.4f}  {found.min():.4f}  {same}")
    processes.close()
    against_best(times, ("jagged int8",), INT8_PEERS, LEAST_GAIN)
    if "jagged int8" in cosines:
        own = float(cosines["jagged int8"].mean())
        print(f"  target: a mean cosine of {LEAST_COSINE}: {own:.4f}, {'met' if own >= LEAST_COSINE else 'MISSED'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--images", type=Path, help="a folder of photographs")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the peers' files, for the next run to use")
    arguments = parser.parse_args()
    announce(torch.device("cpu"))
    print(f"Instructions: {machine.host()}")
    contest(arguments.only, arguments.images, arguments.rounds, arguments.keep)
