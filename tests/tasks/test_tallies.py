"""Each metric against a library's, or a value worked out by hand."""

import jiwer
import numpy as np
import pytest
import sacrebleu
from sklearn import metrics

from workbench.tasks import tallies
from workbench.tasks.labels import Listed

RIGHT = ["The ferry leaves at seven.", "bring a warm coat", "thanks"]
FOUND = ["the ferry left at seven", "bring a coat", "thanks a lot"]


def test_texts():
    assert tallies.chrf(RIGHT, FOUND).total == pytest.approx(sacrebleu.corpus_chrf(FOUND, [RIGHT]).score / 100)
    assert tallies.chrf(RIGHT, RIGHT).total == 1
    plain = ["the ferry leaves at seven", *RIGHT[1:]]
    assert tallies.word_errors(RIGHT, FOUND).total == pytest.approx(jiwer.wer(plain, FOUND)) == 0.4
    assert tallies.word_errors(["", "a b"], ["x", ""]).total == 1.5


def test_classes():
    labels, answers = (np.random.default_rng(seed).choice(list("abcd"), 40).tolist() for seed in (0, 1))
    accuracy, macro = tallies.accuracy_and_macro_f1(labels, answers)
    assert accuracy.total == pytest.approx(metrics.accuracy_score(labels, answers))
    assert macro.total == pytest.approx(metrics.f1_score(labels, answers, average="macro"))


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-PER I-PER O B-LOC B-LOC", [("PER", 0, 2), ("LOC", 3, 4), ("LOC", 4, 5)]),
        ("I-PER I-PER I-LOC O I-LOC", [("PER", 0, 2), ("LOC", 2, 3), ("LOC", 4, 5)]),
        ("B-ORG E-ORG I-ORG S-ORG U-ORG", [("ORG", 0, 2), ("ORG", 2, 3), ("ORG", 3, 4), ("ORG", 4, 5)]),
        ("LOC LOC O INTJ", [("LOC", 0, 2), ("INTJ", 3, 4)]),
    ],
)
def test_entities(tags, entities):
    assert tallies.entities(tags.split()) == entities


def test_an_entity_counts_only_whole():
    right, found = [["B-PER", "I-PER", "B-LOC"], ["O"]], [["B-PER", "O", "B-LOC"], ["O"]]
    assert tallies.entity_f1(right, found).total == 0.5


def test_spans():
    exact, f1 = tallies.exact_match_and_f1(
        ["The Lisbon bridges", "at seven"], ["lisbon bridges.", "seven o'clock sharp"]
    )
    assert (exact.total, f1.total) == (0.5, pytest.approx((1 + 0.4) / 2))


@pytest.mark.parametrize(
    ("label", "answer", "scores"),
    [
        ("$5 million", "5 million", (1, 1)),
        (Listed(["in 1990", "1990", "the year 1990"]), "1990.", (1, 1)),
        (Listed(["red fox", "a quick fox"]), "quick brown fox", (0, 0.8)),
        (Listed([]), "", (1, 1)),
        (Listed([]), "fox", (0, 0)),
        ("कुल", "कल", (0, 0)),  # a vowel sign makes another word
        ("Zürich", "Zurich", (0, 0)),
    ],
)
def test_spans_get_squads_own_scores(label, answer, scores):
    assert tuple(tally.total for tally in tallies.exact_match_and_f1([label], [answer])) == pytest.approx(scores)


def test_speech_is_counted_in_words_and_one_recording_has_many_rows():
    right = " ".join(f"w{number}" for number in range(95))
    found = tallies.word_errors([right], [right.replace("w3 ", "").replace("w50", "x y") + " z"])
    assert (found.count, found.unit, found.total) == (95, "words", pytest.approx(4 / 95))
    assert found.counts[:, 0].tolist() == [1, 0, 0, 0, 0, 2, 0, 0, 0, 1]


def test_searches():
    draws = np.random.default_rng(0)
    gains, scores = draws.integers(0, 3, (5, 40)) * (draws.random((5, 40)) < 0.4), draws.normal(size=(5, 40))
    ndcg, recall = tallies.search_quality(zip(gains, scores, strict=True), "recall@10")
    assert ndcg.total == pytest.approx(metrics.ndcg_score(gains, scores, k=10))
    found = np.take_along_axis(gains, np.argsort(-scores)[:, :10], 1)
    assert recall.total == pytest.approx(np.mean((found > 0).sum(1) / (gains > 0).sum(1)))
    one_of_four = np.array([1, 0, 0, 0])
    assert tallies.search_quality([(one_of_four, np.array([2, 3, 1, 0]))], "MRR")[1].total == 1 / 2
    assert tallies.search_quality([(one_of_four, np.zeros(4))], "MRR")[1].total == 1 / 4
