import gc
import os

import pytest
import torch
from lab import CHROMIUM
from traces import cached

if not torch.cuda.is_available():  # read when Triton is first imported
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    needs = {
        "cuda": (torch.cuda.is_available(), "an NVIDIA GPU"),
        "browser": (CHROMIUM or os.environ.get("CI"), "Chromium on the PATH"),
    }
    for item in items:
        for marker, (is_here, what) in needs.items():
            if item.get_closest_marker(marker) and not is_here:
                item.add_marker(pytest.mark.skip(reason=f"needs {what}"))
    long_files = {item.path for item in items if item.get_closest_marker("hub") or item.get_closest_marker("browser")}
    items.sort(key=lambda item: item.path not in long_files)  # first, so that both processes end together


@pytest.fixture(autouse=True)
def slow_steps(request, monkeypatch):
    """Traces are cached, and a quick test may not trace. Small runs skip the profiler, which is slow."""
    markers = {marker.name for marker in request.node.iter_markers()}
    if "slow" in markers:
        monkeypatch.setattr(torch.onnx, "export", cached(torch.onnx.export, request.config.cache.mkdir("traces")))
    if not markers & {"slow", "hub", "cuda"}:
        monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: pytest.fail("Mark a test that traces as slow."))
    if not markers & {"hub", "cuda", "profiled"}:
        monkeypatch.setattr("workbench.runs.trial._profile", lambda _: ())


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Every run ends with a collection, which would otherwise walk all that the libraries have made."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def quick_and_gradient_free(monkeypatch):
    """Benchmarks take their fewest rounds: no test depends on a measured speed."""
    monkeypatch.setattr("workbench.measure.timing.BUDGET_S", 0.0)
    monkeypatch.setattr("workbench.measure.timing.SAMPLE_S", 1e-6)
    with torch.no_grad():
        yield


@pytest.fixture
def untimed(monkeypatch):
    """A comparison checks its variants' answers, and takes no times."""
    monkeypatch.setattr("workbench.runs.measurement.Measurement.time", lambda *_, **__: None)
    monkeypatch.setattr("workbench.measure.timing.Timer.warm_up", lambda *_: 1.0)
    monkeypatch.setattr("workbench.runs.trial._profile", lambda _: ())


@pytest.fixture
def without_our_kernels(monkeypatch):
    """As on an old CPU, where jagged runs on PyTorch's operators."""
    monkeypatch.setattr("workbench.kernels.machine.host", lambda: None)


@pytest.fixture
def unproved(monkeypatch):
    """A saved folder is not run in a new process, which for one that needs the workbench would import torch."""
    from workbench.shipping import proof

    monkeypatch.setattr(proof, "prove", lambda *_: proof.Run({}, "It was not run.", 1.0, 10**8))


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    """A small random classifier, saved with a tokenizer that knows the sample's words."""
    from small_models import encoder, word_tokenizer

    folder = tmp_path_factory.mktemp("small-bert")
    tokenizer = word_tokenizer()
    tokenizer.save_pretrained(folder)
    model = encoder("bert", "SequenceClassification", vocab_size=len(tokenizer), max_position_embeddings=64)
    model.save_pretrained(folder)
    return str(folder)
