import os

import pytest
import torch

if not torch.cuda.is_available():  # read when Triton is first imported
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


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
