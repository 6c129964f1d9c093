"""A run on the CPU, turned into what a GPU would have written. Every time here is made up, and none may be quoted.

The fields are filled as measure/timing.py, profile.py and environment.py fill them on CUDA.
"""

import statistics
from dataclasses import replace

from workbench.records import Bulk, Operator
from workbench.stats import median_interval, speedup

GPU = "NVIDIA Made-Up 80GB PCIe"  # the device's name alone, with no count of threads
WALL_MS = {"baseline": 2.9, "sorted baseline": 2.6, "bettertransformer": 1.7, "jagged": 0.087, "onnx": 0.94}
BUSY = 0.8  # of a call's time, between its two events
KERNELS = (  # cut at 60 characters
    "sm90_xmma_gemm_f16f16_f16f32_f32_tn_n_tilesize128x128x64_war",
    "void at::native::vectorized_elementwise_kernel<4, at::native",
    "void at::native::(anonymous namespace)::vectorized_layer_nor",
    "fmha_cutlassF_f16_aligned_64x64_rf_sm80(PyTorchMemEffAttenti",
)


def report_on_cuda(report):
    bulk = report.sorted_baseline
    return replace(
        _placed(report),
        results=tuple(map(_timed, report)),
        sorted_baseline=bulk and _timed(bulk).updated(operators=(), p50_ms=None, p95_ms=None, peak_bytes=None),
        code=_on_cuda(report.code),
        noisy=False,
        starved=False,
    )


def sweep_on_cuda(curves):
    def timed(point):
        size = 0.5 + point.batch_size * point.length / 256
        results = (_timed(r, size, point.batch_size).updated(operators=(), bulk=None) for r in point)
        return replace(point, results=tuple(results), noisy=False, starved=False, notes=())

    return replace(_placed(curves), points=tuple(map(timed, curves)))


def _placed(run):
    rounded = {"dtype": "float16", "device": "cuda", "model": "0" * 16}  # the weights' digest follows their dtype
    about = {"device": "cuda:0", "dtype": "float16", "hardware": GPU, "notes": ()}
    return replace(run, **about, fingerprint=run.fingerprint | rounded)


def _timed(result, size=1.0, rows=32):
    def rounds(name):
        return [size * WALL_MS[name] * (1 + 0.01 * ((number * len(name)) % 7)) for number in range(9)]

    wall, is_onnx = rounds(result.name), result.file is not None
    ratio, interval = (1.0, (1.0, 1.0)) if result.name == "baseline" else speedup(rounds("baseline"), wall)
    median = statistics.median(wall)
    return result.updated(
        speedup=ratio,
        speedup_interval=interval,
        latency_ms=median,
        latency_interval_ms=median_interval(wall),
        device_ms=BUSY * median,
        rounds_ms=tuple(wall),
        p50_ms=median,
        p95_ms=max(wall),
        throughput=1e3 * rows / median,
        bulk=result.bulk and Bulk(0.9 * ratio, (0.9 * interval[0], 0.9 * interval[1])),
        peak_bytes=None if is_onnx else 48_000_000,
        operators=() if is_onnx else tuple(Operator(name, 0.5 / 2**place) for place, name in enumerate(KERNELS)),
        ran=result.ran.replace("CPUExecutionProvider", "CUDAExecutionProvider").replace("fp32", "fp16"),
        code=_on_cuda(result.code),
    )


def _on_cuda(code):
    return code.replace("'cpu'", "'cuda:0'").replace("'float32'", "'float16'")
