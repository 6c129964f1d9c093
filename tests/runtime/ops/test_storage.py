"""An operator list that was saved and loaded is the same list, and loading it needs no torch."""

import json
import subprocess
import sys
from dataclasses import is_dataclass, replace

import numpy as np
import pytest
import torch
from architectures import build, build_variant
from safetensors.numpy import load_file
from small_models import encoder, generator, ragged, whisper

from workbench.errors import BadArgument
from workbench.models.anatomy.lowering import decoder_of, encoder_of
from workbench.models.pooling import Pooling
from workbench.optimizations.packed.engine import Engine
from workbench.optimizations.packed.packing import TOKEN, pack
from workbench.optimizations.quantization import Plan, Quantizer
from workbench.runtime import ops
from workbench.runtime.ops import storage

MODELS = {"bert": encoder, "qwen3": lambda: build("qwen3"), "deberta": lambda: build_variant("deberta-v2-xlarge")}
NAMES = ["bert", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3", "deberta"))]


def reloaded(stack, folder):
    storage.save(stack, folder)
    return storage.load(folder, torch.from_numpy)


def run(engine, batch):
    packing = pack(batch["input_ids"].shape, batch["attention_mask"])
    packing.take(TOKEN, batch["input_ids"].numpy())
    return engine.encode(packing, None, embed=True)[0]


def assert_equal(actual, expected):
    assert isinstance(actual, torch.Tensor) if isinstance(expected, torch.Tensor) else type(actual) is type(expected)
    if is_dataclass(expected):
        assert_equal(tuple(vars(actual).values()), tuple(vars(expected).values()))
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype and torch.equal(actual, expected)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", NAMES)
def test_a_float_list_runs_to_the_same_bits(name, tmp_path):
    model = MODELS[name]()
    stack, batch = encoder_of(model), ragged(model)
    expected, real = run(Engine(stack), batch), batch["attention_mask"] != 0
    assert torch.equal(run(Engine(reloaded(stack, tmp_path)), batch), expected)
    torch.testing.assert_close(expected[real], model(**batch).last_hidden_state[real], atol=1e-4, rtol=1e-4)


def test_the_file_is_safetensors_and_its_matrices_start_on_cache_lines(tmp_path):
    storage.save(stack := encoder_of(encoder("bert", "SequenceClassification")), tmp_path)
    theirs, ours = load_file(tmp_path / storage.ARRAYS), storage.flattened(stack)[1]
    assert theirs.keys() == ours.keys() and all(np.array_equal(theirs[name], ours[name]) for name in ours)
    assert {op.weight.ctypes.data % 64 for op in ops.of_kind(ops.Linear, storage.load(tmp_path))} == {0}


def test_every_record_comes_back(tmp_path):
    steps = ops.Linear(torch.randn(4, 48), None, activation="tanh"), ops.Normalize(), ops.Truncate(3), ops.TopK(2)
    embedder = replace(encoder_of(encoder()), head=Pooling(("mean", "max"), steps, prompt_length=2).operators)
    decoders = [decoder_of(generator(name)) for name in ("prophetnet", "bart", "gemma3")]
    for stack in (embedder, encoder_of(whisper()), *decoders):
        assert_equal(reloaded(stack, tmp_path), stack)


def test_shared_layers_and_tied_weights_stay_so(tmp_path):
    layers = reloaded(encoder_of(build("albert")), tmp_path).layers
    assert (len(layers), len(set(layers))) == (8, 4)
    exact = decoder_of(model := generator("gpt2"))
    for stack in (exact, exact.map(Quantizer(Plan((), model)))):
        stack = reloaded(stack, tmp_path)
        assert ops.of_kind(ops.Linear, stack.head)[0].weight is stack.find(ops.Embedding).tokens


def test_a_process_without_torch_loads_and_saves_it(tmp_path):
    stack, again = encoder_of(encoder("bert", "SequenceClassification")), tmp_path / "again"
    storage.save(stack, tmp_path)
    again.mkdir()
    code = (
        "import sys; sys.modules['torch'] = None; from pathlib import Path; from workbench.runtime.ops import storage; "
        "storage.save(stack := storage.load(Path(sys.argv[1])), Path(sys.argv[2])); print(type(stack.weight).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path, again], text=True) == "ndarray\n"
    assert_equal(storage.load(again, torch.from_numpy), stack)


def test_what_cannot_be_saved_or_loaded_is_refused(tmp_path):
    with pytest.raises(BadArgument, match="no bfloat16"):
        storage.save(encoder_of(encoder().bfloat16()), tmp_path)
    with pytest.raises(BadArgument, match="no whole operator list"):
        storage.load(tmp_path)
    storage.save(encoder_of(encoder()), tmp_path)
    text = (file := tmp_path / storage.RECORDS).read_text()
    damages = {"format 2.*Upgrade": json.dumps(json.loads(text) | {"format": 2}), "JSONDecodeError": text[:-9]}
    for message, damaged in (damages | {"Sinks": text.replace('"Add"', '"Sinks"')}).items():
        file.write_text(damaged)
        with pytest.raises(BadArgument, match=message):
            storage.load(tmp_path)
    file.write_text(text)
    (tmp_path / storage.ARRAYS).write_bytes((tmp_path / storage.ARRAYS).read_bytes()[:-9])
    with pytest.raises(BadArgument, match="no whole operator list"):
        storage.load(tmp_path)
