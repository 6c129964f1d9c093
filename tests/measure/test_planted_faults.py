"""The checker as a whole: in every task and precision, no planted fault passes, and every honest variant does.

Only `make test-all` runs the bfloat16 cases, which are slow.
"""

import copy

import pytest
import torch
from architectures import speech_model
from faults import as_lossy, eager_attention, faults_for, in_bfloat16, int8_weights, reused_buffer
from small_models import encoder, features, generator, ragged, whisper

import workbench as wb
from workbench.data.inputs import prepare
from workbench.data.samples import random_inputs
from workbench.measure.parity.layers import hidden_states_of
from workbench.measure.parity.outputs import ParityChecker

pytestmark = pytest.mark.usefixtures("untimed")
LENGTHS = (5, 17, 3, 16, 9, 4, 12, 7, 6, 14, 3, 10, 8, 17, 5, 11, 4, 13, 6, 9, 15, 3, 7, 12)


def text_encoder(head, **changes):
    model = encoder(head=head, initializer_range=0.1, **changes)
    return model, ragged(model, LENGTHS)


def text_generator(name):
    model = generator(name)
    return model, ragged(model, LENGTHS[:6], left=not model.config.is_encoder_decoder)


def speech_to_letters():
    model = speech_model().model
    return model, random_inputs(model, list(LENGTHS[:8]))


TASKS = {
    "embedder": lambda: text_encoder(""),
    "reranker": lambda: text_encoder("SequenceClassification", num_labels=1),
    "classifier": lambda: text_encoder("SequenceClassification", num_labels=3),
    "token classifier": lambda: text_encoder("TokenClassification", num_labels=5),
    "question answering": lambda: text_encoder("QuestionAnswering"),
    "speech to letters": speech_to_letters,
    "speech": lambda: (model := whisper(), {"input_features": features(model)}),
    "translation": lambda: text_generator("bart"),
    "free text": lambda: text_generator("gpt2"),
}


@pytest.mark.parametrize(
    "precision", ["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.exhaustive), "lossy"]
)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_faults_fail_and_honest_variants_pass(task, precision):
    model, inputs = TASKS[task]()
    faults, honest = faults_for(wb.load(model), cut=12), [eager_attention, "bettertransformer"]
    if precision == "lossy":
        faults, honest = list(map(as_lossy, faults)), [wb.lossy(int8_weights), wb.lossy(in_bfloat16)]
    # In a random model's six short texts, one changed word is 2 points. From 22 points, a lost input is excused.
    limit = 0.2 if task == "speech" else None
    report = wb.compare(model, [*faults, *honest], inputs, dtype=precision.replace("lossy", "float32"), max_drop=limit)
    wrong, right = report.results[1 : 1 + len(faults)], report.results[1 + len(faults) :]
    assert not {r.name: r.reason for r in wrong if r.status != "mismatch"}
    assert not {r.name: r.reason for r in right if not r.kept_parity}
    assert len(wrong) >= 4 and all(result.quality for result in right)


def changing_logits(change):
    """`change` gets the logits, each position's number, and each row's length."""

    def variant(model):
        def run(**batch):
            logits, mask = model(**batch).logits, batch["attention_mask"]
            return change(logits, torch.arange(mask.shape[1])[:, None], mask.sum(1)[:, None, None])

        return run

    return variant


def with_a_shifted_layer(model):
    """Nothing after that layer sees it, but whoever reads its hidden states does."""
    first, second = model.bert.encoder.layer[:2]
    first.output.register_forward_hook(lambda module, args, output: output * 1.3)
    second.register_forward_pre_hook(lambda module, args: (args[0] / 1.3, *args[1:]))
    return model


ONE_RULE_EACH = {
    "drift": changing_logits(lambda x, at, length: x * 1.25),
    "lost inputs": changing_logits(lambda x, at, length: x.where(length != 11, 1.28 * x)),
    "late tokens": changing_logits(lambda x, at, length: x.where(at < 66, 1.2 * x)),
    "inputs of a length": changing_logits(lambda x, at, length: x.where(length > 6, 1.2 * x)),
    "lost tokens": changing_logits(lambda x, at, length: x.where((length != 78) | (at % 20 != 3), 1.6 * x)),
    "wrong mask": changing_logits(lambda x, at, length: x.where(length == len(at), 1.06 * x)),
    "one step": with_a_shifted_layer,
    "constant answer": changing_logits(lambda x, at, length: x.mean((0, 1)).expand_as(x)),
}


@pytest.mark.parametrize("rule", ONE_RULE_EACH)
def test_each_rule_finds_a_fault_that_no_other_does(rule):
    model = encoder(head="TokenClassification", num_labels=5, initializer_range=0.1)
    if rule == "constant answer":  # where all inputs get much the same one, so that it is nearly right
        model.classifier.bias += 20
    subject = wb.load(model)
    workload = prepare(subject, ragged(model, [*range(4, 40), 76, 78]), 64, None)
    checker = ParityChecker(subject, workload.batches, lambda batch: model(**batch), workload)
    broken = ONE_RULE_EACH[rule](copy.deepcopy(model))
    layers = hidden_states_of(broken) if rule == "one step" else None
    finding = checker.check(lambda batch: broken(**batch), hidden_states=layers, lossy=True)
    assert {fault.rule for fault in finding.faults} == {rule}


def test_a_reused_buffer_is_found_where_other_inputs_give_the_same_tokens():
    model = whisper()
    silence = {"input_features": torch.zeros_like(features(model)[:1])}
    result = wb.compare(model, [reused_buffer], silence, generate={"max_new_tokens": 3})["reused_buffer"]
    assert result.status == "mismatch" and "A later call overwrites" in result.reason
