"""Statuses must be true: faults planted through a user's function are caught and placed."""

import copy
import gc

import pytest
import torch
from architectures import reading_words
from small_models import encoder, ragged
from transformers.activations import ACT2FN

import workbench as wb
from workbench.data.readers import Inputs
from workbench.measure.parity import reference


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
@pytest.mark.slow
def test_planted_faults(fault, layer):
    model = encoder()
    before, inputs = copy.deepcopy(model.state_dict()), ragged(model, (5, 9, 30, 2, 7, 70, 3))
    report = wb.compare(model, [fault, "jagged"], inputs, batch_size=2)
    result = report[fault.__name__]
    assert (result.status, result.parity.first_bad_layer) == ("mismatch", layer)
    assert f"{fault.__name__} does not give the original's answers" in report.verdict
    assert report["jagged"].status == "match"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.slow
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


def test_the_worst_inputs_come_first_with_their_own_heat_maps():
    model = encoder()
    batch = ragged(model, [6] * 5)
    batch["input_ids"][3, 2], batch["input_ids"][1, 4] = 50, 51

    def spoilt(copy):
        copy.embeddings.word_embeddings.weight[50:52, 0] += torch.tensor([0.5, 0.01])
        return copy

    parity = wb.compare(model, [spoilt], batch, batch_size=2)["spoilt"].parity
    assert [worst.row for worst in parity.worst[:2]] == [heat.row for heat in parity.heat_maps[:2]] == [3, 1]
    assert [heat.tokens[heat.errors[0].index(max(heat.errors[0]))] for heat in parity.heat_maps[:2]] == ["50", "51"]


@pytest.mark.slow
def test_later_batches_are_run_once_and_not_kept(monkeypatch, bert_folder):
    monkeypatch.setattr(reference, "KEPT_BYTES", 1)
    subject, calls, held = wb.load(bert_folder, device="cpu"), [], []
    subject.model.register_forward_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(reference.Reference, "__del__", lambda self: held.append(len(self._held)), raising=False)

    def late(name, fault):
        def optimize(model):
            model._forward_hooks.clear()
            return lambda **batch: fault(model(**batch)) if batch["input_ids"].shape[1] > 9 else model(**batch)

        optimize.__name__ = name
        return optimize

    def watch(progress):
        seen.setdefault(progress.message, (len(calls), progress.report))

    texts, seen = Inputs(["thanks"] * 11 + ["the soup " * 9], ["0"] * 12), {}
    variants = [
        late("same", lambda out: out),
        late("off", lambda out: out.logits * torch.nan),
        late("raises", lambda out: 1 / 0),
    ]
    report = wb.compare(subject, variants, texts, batch_size=1, watch=watch)
    assert [result.status for result in report] == ["match", "match", "mismatch", "failed"]
    assert report["same"].quality == report["baseline"].quality and report["same"].quality is not None
    assert seen["Timing"][0] - seen["Checking batch 2 of 12"][0] <= 11 + 2 * 3  # and to look inside the worst
    assert "only the first 1 of 12 batches" in " ".join(seen["Checking batch 2 of 12"][1].notes)
    gc.collect()
    assert held[-1] == 2


@pytest.mark.slow
def test_a_function_may_return_arrays():
    def as_arrays(model):
        return lambda **batch: [output.cpu().numpy() for output in model(**batch).values()]

    assert wb.compare(encoder(), [as_arrays])["as_arrays"].status == "match"


@pytest.mark.slow
def test_a_lossy_variant_is_not_close_on_no_comparisons():
    subject = reading_words("SequenceClassification", num_labels=1)
    result = wb.compare(subject, ["onnx:int8"], [("thanks", "the soup")], device="cpu")["onnx:int8"]
    assert (result.status, result.parity.agreement) == ("mismatch", None)


def shaky(model, everywhere=False):
    """In bfloat16, its logits are unrelated to float32's at the token 7, or at all."""

    def amplify(module, args, kwargs, output):
        is_shaky = (kwargs["input_ids"] == 7)[..., None] | everywhere
        output.logits = torch.where(is_shaky, torch.sin(3e3 * output.logits.float()), output.logits.float())

    model.register_forward_hook(amplify, with_kwargs=True)
    return model


def itself(model):
    return model


@pytest.mark.slow
def test_one_unstable_token_sets_no_others_tolerance():
    model = shaky(encoder(head="TokenClassification", num_labels=32))
    batch = ragged(model, (9, 17, 4))
    batch["input_ids"][batch["input_ids"] == 7] = 8
    batch["input_ids"][1, 3] = 7

    def zeros(model):
        return lambda **batch: model(**batch).logits * 0

    def one_other_token(model):
        return lambda **batch: (
            model(**batch).logits * (1 + 0.3 * (batch["input_ids"] == batch["input_ids"][1, 9]))[..., None]
        )

    report = wb.compare(model, [zeros, dropped_mask, one_other_token, itself], batch, dtype="bfloat16")
    assert [result.status for result in report.results[1:]] == ["mismatch"] * 3 + ["close"]
    assert report.stable_dtype == "float32" and "In bfloat16 the original is itself too unstable" in report.verdict


def test_nothing_passes_where_the_original_is_noise():
    model = shaky(encoder(head="TokenClassification", num_labels=32), everywhere=True)
    result = wb.compare(model, [itself], ragged(model), dtype="bfloat16")["itself"]
    assert result.status == "mismatch" and "to judge anything by. Use float32" in result.reason


@pytest.mark.slow
def test_a_lossy_variant_with_a_stale_buffer_is_caught_after_the_timing():
    def stale(model):
        model.bfloat16()
        first = {}
        return lambda **batch: first.setdefault(batch["input_ids"].shape, model(**batch))

    result = wb.compare(encoder(), [wb.lossy(stale)])["stale"]
    assert result.status == "mismatch" and "reverse order" in result.reason
