"""A generator's tokens against the original's."""

import copy
from functools import partial

import pytest
import torch
from small_models import features, generator, ragged, whisper

import workbench as wb
from workbench.data.inputs import prepare
from workbench.runs.model_measurement import Original


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.slow
def test_generation(beams):
    def drifted(model):
        model.model.decoder.layers[0].fc2.weight *= 2
        return model

    def own_generate(model):
        model.generate = lambda input_features, **_: torch.full((len(input_features), 6), 7)
        return model

    model = whisper()
    model.generation_config.do_sample = True
    inputs, optimizations = {"input_features": features(model)}, ["jagged", "onnx", drifted, own_generate]
    report = wb.compare(model, optimizations, inputs, batch_size=4, generate={"num_beams": beams})
    assert [result.status for result in report.results[1:]] == ["match", "match", "mismatch", "mismatch"]
    assert "asks for sampling" in report.notes[0]
    assert "not a tie" in report["drifted"].reason
    assert report["drifted"].parity.word_error_rate > 0
    assert [pair.same for pair in report["onnx"].parity.texts] == [True] * 6


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(("gap", "status"), [(1e-5, "close"), (1e-2, "mismatch")])
@pytest.mark.slow
def test_a_flipped_near_tie_is_close_and_a_wider_gap_is_not(beams, gap, status):
    model, settings = whisper(tie_word_embeddings=False), {"num_beams": beams, "language": "en", "max_length": 5}
    model.proj_out = torch.nn.Linear(32, 64)
    model.proj_out.weight[[8, 9]] = 0
    model.proj_out.bias[[8, 9]] = torch.tensor([9 + gap, 9])

    def flipped(model):
        model.proj_out.bias[9] += 2 * gap
        return model

    result = wb.compare(model, [flipped], generate=settings)["flipped"]
    assert result.status == status
    assert "At step 0 the original has 8 and the variant 9" in result.parity.texts[0].explanation


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("after", ["other tokens", "nothing"])
def test_what_follows_a_tie_is_checked_too(beams, after):
    model, settings = whisper(tie_word_embeddings=False), {"num_beams": beams, "language": "en", "max_length": 8}
    model.proj_out = torch.nn.Linear(32, 64)
    model.proj_out.weight[[8, 9, 10]] = 0
    model.proj_out.bias[[8, 9, 10]] = torch.tensor([9 + 1e-5, 9, 8])

    def broken_after_a_tie(model):
        tokens = torch.tensor([[9, 10, 8, 8] if after == "other tokens" else [9]])
        model.generate = lambda decoder_input_ids, **_: torch.cat([decoder_input_ids, tokens], dim=1)
        return model

    report = wb.compare(model, [broken_after_a_tie], {"input_features": features(model, 1)}, generate=settings)
    assert report["broken_after_a_tie"].status == "mismatch"
    assert beams > 1 or "no tie explains" in report["broken_after_a_tie"].reason


@pytest.mark.parametrize(("dtype", "wrap"), [("bfloat16", lambda function: function), ("float32", wb.lossy)])
@pytest.mark.slow
def test_wrong_scores_count_even_where_the_tokens_hardly_show_them(dtype, wrap):
    model, settings = whisper(tie_word_embeddings=False), {"num_beams": 1, "language": "en", "max_length": 8}
    model.proj_out = torch.nn.Linear(32, 64)
    model.proj_out.weight[8:16] = 0
    model.proj_out.bias[8:16] = torch.tensor([9.0, 9, 8, 8, 8, 8, 8, 8])

    def tipped(model):
        model.proj_out.bias[9] += 0.0625 if dtype == "bfloat16" else 1e-3
        return model

    def broken(model):
        model.proj_out.bias[10:13] -= 3
        return tipped(model)

    inputs = {"input_features": features(model, 2)}
    report = wb.compare(model, [wrap(broken)], inputs, generate=settings, dtype=dtype, max_drop=1.0)
    assert report["broken"].status == ("mismatch" if dtype == "bfloat16" else "close")
    original = Original.of(wb.load(model, dtype=dtype), settings)
    workload = prepare(original.subject, inputs, 2, None)
    workload.batches = list(map(original.prompted, workload.batches))
    checker = original.checker(workload, partial(original.decoding.generate, original.subject.model))
    for change, drifts in ((tipped, False), (broken, True)):
        generate = partial(original.decoding.generate, change(copy.deepcopy(original.subject.model)))
        assert [fault.rule for fault in checker.check(generate, generate=generate).faults] == ["drift"] * drifts


@pytest.mark.slow
def test_another_search_is_no_tie_however_near_its_scores_are():
    """Teacher forcing alone would pass it: each token is among the best, and the whole scores lie within rounding."""

    def greedy(model):
        model.generate = lambda **arguments: type(model).generate(model, **arguments | {"num_beams": 1})
        return model

    model, settings = generator("bart"), {"num_beams": 4, "max_new_tokens": 10}
    result = wb.compare(model, [greedy], ragged(model, [5, 9, 3, 8]), generate=settings, dtype="bfloat16")["greedy"]
    margins = [pair.divergence.search_margin for pair in result.parity.texts if pair.divergence]
    assert result.status == "mismatch" and min(margins) < 0.1
