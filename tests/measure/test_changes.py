"""What a user would see change: the results of searches, and entities."""

import numpy as np
import pytest
from small_models import encoder, word_tokenizer

import workbench as wb
from workbench.data.batches import Workload
from workbench.measure.quality import changes
from workbench.records import Entity, Move
from workbench.tasks.base import Search

NAMES = ["query", "a", "b", "c " * 150]


def moves(before, after):
    searches = [[Search(0, np.array([1, 2, 3]), np.array(scores))] for scores in (before, after)]
    return [search.moves for search in changes.changed_searches(Workload([], NAMES, ""), *searches)]


def test_a_search_lists_the_results_that_moved():
    assert moves([0.9, 0.5, 0.1], [0.8, 0.6, 0.2]) == []
    assert moves([0.9, 0.5, 0.1], [0.5, 0.9, 0.1]) == [(Move(1, "a", 1, 2), Move(2, "b", 2, 1))]
    assert moves([0.5, 0.5, 0.1], [0.5, 0.6, 0.1]) == []  # equal scores had no order to lose
    assert moves([0.9, 0.5, 0.1], [0.9, 0.5, 0.6])[0][-1].label.endswith("…")


def test_entities_are_found_in_the_text_and_the_changed_lead():
    workload = Workload([], ["", ""], "", texts=["thanks", "the soup was cold"])
    expected = [["B-PER"], ["O", "B-FOOD", "O", "O"]]
    tokenizer = word_tokenizer()
    edge = ["O"] * (tokenizer.num_special_tokens_to_add() // 2)
    sides = [[edge + row + edge for row in side] for side in (expected, [["B-PER"], ["B-FOOD", "I-FOOD", "O", "O"]])]
    changed, same = changes.tagged_texts(workload, tokenizer, *sides)
    assert (changed.expected, changed.actual) == ((Entity("FOOD", 4, 8),), (Entity("FOOD", 0, 8),))
    assert (same.row, same.same, same.expected) == (0, True, (Entity("PER", 0, 6),))


@pytest.mark.parametrize(("head", "view"), [("", "wb-search"), ("TokenClassification", "wb-entity")])
def test_a_run_shows_them_and_keeps_them(head, view, tmp_path):
    def shifted(model):
        model.base_model.embeddings.word_embeddings.weight.copy_(
            model.base_model.embeddings.word_embeddings.weight.roll(1, 0)
        )
        return model

    tokenizer = word_tokenizer()
    model = encoder("bert", head, vocab_size=len(tokenizer), id2label={0: "O", 1: "B-PER", 2: "B-LOC"})
    texts = ["<script> thanks", "the soup", "was cold", "the soup was cold", "thanks thanks"]
    report = wb.compare(wb.load(model, tokenizer), [shifted], texts)
    page = report.save(tmp_path / "run.html").read_text(encoding="utf-8").partition("<body")[2]
    assert view in page and "<script> thanks" not in page
    assert wb.Report.load(report.save(tmp_path / "run.json")) == report
