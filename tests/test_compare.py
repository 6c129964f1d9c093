"""Statuses must be true: faults planted through a user's function are caught and placed."""

import copy
import threading
import weakref

import pytest
import torch
from small_models import HEADS, encoder, features, ragged, whisper
from transformers.activations import ACT2FN

import workbench as wb


def test_the_default_run(bert_folder):
    report = wb.compare(bert_folder, batch_size=8, device="cpu")
    assert [result.name for result in report] == ["baseline", "bettertransformer", "jagged", "onnx"]
    assert (report.task, report.inputs.count, report.inputs.batches) == ("text-classification", 32, 4)
    assert report.sorted_baseline.speedup > 0
    for result in report.results[1:]:
        assert result.status == "match"
        assert result.speedup_interval[0] < result.speedup < result.speedup_interval[1]
        assert 0 < result.parity.max_abs < 1e-4
        assert (len(result.parity.layers), result.parity.first_bad_layer) == (3, None)
        assert result.parity.heat_map.tokens[0] == "[CLS]"
        assert result.parity.agreement.text == "same label on 32 of 32 inputs"


@pytest.mark.parametrize(
    ("head", "labels", "measure"),
    [
        *zip(HEADS, [2] * 5, ["cosine", "same label", "same label", "same span", "same top word"], strict=True),
        ("SequenceClassification", 1, "same ranking"),
    ],
)
def test_each_task_has_its_own_measure(head, labels, measure):
    def other(model):
        torch.manual_seed(5)
        for parameter in model.parameters():
            parameter.normal_(0, 0.3)
        return model

    report = wb.compare(encoder(head=head, num_labels=labels, initializer_range=0.3), ["jagged", other])
    assert measure in report["jagged"].parity.agreement.measure
    assert report["jagged"].parity.agreement.value == pytest.approx(1)
    assert report["other"].parity.agreement.value < 0.99


def nudged_weight(model):
    model.encoder.layer[1].output.dense.weight[3] += 0.01
    return model


def nudged_embeddings(model):
    model.embeddings.position_embeddings.weight[2, 0] += 0.01
    return model


def swapped_activation(model):
    model.encoder.layer[2].intermediate.intermediate_act_fn = ACT2FN["quick_gelu"]
    return model


def not_a_number(model):
    model.encoder.layer[1].output.dense.bias[0] = torch.nan
    return model


def dropped_mask(model):
    return lambda attention_mask, **inputs: model(**inputs)


def overwritten_mask(model):
    return lambda attention_mask, **inputs: model(attention_mask=attention_mask.fill_(1), **inputs)


def wrong_past_sixty_tokens(model):
    model.embeddings.position_embeddings.weight[60:] = 0
    return model


@pytest.mark.parametrize(
    ("fault", "layer"),
    [
        (nudged_weight, 1),
        (nudged_embeddings, 0),
        (swapped_activation, 2),
        (not_a_number, 1),
        (dropped_mask, 0),
        (overwritten_mask, 0),
        (wrong_past_sixty_tokens, 0),
    ],
)
def test_planted_faults(fault, layer):
    model = encoder()
    before, inputs = copy.deepcopy(model.state_dict()), ragged(model, (5, 9, 30, 2, 7, 70, 3))
    report = wb.compare(model, [fault, "jagged"], inputs, batch_size=2)
    result = report[fault.__name__]
    assert (result.status, result.parity.first_bad_layer) == ("mismatch", layer)
    assert f"{fault.__name__} does not give the original's answers" in report.verdict
    assert report["jagged"].status == "match"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_outputs_of_another_form():
    def as_tuple(model):
        return lambda input_ids, attention_mask: model(input_ids, attention_mask, return_dict=False)

    def cropped(model):
        return lambda **inputs: (model(**inputs)[0][:, :-1], model(**inputs)[1])

    def no_pooler(model):
        model.pooler = None
        return model

    def right_only_when_inspected(model):
        return lambda **inputs: model(**inputs) if "output_hidden_states" in inputs else model(inputs["input_ids"])

    report = wb.compare(encoder(), [as_tuple, cropped, no_pooler, right_only_when_inspected])
    assert (report["as_tuple"].status, report["as_tuple"].parity.layers) == ("match", None)
    assert [result.status for result in report.results[2:]] == ["mismatch"] * 3
    assert "shape" in report["cropped"].reason
    assert "pooler_output is missing" in report["no_pooler"].reason


def test_pooled_outputs_count_even_when_as_wide_as_the_input():
    def last_logit_off(model):
        model.classifier.bias[-1] += 1
        return model

    model = encoder(head="SequenceClassification", num_labels=8)
    assert wb.compare(model, [last_logit_off], ragged(model, (3, 4), width=8))["last_logit_off"].status == "mismatch"


def test_truncated_texts_are_counted(bert_folder):
    report = wb.compare(bert_folder, [], ["soup " * words for words in (62, 63, 1, 200)])  # 2 of 64 tokens are special
    assert report.inputs.truncated == 2 and "2 of 4 inputs were truncated to 64" in report.notes[0]


def test_a_variant_that_runs_out_of_memory_in_the_race_lets_go_of_it():
    held, alive = [], []

    def greedy(model):
        def run(**batch):
            scratch = torch.ones(8)
            if alive:
                held.append(weakref.ref(scratch))
                raise torch.OutOfMemoryError("out of memory")
            return model(**batch)

        return run

    def watch(progress):
        if progress.message.startswith("Timing"):
            alive.append([ref for ref in held if ref() is not None])

    report = wb.compare(encoder(), [greedy, "jagged"], watch=watch)
    assert (report["greedy"].status, report["jagged"].status) == ("failed", "match") and report["jagged"].speedup
    assert held and not any(alive)


def test_one_failure_never_stops_the_others():
    def out_of_memory(model):
        raise torch.OutOfMemoryError("out of memory")

    def fails_later(model):
        calls = iter(range(3))
        return lambda **inputs: (next(calls), model(**inputs))[1]

    report = wb.compare(encoder(), [out_of_memory, lambda model: None, fails_later, lambda model: model, "jagged"])
    assert [result.status for result in report.results[1:]] == ["failed", "failed", "failed", "match", "match"]
    assert "out of memory" in report["out_of_memory"].reason
    assert "must return the model" in report["<lambda>"].reason
    assert report["<lambda> 2"].parity.max_abs == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_judged_against_float32(dtype):
    def off(model):
        model.encoder.layer[1].output.dense.weight *= 1.5
        return model

    model = encoder()
    report = wb.compare(model, ["bettertransformer", "jagged", "onnx", off], dtype=dtype)
    onnx = "match" if dtype == "float16" else "unsupported"
    assert [result.status for result in report.results[1:]] == ["match", "match", onnx, "mismatch"]
    assert report["off"].parity.first_bad_layer == 1
    assert (report.dtype, model.dtype) == (dtype, torch.float32)


def test_a_baseline_that_overflows_is_no_reference():
    model = encoder()
    model.encoder.layer[0].output.dense.bias += 1e5
    with pytest.raises(wb.WorkbenchError, match="Use float32"):
        wb.compare(model, dtype="float16")


def test_a_lossy_precision_is_close_only_over_its_floor(monkeypatch):
    assert wb.compare(encoder(), ["onnx:int8"])["onnx:int8"].status == "close"
    monkeypatch.setattr("workbench.measure.agreement.LOSSY_COSINE_FLOOR", 1.0)
    assert wb.compare(encoder(), ["onnx:int8"])["onnx:int8"].status == "mismatch"


def test_torch_compile_is_a_variant():
    model = encoder(num_hidden_layers=1)
    result = wb.compare(model, ["compile"], ragged(model))["compile"]
    assert result.status == "match", result.reason
    assert "torch.compile" in result.ran


def test_the_ordinary_path_is_reported():
    model = encoder()
    with pytest.warns(UserWarning, match="ordinary path"):
        result = wb.compare(model, ["jagged"], ragged(model, left=True))["jagged"]
    assert "took the ordinary path" in result.ran and result.detoured


def test_a_type_outside_the_table_still_takes_functions():
    model, names = encoder("deberta-v2"), ("bettertransformer", "jagged", "onnx")
    assert all("deberta-v2 is unverified" in wb.check(model)[name].reason for name in names)
    assert [wb.check(model)[name].ok for name in names] == [False, False, True]
    report = wb.compare(model.train(), ["jagged", lambda model: model])
    assert [result.status for result in report.results[1:]] == ["unsupported", "match"]
    assert model.training


def test_results_arrive_one_by_one_and_stop_keeps_them():
    stop, seen = threading.Event(), []

    def watch(progress):
        seen.append(len(progress.report.results) if progress.report else 0)
        if "onnx" in progress.message:
            stop.set()

    report = wb.compare(encoder(), watch=watch, stop=stop)
    assert seen == [0, 0, 1, 2, 3]
    assert (report.complete, report["jagged"].status, "onnx" in report) == (False, "match", False)
    assert "too few timing rounds" in report.verdict


@pytest.mark.parametrize("beams", [1, 3])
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
    assert [result.status for result in report.results[1:]] == ["unsupported", "match", "mismatch", "mismatch"]
    assert "asks for sampling" in report.notes[0]
    assert "not a tie" in report["drifted"].reason
    assert report["drifted"].parity.word_error_rate > 0
    assert [pair.same for pair in report["onnx"].parity.texts] == [True] * 6


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(("gap", "status"), [(1e-5, "close"), (1e-2, "mismatch")])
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizations": ["jaged"]}, "Unknown optimization 'jaged'"),
        ({"batch_size": 0}, "batch_size must"),
        ({"max_length": 500}, "max_length must be from 4 to 64"),
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "Cannot use cuda:99"),
        ({"dtype": "int4"}, "Unknown dtype"),
        ({"inputs": []}, "no inputs"),
        ({"inputs": "a sentence"}, "put it in a list"),
        ({"inputs": ["a \ud83d"]}, "surrogate"),
        ({"inputs": ["fine", None]}, "input 2 is None"),
        ({"inputs": {"input_ids": [[10**6]]}}, "input_ids must be from 0"),
        ({"inputs": {"pixel_values": [[1.0]]}}, "untouched model fails"),
        ({"generate": {"num_beams": 2}}, "does not generate"),
    ],
)
def test_bad_arguments(bert_folder, arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        wb.compare(bert_folder, **arguments)
    assert isinstance(caught.value, wb.WorkbenchError)


class Cliff(torch.nn.Module):
    """Amplifies the rounding of one token's product hundreds of times, as ModernBERT does to a token now and then."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        logits = self.inner(x)
        logits[-1, 2] += 0.01 * torch.sin(5e4 * logits[-1, 2])
        return logits


@pytest.mark.parametrize(
    ("place", "size", "status"), [(2, 3e-4, "match"), (2, 2e-3, "close"), (2, 0.1, "mismatch"), (1, 3e-4, "mismatch")]
)
def test_an_error_is_excused_only_where_the_original_is_itself_unstable(place, size, status):
    model = encoder(head="TokenClassification", num_labels=32)
    model.classifier = Cliff(model.classifier)

    def nudged(copy):
        def run(**batch):
            output = copy(**batch)
            output.logits[-1, place] *= 1 + size
            return output

        return run

    result = wb.compare(model, [nudged], ragged(model))["nudged"]
    assert result.status == status, result.reason
