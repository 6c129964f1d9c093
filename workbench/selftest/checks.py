"""What is checked on each kind of device. Every verdict is that of a comparison, as a user would run it."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

from workbench import kernels, onnxruntime_wheel
from workbench.kernels import compiling, machine
from workbench.measure import timing
from workbench.measure.parity.differences import tolerance_for
from workbench.models.devices import DTYPES
from workbench.records import BASELINE, Result
from workbench.runs.operators.case import Data, OperatorCase
from workbench.runs.operators.implementations import OPERATORS, OURS
from workbench.runtime.kernels import host
from workbench.selftest.isolation import Check, Outcome
from workbench.variants import FLOATS, PRECISIONS, VARIANTS

TIMING_S = 1.0  # for each check, or the fewest rounds if those take longer
_FLOATS = {"cpu": ("float32", "bfloat16"), "cuda": FLOATS}
_OTHER_ENCODERS = ("small mpnet", "small modernbert", "small deberta-v2", "small qwen3")
_UNPADDED = ("small vit", "small dinov2", "small clip", "small siglip", "small wav2vec2")


def checks_for(device: torch.device) -> Iterator[Check]:
    """Those of a path are neighbours, and the paths that most people take come first."""
    is_gpu, floats = device.type == "cuda", _FLOATS[device.type]
    encoder, speech = ("BERT-base", "whisper-base") if is_gpu else ("MiniLM-L6", "whisper-tiny")
    with_int8 = floats if is_gpu else (*floats, "int8")

    def on_models(
        path: str, optimization: str, names: Sequence[str], dtypes: Sequence[str], **options: Any
    ) -> Iterator[Check]:
        for name in names:
            rows, longest = (8, 100) if name.startswith("small") or not is_gpu else (32, 256)
            sizes = {"rows": rows, "longest": longest} | options
            for dtype in dtypes:
                variant, original = _variant_for(optimization, dtype, device)
                run = partial(_compare, variant, name, original, device, **sizes)
                yield Check(path, name, dtype, run, _why_not(variant, original, device))

    if not is_gpu:
        yield Check("jagged", "kernels' trial", "float32", _trial, "" if host.host() else _without_kernels())
    yield from on_models("jagged", "jagged", [encoder, *_OTHER_ENCODERS], with_int8)
    # Their layers are those above, so one precision will do: the one that people run on this device.
    usual = ["float16" if is_gpu else "int8"]
    yield from on_models("jagged", "jagged", _UNPADDED, usual, rows=2, longest=40)
    yield from on_models("jagged", "jagged", ["small whisper"], usual, rows=2, generate={"max_new_tokens": 4})
    yield from on_models("bettertransformer", "bettertransformer", [encoder], floats)
    yield from on_models("onnx", "onnx", [encoder, *_OTHER_ENCODERS], with_int8)
    search = {"generate": {"num_beams": 4, "max_new_tokens": 32 if is_gpu else 8}, "longest": 20}
    yield from on_models("search", "onnx", [speech], with_int8, rows=4 if is_gpu else 1, **search)
    yield from on_models("search", "onnx", ["small t5", "small qwen3 LM"], with_int8, rows=4, **search)
    # After a forced token, all other scores are -inf, and CUDA's TopK pads the 10 candidates of 5 beams to 16.
    forced = {"num_beams": 5, "forced_bos_token_id": 1, "max_new_tokens": 8}
    yield from on_models("search", "onnx", ["small bart"], ["float32"], rows=4, longest=20, generate=forced)
    # Sorted, each batch has another number of tokens, and on CUDA needs another graph or a larger one.
    stream = {"rows": 90 if is_gpu else 15, "longest": 200, "batch_size": 3, "sort": True}
    yield from on_models("shapes", "jagged", [encoder], floats, **stream)
    for operator in OPERATORS:
        segments = (4096 if is_gpu else 256) // (8 if operator == "jagged_attention" else 1)
        for dtype in floats:
            case = OperatorCase(operator, segments, 64, 128, longest=256, dtype=DTYPES[dtype], device=device)
            run, has_kernel = partial(_compare_operator, case), operator != "jagged_attention"
            yield Check(operator, f"{segments:,} segments", dtype, run, _why_not(OURS, dtype, device, has_kernel))
    for dtype in floats:
        case = OperatorCase("AttentionPooling", 50, 40, 48, dtype=DTYPES[dtype], device=device)
        yield Check(case.operator, "gradients", dtype, partial(_gradients, case), _why_not(OURS, dtype, device, True))


def _variant_for(optimization: str, dtype: str, device: torch.device) -> tuple[str, str]:
    """The variant that computes in this dtype, and the dtype of its original. On a CPU that is float32 if it can be."""
    spec = VARIANTS.get(f"{optimization}:{PRECISIONS[dtype]}")
    if spec and spec.is_lossy("float32") and device.type == "cpu":
        return spec.name, "float32"
    return optimization, dtype


def _why_not(variant: str, dtype: str, device: torch.device, needs_kernels: bool = False) -> str:
    """Only what is known beforehand is a skip. A variant that is refused when it is built has failed its probe."""
    if (spec := VARIANTS.get(variant)) and (refusal := spec.refusal(device.type, dtype)):
        return refusal
    if dtype == "bfloat16" and compiling.is_before_ampere(device):
        return "A GPU before Ampere has no bfloat16."
    if variant == "onnx" and device.type == "cuda":
        import onnxruntime

        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            return onnxruntime_wheel.cure(torch.version.cuda, None)
    if spec and spec.optimization == "jagged" and spec.precision:
        return _without_kernels(spec.precision)
    return _without_kernels() if needs_kernels and device.type == "cpu" else ""


def _without_kernels(precision: str = "fp32") -> str:
    reason = machine.unsupported_reason(precision)
    return f"Our {precision} kernels do not run here, as {reason}." if reason else ""


def _trial() -> Outcome:
    """It is run anew, whatever an earlier one found."""
    if failure := machine.run_trial():
        return Outcome("fail", f"Our CPU kernels do not work here: {failure}.")
    return Outcome("pass", f"Our kernels for {host.host()} gave the right answers.")


def _compare(
    variant: str, name: str, dtype: str, device: torch.device, rows: int, longest: int, **options: Any
) -> Outcome:
    from workbench.runs.compare import compare
    from workbench.selftest.models import build, ragged_inputs

    timing.BUDGET_S = TIMING_S  # the process is this check's own
    spec = VARIANTS[variant]
    peers = ["bettertransformer"] if spec.optimization == "jagged" and not name.startswith("small") else []
    if spec.is_lossy(dtype):  # a random model has no quality to keep, and a fault is a mismatch whatever the limit
        options |= {"max_drop": 1}
    model = build(name)
    inputs = ragged_inputs(model, rows, longest)
    report = compare(model, [variant, *peers], inputs, device=device, dtype=dtype, **options)
    return _outcome(report.results, variant, {"notes": report.notes, "noisy": report.noisy})


def _compare_operator(case: OperatorCase) -> Outcome:
    from workbench.runs.operators.compare import compare_operator

    report = compare_operator(case, budget_s=TIMING_S)
    return _outcome([*report.results, *report.floors], OURS, {"notes": report.notes, "noisy": report.noisy})


def _outcome(results: Sequence[Result], name: str, about: dict[str, Any]) -> Outcome:
    ours = next(result for result in results if result.name == name)
    details = about | {"results": [_summary(result) for result in results]}
    if not ours.kept_parity:
        return Outcome("fail", f"{ours.status}: {ours.reason}", ours.ran, details=details)
    if ours.detoured or compiling.FAILED in ours.ran or compiling.CAPTURE_FAILED in ours.ran:
        return Outcome("fail", f"The answers were right, but a fallback gave them. {ours.ran}", details=details)
    peers = [result for result in results if result is not ours and result.kept_parity and result.timing.rounds_ms]
    ours_ms, names = median(ours.timing.rounds_ms), {BASELINE: "transformers"}
    speedups = {names.get(peer.name, peer.name): median(peer.timing.rounds_ms) / ours_ms for peer in peers}
    return Outcome("pass", ours.reason, ours.ran, ours.timing.latency_ms, speedups, details)


def _summary(result: Result) -> dict[str, Any]:
    kept = ("name", "status", "reason", "ran", "latency_ms", "device_ms", "rounds_ms", "conversion_s", "first_call_ms")
    return {name: getattr(result, name) for name in kept} | {"max_rel": result.parity.max_rel}


def _gradients(case: OperatorCase) -> Outcome:
    """Pooling's backward pass takes that of the softmax, and both matmuls."""
    data = Data(case)
    jagged = kernels.AttentionPooling(case.width, case.heads).to(case.device, case.dtype)
    padded = kernels.PaddedAttentionPooling(case.width, case.heads).to(case.device, torch.float64)
    padded.load_state_dict(jagged.state_dict())
    values = data.values(case.width).requires_grad_()
    exact = values.detach().double().requires_grad_()
    with torch.enable_grad():
        (actual,) = torch.autograd.grad(jagged(values, data.offsets).square().sum(), values)
        (expected,) = torch.autograd.grad(padded(data.padded(exact), data.mask).square().sum(), exact)
    error = float((actual - expected).norm() / expected.norm())
    if failure := next(iter(kernels.library.failures.values()), ""):
        return Outcome("fail", f"The reference ran, as {failure}.")
    is_close = error <= float(tolerance_for(case.dtype, torch.zeros(1)))
    return Outcome("pass" if is_close else "fail", f"The gradient's relative error is {error:.1e}.")
