"""Quality in each task's metric, and the rule that judges lossy variants by it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from architectures import build, flipped, inputs_for, reading_words
from faults import as_lossy, in_bfloat16, int8_weights, past_token
from small_models import encoder, generator, ragged, word_tokenizer

import workbench as wb
from workbench.data.readers import Inputs
from workbench.data.samples import FOLDER
from workbench.stats import inputs_to_decide, paired_bootstrap

TEXTS = [text[:50] for text in wb.read_inputs(FOLDER / "texts.txt")]


def flipping(count):
    """The label of the inputs whose first token is under 4 + `count`."""

    def flips(model):
        return lambda **batch: model(**batch).logits * torch.where(batch["input_ids"][:, :1] < 4 + count, -1, 1)

    return wb.lossy(flips)


def numbered(rows=80):
    return {"input_ids": torch.arange(4, 4 + rows)[:, None].repeat(1, 3)}


def test_the_users_limit_decides():
    model = encoder(head="SequenceClassification", num_hidden_layers=1)
    strict, loose = (wb.compare(model, [flipping(8)], numbered(), max_drop=x)["flips"] for x in (0.02, 0.3))
    assert (strict.status, loose.status) == ("mismatch", "close") and strict.lossy
    quality = strict.quality
    assert (quality.metric, quality.value, quality.baseline) == ("same label", 0.9, 1)
    assert quality.drop == pytest.approx(0.1) and 0.02 < quality.interval[0] < 0.1 < quality.interval[1] < 0.2
    assert "over the quality limit of 2%" in strict.reason and quality.needed is loose.quality.needed is None
    assert "wb.lossy(flips)" in wb.compare(model, [flipping(0)], numbered(2), max_drop=0.3).code


def test_one_lost_input_needs_a_limit_beyond_the_default():
    model = encoder(head="SequenceClassification", num_hidden_layers=1)
    result = wb.compare(model, [flipping(1)], numbered())["flips"]
    assert result.status == "mismatch" and result.quality.is_within
    assert "For input 1," in result.reason and "set max_drop to 0.07" in result.reason
    assert wb.compare(model, [flipping(1)], numbered(), max_drop=0.07)["flips"].status == "close"


@pytest.mark.slow
def test_a_function_is_judged_as_int8_is_once_it_says_that_it_is_lossy():
    report = wb.compare(encoder(), [in_bfloat16, wb.lossy(in_bfloat16), "onnx:int8", flipped_pooler], max_drop=0.2)
    _, plain, wrapped, int8, broken = report
    assert [result.status for result in report.results[1:]] == ["mismatch", "close", "close", "mismatch"]
    assert "pass wb.lossy(in_bfloat16)" in plain.reason and "wb.lossy" not in broken.reason
    assert wrapped.quality.metric == int8.quality.metric == "top-7 overlap"
    assert wrapped.quality.others[0].metric == "mean cosine" and wrapped.quality.others[0].value > 0.999
    assert wb.lossy(int8_weights)(encoder()).config.model_type == "bert"


def flipped_pooler(model):
    model.pooler.dense.weight.neg_()
    return model


@pytest.mark.parametrize("bad", [{"max_drop": 5}, {"max_drop": -0.1}, {"max_drop": "0.1"}, {"sort": "yes"}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        wb.compare(encoder(), [], **bad)


def test_too_few_inputs_are_said_with_how_many_would_do():
    result = wb.compare(encoder(head="SequenceClassification"), [wb.lossy(int8_weights)], numbered(8))["int8_weights"]
    assert (result.status, result.quality.needed) == ("close", 60)
    assert "too few inputs to be sure: this run had 8, and about 60 would do" in result.reason and result.is_unproved


REPEATED = {
    "embedder": lambda: (reading_words(""), TEXTS[:14]),
    "classifier": lambda: (reading_words("SequenceClassification"), TEXTS[:14]),
    "tagger": lambda: (reading_words("TokenClassification", num_labels=3), TEXTS[:14]),
    "reranker": lambda: (
        reading_words("SequenceClassification", num_labels=1),
        [(query, text) for query in ("thanks", "the soup") for text in TEXTS[:7]],
    ),
    "generator": lambda: (wb.load(generator("gpt2"), word_tokenizer()), ["$ <", "> /", "< $"]),
}


@pytest.mark.parametrize("task", REPEATED)
@pytest.mark.slow
def test_repeats_are_not_neighbours_and_add_no_certainty(task):
    def coarse(model):
        for name, weight in model.named_parameters():
            if weight.ndim == 2 and "embed" not in name:
                step = weight.abs().max() / 5
                weight.copy_((weight / step).round() * step)
        return model

    subject, inputs = REPEATED[task]()
    shouted = [item.upper() for item in inputs if isinstance(item, str)]  # which gives the same tokens
    options = {"generate": {"max_new_tokens": 3}} if task == "generator" else {"sort": True}
    once, log = (
        wb.compare(subject, [wb.lossy(coarse)], x, **options) for x in (inputs, inputs[:1] * 9 + inputs * 2 + shouted)
    )
    assert replace(log["coarse"].quality, others=()) == replace(once["coarse"].quality, others=())
    assert f"on {len(inputs)} distinct inputs" in " ".join(log.notes) and "distinct" not in " ".join(once.notes)


@pytest.mark.parametrize("fault", past_token(40)[:2], ids=lambda fault: fault.__name__)
@pytest.mark.slow
def test_harm_to_the_ends_of_a_few_long_inputs_is_not_averaged_away(fault):
    model = encoder(head="TokenClassification", num_labels=5, initializer_range=0.1)
    inputs = ragged(model, [8 + row % 20 for row in range(60)] + [52, 54, 56])
    result = wb.compare(model, [as_lossy(fault)], inputs, max_drop=0.1).results[1]
    assert result.status == "mismatch" and result.quality.is_within and "elsewhere by far less" in result.reason


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, "failed"), (NotImplementedError, "close")])
@pytest.mark.parametrize("asked", ["logits_processor", "min_new_tokens"])
@pytest.mark.slow
def test_a_check_that_raises_is_never_swallowed(error, status, asked):
    def picky(model):
        model.transformer.h[1].mlp.c_proj.weight *= 1.3

        def generate(**arguments):
            if asked in arguments:
                raise error("not here")
            return type(model).generate(model, **arguments)

        model.generate = generate
        return model

    model, settings = generator("gpt2"), {"max_new_tokens": 10, "suppress_tokens": [2]}
    report = wb.compare(model, [wb.lossy(picky)], ragged(model, (4, 4, 4, 4)), generate=settings, max_drop=1)
    assert report["picky"].status == status and f"{error.__name__}: not here" in repr(report)


@pytest.mark.slow
def test_the_interval_holds_the_true_drop_and_the_count_that_would_do_does():
    def measured(count, seed):
        changed = np.random.default_rng(seed).random(count) < 0.03
        return changed.mean(), paired_bootstrap(changed[:, None].astype(float), lambda sums: sums[0] / count)

    assert sum(low <= 0.03 <= high for low, high in (measured(400, seed)[1] for seed in range(40))) >= 35
    one_in_sixty = paired_bootstrap(np.eye(60, 1), lambda sums: sums[0] / 60)
    assert one_in_sixty == pytest.approx((0.0004, 0.089), abs=0.006)  # Clopper and Pearson's
    needed = inputs_to_decide(100, 0.03, (0.0, 0.07), 0.05)
    assert needed == 400 and inputs_to_decide(needed, 0.03, (0.015, 0.048), 0.05) is None


def test_no_entities_at_all_is_a_mismatch():
    def all_outside(model):
        model.classifier.bias[0] += 0.5
        return model

    model = encoder(head="TokenClassification", id2label={0: "O", 1: "B-PER"})
    logits = model(**(batch := ragged(model, [17] * 8))).logits.flatten(0, 1)
    model.classifier.bias[0] += (logits[:, 1] - logits[:, 0]).topk(4).values[-2:].mean()
    result = wb.compare(model, [wb.lossy(all_outside)], batch)["all_outside"]
    assert result.parity.agreement.value > 0.97
    assert (result.status, result.quality.metric, result.quality.value) == ("mismatch", "entity F1", 0)


@pytest.mark.slow
def test_a_reranker_is_ranked_within_each_query():
    subject = reading_words("SequenceClassification", num_labels=1)
    pairs = [(query, text) for query in ("thanks", "the soup") for text in TEXTS[:8]]
    scores = subject.model(**subject.processor(pairs, padding=True, return_tensors="pt")).logits.view(2, 8)
    labels = [str(int(x)) for x in (scores == scores.amax(1, keepdim=True)).flatten()]
    _, same, reverse = wb.compare(subject, ["jagged", flipped], pairs)
    assert same.parity.agreement.text == "same order in 56 of 56 pairs" and reverse.parity.agreement.value == 0
    assert (same.quality.metric, same.quality.value, same.quality.count) == ("same top results", 1, 2)

    _, same, reverse = wb.compare(subject, ["jagged", flipped], Inputs(pairs, labels), sort=True, batch_size=5)
    assert (same.quality.metric, same.quality.value, same.quality.others[0].value) == ("nDCG@10", 1, 1)
    assert reverse.quality.value == pytest.approx(1 / np.log2(9)) and reverse.quality.others[0].value == 1 / 8
    sampled = wb.compare(subject, ["jagged"], pairs, sample=10)["jagged"]
    assert sampled.parity.agreement.text == "same order in 28 of 28 pairs"


@pytest.mark.parametrize("graded", [False, True])
@pytest.mark.slow
def test_an_embedder_is_scored_on_queries_and_their_relevant_texts(graded, tmp_path):
    rows = [{"query": text, "passage": text.upper(), "grade": 2} for text in TEXTS[:14]]
    rows[0]["passage"], rows[1]["passage"] = rows[1]["passage"], rows[0]["passage"]
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    inputs = wb.read_inputs(file, "query", *(("passage", "grade") if graded else (None, "passage")))
    report = wb.compare(reading_words(""), ["jagged"], inputs, sort=True, batch_size=8)
    quality = report["jagged"].quality
    assert (quality.metric, quality.count, quality.unit, quality.drop) == ("nDCG@10", 14, "queries", 0)
    assert 12 / 14 <= quality.value < 13.3 / 14 and quality.others[0].metric == "recall@10"
    assert "14 queries each search the same 14 texts" in " ".join(report.notes)
    with pytest.raises(ValueError, match="a text that the query should find"):
        wb.compare(reading_words(""), [], wb.read_inputs(file, "query", label="grade"))


def test_tags_are_scored_by_word(tmp_path):
    subject = reading_words("TokenClassification", id2label={0: "O", 1: "B-LOC"})
    subject.model.classifier.bias[1] += 50
    rows = [{"tokens": ["the", "soup,", "thanks"], "tags": [1, 0, 1]}, {"tokens": ["thanks"], "tags": ["b-loc"]}]
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    chance = wb.compare(subject, [], wb.read_inputs(file, "tokens", label="tags")).chance  # as it tags every word
    assert (chance.metric, chance.value) == ("entity F1", pytest.approx(6 / 7))
    with pytest.raises(ValueError, match="2 words and 1 tags"):
        wb.compare(subject, [], Inputs(["the soup"], ["O"]))


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.slow
def test_free_text_is_measured_along_the_originals_own_sequence(beams):
    def nudged(model):
        model.transformer.h[1].mlp.c_proj.weight *= 1.3
        return model

    model, settings = generator("gpt2"), {"num_beams": beams, "max_new_tokens": 10, "suppress_tokens": [2]}
    batch = ragged(model, (4, 4, 4, 4))
    sequences = model.generate(**batch, **settings)
    tops = [
        m(sequences).logits[:, 3:-1].index_fill(2, torch.tensor([2]), -99).argmax(2)
        for m in (model, nudged(generator("gpt2")))
    ]
    quality = wb.compare(model, [wb.lossy(nudged)], batch, generate=settings)["nudged"].quality
    assert quality.metric == "same top token" and 0.3 < quality.value < 1
    assert quality.value == pytest.approx(float((tops[0] == tops[1]).float().mean()))


def test_empty_and_cut_off_outputs_are_said():
    subject = wb.load(generator("gpt2"), word_tokenizer())
    report = wb.compare(subject, ["jagged"], ["$ <", "> /"], generate={"suppress_tokens": [0, 1, *range(3, 50)]})
    assert vars(report["jagged"].generated) == {"sequences": 2, "new_tokens": 2, "empty": 2, "cut_off": 0}
    assert "empty for 2 of 2 sequences, so this run says nothing" in report.verdict
    assert "2 new tokens in 2 sequences, 2 empty" in repr(report)
    report = wb.compare(subject, [], ["$ <"], generate={"max_new_tokens": 3, "suppress_tokens": list(range(5))})
    assert "cut off 1 of the original's 1 outputs" in report.verdict


@pytest.mark.slow
def test_each_output_goes_through_its_own_mask():
    def changing(name, where):
        def change(model):
            def run(**batch):
                output = model(**batch)
                part, _, field = name.rpartition(".")
                (output[part] if part else output)[field][where(batch)] *= -1
                return output

            return run

        return change

    bart = build("bart")
    batch = ragged(bart, (3, 6)) | {f"decoder_{name}": x for name, x in ragged(bart, (6, 3)).items()}
    real = changing("last_hidden_state", lambda b: b["decoder_attention_mask"] > b["attention_mask"])
    padded = changing("last_hidden_state", lambda b: b["decoder_attention_mask"] < b["attention_mask"])
    assert [result.status for result in wb.compare(bart, [real, padded], batch)] == ["match", "mismatch", "match"]
    clip = build("clip")
    inner = wb.compare(
        clip, [wb.lossy(changing("vision_model_output.last_hidden_state", lambda _: ...))], inputs_for(clip)
    )
    assert inner.results[1].status == "mismatch" and "vision_model_output" in inner.results[1].reason
