"""A decoder's steps on our kernels give the model's own logits, however the rows of its cache are chosen."""

from dataclasses import replace

import kernel_runs
import numpy as np
import pytest
import torch
from small_models import GENERATORS, OTHER_GENERATORS, generator, whisper
from targets import HOST, PLAIN, in_process, runs_here
from transformers.modeling_outputs import BaseModelOutput

from workbench.errors import BadArgument
from workbench.models.anatomy.lowering import decoder_of
from workbench.optimizations.jagged import native
from workbench.optimizations.jagged.generator import whole_decoder
from workbench.optimizations.quantization import Plan, Quantizer
from workbench.runtime.kernels.threads import OwnThreads
from workbench.runtime.native.generator import NativeGenerator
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


def packed(model, precision=None):
    """For any target, so that int8 keeps to the narrow limits."""
    own = decoder_of(model)
    inside = replace(own, embeddings=(), final=(), head=())
    inside = inside.map(Quantizer(Plan((), model), narrow=True, head_step=16)) if precision else inside
    return whole_decoder(own, native.packed(inside))


def check(model, target, lengths, precision=None, error=3e-5):
    """`lengths` has, for each turn, how many tokens each row is fed. Rows are dropped and repeated in between."""
    random, stack = np.random.default_rng(0), packed(model, precision)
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
    for (actual, normalizers, screened, floors), own in zip(found, expected, strict=True):
        np.testing.assert_allclose(normalizers, torch.from_numpy(actual).logsumexp(1), rtol=1e-6, atol=2e-6)
        assert ((actual == screened) | (np.maximum(actual, screened) < floors[:, None])).all()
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
    check(model, target, [[14, 1, 9], [1] * 4, [3, 1]], "int8", error=0.1)


@pytest.mark.parametrize("target", PLAIN, ids=str)
def test_the_screen_leaves_most_of_a_vocabulary_to_estimates_and_never_a_likely_token(target):
    model = generator("gpt2", vocab_size=5000)
    model.lm_head.weight[torch.arange(5000) % 1000 > 50] *= 0.2
    model.lm_head.weight *= 5
    check(model, target, [[3, 1, 2], [1] * 4])
    if runs_here(target):
        together, alone = (started(model, rows) for rows in ([[5], [6], [7]], [[6]]))
        assert 0.5 < (together.likeliest(None)[0] != together.logits()[0]).mean() < 0.99
        assert np.array_equal(together.likeliest(None)[0][1], alone.likeliest(None)[0][0])
        assert np.array_equal(alone.likeliest(4100)[0][:, 4100:], alone.logits()[0][:, 4100:])


def started(model, rows):
    steps = NativeGenerator(packed(model), None, HOST, OwnThreads(HOST, 1)).start(len(rows))
    steps.feed(rows)
    return steps


def test_bad_input_is_refused():
    steps = started(generator("gpt2"), [[5, 9]])
    wrong = ("token id", [[50]]), ("at least one", [[]]), ("at least one", [[1], [2]]), ("model's limit", [[5] * 79])
    for message, tokens in wrong:
        with pytest.raises(BadArgument, match=message):
            steps.feed(tokens)
