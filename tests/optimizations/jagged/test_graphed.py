"""The CUDA encoder. With no GPU, its kernels are interpreted, and a recorder that runs again stands in for graphs."""

import pytest
import torch
from architectures import build, inputs_for
from small_models import assert_same, encoder, ragged

import workbench as wb
from workbench.optimizations.packed.conversion import fast_paths

graphed = pytest.importorskip("workbench.optimizations.jagged.graphed")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about filler tokens


class Rerun:
    def __init__(self, device):
        pass

    def capture(self, run):
        return run

    def take_turn(self):
        pass


@pytest.fixture
def substitute(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(graphed, "Recorder", Rerun)
    monkeypatch.setattr("workbench.optimizations.jagged.make_engine", graphed.GraphedEngine)
    return wb.jagged.substitute


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
@pytest.mark.slow
def test_replays_give_each_calls_own_result(substitute, kind):
    model = encoder(kind, num_hidden_layers=1).to(DEVICE)
    converted = substitute(model)
    batches = [ragged(model, lengths, seed=i) for i, lengths in enumerate([(9, 20), (3, 2), (70, 1), (9, 20)])]
    outputs = [converted(**batch) for batch in batches]
    for batch, output in zip(batches, outputs, strict=True):
        assert_same(output, model(**batch), batch["attention_mask"])
        assert not output.last_hidden_state[batch["attention_mask"] == 0].any()
    assert {key[:2] for key in converted.forward.engine()._graphs} == {(32, 4), (32, 2), (96, 4)}


@pytest.mark.parametrize("kind", ["mpnet", "modernbert", "roformer", "t5", "qwen3", "mbart"])
@pytest.mark.slow
def test_biases_windows_rotations_and_given_states(substitute, kind):
    model = build(kind).to(DEVICE)
    converted, batch = substitute(model), inputs_for(model, "holes")
    options = {"use_cache": False} if kind == "qwen3" else {}
    assert_same(converted(**batch, **options), model(**batch, **options), batch["attention_mask"])
    assert fast_paths(converted)[0].engine()._graphs


def test_hidden_states_and_half_precision(substitute):
    model = encoder(num_hidden_layers=2).to(DEVICE, torch.float16)
    converted, batch = substitute(model), ragged(model, (4, 7))
    for options in ({}, {"output_hidden_states": True}):
        assert_same(converted(**batch, **options), model(**batch, **options), batch["attention_mask"], 2e-2)
    assert "tanh GELU" in converted.forward.engine().describe()


@pytest.mark.slow
def test_the_least_recently_used_graph_goes(substitute, monkeypatch):
    monkeypatch.setattr(graphed, "MOST_GRAPHS", 2)
    model = encoder(num_hidden_layers=1).to(DEVICE)
    converted = substitute(model)
    for length in (5, 40, 5, 70):
        converted(**ragged(model, [length]))
    assert [key[:2] for key in converted.forward.engine()._graphs] == [(32, 1), (96, 2)]


def test_buckets_waste_little_and_are_few():
    sizes = {count: graphed.bucket(count) for count in range(1, 2**16)}
    assert all(0 <= size - count < max(32, count / 16) for count, size in sizes.items())
    assert len(set(sizes.values())) <= 128
