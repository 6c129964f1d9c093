import gc
import os

import pytest
import torch

if not torch.cuda.is_available():  # read when Triton is first imported
    os.environ["TRITON_INTERPRET"] = "1"


SLOWEST = ("test_panel_in_lab", "test_real_models", "test_lessons", "test_docs", "test_installed_wheel")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOWEST)  # first, so that both processes end together
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Every run ends with a collection, which would otherwise walk all that the libraries have made."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def quick_and_gradient_free(monkeypatch):
    """Races take their fewest rounds: no test depends on a measured speed."""
    monkeypatch.setattr("workbench.measure.timing.BUDGET_S", 0.0)
    monkeypatch.setattr("workbench.measure.timing.SAMPLE_S", 1e-6)
    with torch.no_grad():
        yield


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
