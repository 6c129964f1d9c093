"""`capacity` beside MLPerf's own LoadGen on the same folder, and how long both feasibility questions take to answer."""

import argparse
import multiprocessing
import queue
import re
import runpy
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L12-v2"]
MOST_BATCH, STEPS, TRIAL_MS = 32, 7, 6000


def loadgen_rate(folder: Path, texts: list[str], p95_ms: float, threads: int, most_per_s: float) -> float:
    """By halving the range of rates. The server is one thread, which answers the waiting requests as one batch."""
    import mlperf_loadgen as lg

    run, waiting = runpy.run_path(str(folder / "run.py")), queue.SimpleQueue()
    run["load"](threads)
    run["answers"](texts)

    def serve() -> None:
        while True:
            batch = [waiting.get()]
            while len(batch) < MOST_BATCH and not waiting.empty():
                batch.append(waiting.get())
            run["answers"]([texts[index] for _, index in batch])
            lg.QuerySamplesComplete([lg.QuerySampleResponse(number, 0, 0) for number, _ in batch])

    threading.Thread(target=serve, daemon=True).start()
    system = lg.ConstructSUT(lambda samples: [waiting.put((each.id, each.index)) for each in samples], lambda: None)
    library = lg.ConstructQSL(len(texts), len(texts), lambda _: None, lambda _: None)
    settings, log, low, high = lg.TestSettings(), lg.LogSettings(), 0.0, most_per_s
    settings.scenario, settings.mode = lg.TestScenario.Server, lg.TestMode.PerformanceOnly
    settings.server_target_latency_ns, settings.server_target_latency_percentile = int(p95_ms * 1e6), 0.95
    settings.min_duration_ms, log.enable_trace = TRIAL_MS, False
    for step in range(STEPS):
        settings.server_target_qps = rate = (low + high) / 2
        settings.schedule_rng_seed = settings.sample_index_rng_seed = step
        with tempfile.TemporaryDirectory() as logs:
            log.log_output.outdir = logs
            lg.StartTestWithLogSettings(system, library, settings, log)
            summary = Path(logs, "mlperf_log_summary.txt").read_text()
        found_ms = int(re.search(r"95\.00 percentile latency \(ns\)\s*: (\d+)", summary)[1]) / 1e6
        print(f"  LoadGen at {rate:.0f} a second: a p95 of {found_ms:.1f} ms", flush=True)
        low, high = (rate, high) if found_ms <= p95_ms else (low, rate)
    return (low + high) / 2


def within(what: str, seconds: float, most: float) -> None:
    print(f"  target: {what} in {most} s: {seconds:.0f} s, {'met' if seconds <= most else 'MISSED'}", flush=True)


def main(texts_file: Path | None, p95_ms: float, folder: Path) -> None:
    import torch
    from common import announce

    import workbench as wb
    from workbench.data.samples import FOLDER

    announce(torch.device("cpu"))
    texts = list(wb.read_inputs(texts_file or FOLDER / "texts.txt"))
    if not folder.exists():
        start = time.perf_counter()
        print(best := wb.optimize(MODELS, texts, max_drop=0.1, device="cpu"))
        within("two small embedders", time.perf_counter() - start, 120)
        best.report.save(folder.with_suffix(".json"))
        best.save(folder)
    start = time.perf_counter()
    print(load := wb.capacity(folder, texts, p95_ms=p95_ms))
    within("a run of capacity", time.perf_counter() - start, 90)
    load.save(folder.with_suffix(".capacity.json"))
    ours = load.layouts[0]  # one process, as LoadGen's server is
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as alone:
        theirs = alone.submit(loadgen_rate, folder, texts, p95_ms, ours.threads, 1.2 * ours.saturation_per_s).result()
    off = ours.requests_per_s / theirs - 1
    said = f"{ours.requests_per_s:.0f} against {theirs:.0f} a second, {off:+.0%}"
    print(f"  target: within 15% of LoadGen: {said}, {'met' if abs(off) <= 0.15 else 'MISSED'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, help="one on each line (default: the built-in sample)")
    parser.add_argument("--p95-ms", type=float, default=20)
    parser.add_argument("--folder", type=Path, help="a saved one to measure, or where to keep the winner and the runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.texts, arguments.p95_ms, arguments.folder or Path(scratch, "winner"))
