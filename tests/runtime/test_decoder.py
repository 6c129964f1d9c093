"""A decoder's steps on our kernels give the model's own logits, however the rows of its cache are chosen."""

import kernel_runs
import numpy as np
import pytest
import torch
from small_models import GENERATORS, OTHER_GENERATORS, generator, whisper
from targets import HOST, PLAIN, in_process, runs_here
from transformers.modeling_outputs import BaseModelOutput

from workbench.errors import BadArgument
from workbench.models.anatomy.lowering import decoder_of
from workbench.optimizations.jagged.native import as_array
from workbench.optimizations.quantization import Plan, Quantizer
from workbench.runtime.kernels.steps import Arena
from workbench.runtime.kernels.threads import OwnThreads
from workbench.runtime.native.decoder import NativeDecoder
from workbench.runtime.native.layout import packed_decoder
from workbench.runtime.ops import storage

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HOST, reason="needs our kernels")]


def expected_logits(model, encoded, row):
    ids = torch.tensor([row])
    if encoded is None:
        return model(ids).logits[0]
    given = {"encoder_outputs": BaseModelOutput(torch.from_numpy(encoded)[None]), "use_cache": True}
    if model.config.model_type != "prophetnet":
        return model(**given, decoder_input_ids=ids).logits[0]
    for token in ids.split(1, dim=1):  # as in generation, since its stream differs for several tokens at once
        given["past_key_values"] = (outputs := model(**given, decoder_input_ids=token)).past_key_values
    return outputs.logits[0]


def check(model, target, lengths, stack=None, error=3e-5):
    """`lengths` has, for each turn, how many tokens each row is fed. Rows are dropped and repeated in between."""
    random, stack = np.random.default_rng(0), stack or decoder_of(model)
    sources = [random.normal(size=(count, stack.width)).astype(np.float32) for count in (150, 1, 17)]
    rows, script, expected = [(source if stack.memory else None, []) for source in sources], [], []
    for turn, counts in enumerate(lengths):
        chosen = np.sort(random.integers(len(rows), size=len(counts))) if turn else np.arange(3)
        fed = [random.integers(4, 40, count).tolist() for count in counts]
        rows = [(rows[row][0], rows[row][1] + new) for row, new in zip(chosen, fed, strict=True)]
        script.append((chosen, fed, every := turn % 2 == 1))
        own = (expected_logits(model, *row)[-len(new) if every else -1 :] for row, new in zip(rows, fed, strict=True))
        expected.append(torch.cat(list(own)))
    arguments = storage.flattened(stack), sources if stack.memory else 3, script
    found = (
        kernel_runs.decode(target, *arguments)
        if runs_here(target)
        else in_process(target, kernel_runs.decode, *arguments)
    )
    for actual, own in zip(found, expected, strict=True):
        assert ((torch.from_numpy(actual) - own).norm(dim=1) / own.norm(dim=1)).max() < error


@pytest.mark.parametrize("name", [*GENERATORS, *OTHER_GENERATORS, "whisper"])
def test_every_family(name):
    model = whisper() if name == "whisper" else generator(name)
    if "prophetnet" in name:
        check(model, HOST, [[1] * 3, *[[1] * 4] * 9])
        return
    check(model, HOST, [[1, 3, 2], [1] * 5, [1] * 2, [2, 5, 1], [1] * 4])
    check(model, HOST, [[13, 1, 6], [1] * 5, [1] * 2])


@pytest.mark.parametrize("target", PLAIN, ids=str)
def test_long_rows_that_outgrow_the_cache_on_every_target(target):
    check(generator("t5"), target, [[70, 1, 90], [100, 1, 100, 120], [1] * 3])


@pytest.mark.parametrize("target", PLAIN, ids=str)
def test_int8_with_its_cache_in_float16(target):
    model = generator("llama")
    check(model, target, [[14, 1, 9], [1] * 4, [3, 1]], rounded(model), error=0.1)


def rounded(model):
    exact = decoder_of(model)
    return type(exact)(**vars(exact.map(Quantizer(Plan((), model)))) | {"embeddings": exact.embeddings})


def test_the_cache_gives_the_models_own_keys_and_forgets_tokens_and_bad_input_is_refused():
    model, ids = generator("qwen3"), [5, 9, 7, 30, 11]
    decoder = NativeDecoder(packed_decoder(decoder_of(model), Arena(), as_array), HOST, OwnThreads(HOST, 1))
    logits = decoder.step(cache := decoder.start(1), [ids], every=True)
    own = model(torch.tensor([ids])).past_key_values.layers[0]
    for actual, expected in zip(decoder.keys_and_values(cache, 0, 0), (own.keys, own.values), strict=True):
        torch.testing.assert_close(torch.from_numpy(actual)[:, -expected.shape[2] :], expected[0], atol=1e-5, rtol=1e-5)
    cache.drop_last(2)
    assert np.array_equal(decoder.step(cache, [ids[3:]])[0], logits[-1])
    for message, tokens in (("token id", [[50]]), ("at least one", [[]]), ("at least one", [[1], [2]])):
        with pytest.raises(BadArgument, match=message):
            decoder.step(cache, tokens)
    short = NativeDecoder(packed_decoder(decoder_of(generator("gpt2")), Arena(), as_array), HOST, OwnThreads(HOST, 1))
    with pytest.raises(BadArgument, match="passes the model's limit"):
        short.step(short.start(1), [[5] * (short.longest + 1)])
