"""Sorting by length, and the gain that is left in bulk work."""

import time

import numpy as np
import pytest
from architectures import flipped, reading_words, speech_model
from small_models import encoder, ragged

import workbench as wb
from workbench.data.inputs import prepare
from workbench.data.readers import Inputs


def test_the_verdict_gives_serving_and_bulk_from_one_batch(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(module, args, batch, output):
        mask = batch["attention_mask"]
        now[0] += 1e-3 * (int(mask.sum()) / 2 if hasattr(module, "packs") else mask.numel())

    def packs(model):
        model.packs = True
        return model

    model = encoder(num_hidden_layers=1)
    model.register_forward_hook(spend, with_kwargs=True)
    report = wb.compare(model, [packs], ragged(model, [40, 40] + [4, 8] * 6 + [4, 4]))
    assert report["packs"].speedup == pytest.approx(8) and report["packs"].bulk.speedup == pytest.approx(2)
    assert report.sorted_baseline.speedup == pytest.approx(4)
    assert "That is 8.00×" in report.verdict and "so they are 75% padding" in report.verdict
    assert "which helps the original too. Then packs is 2.00×" in report.verdict


@pytest.mark.slow
def test_sorting_batches_by_length_and_keeps_each_inputs_number_and_label():
    subject, texts = reading_words("SequenceClassification"), ["thanks", "the soup " * 6, "the", "was cold " * 6]
    inputs = Inputs(texts, ["0", "1", "1", "1"])
    plain, ordered = (wb.compare(subject, [flipped], inputs, batch_size=2, sort=sort) for sort in (False, True))
    assert plain.inputs.padding > 0.3 and ordered.inputs.padding == 0 and ordered.sorted_baseline is None
    assert ordered["flipped"].parity.changed == plain["flipped"].parity.changed
    assert ordered["flipped"].quality == plain["flipped"].quality
    assert "sort=True" in ordered.code and "sort" not in plain.code and "sorted by length" in repr(ordered)
    assert "sorting removed no padding" in " ".join(wb.compare(subject, [], texts, sort=True).notes)


def test_tensors_lose_their_padding_and_clips_keep_their_windows_in_order():
    model = encoder()
    batches = prepare(wb.load(model), ragged(model, (2, 9, 8, 1)), 2, None, sort=True).batches
    assert [tuple(batch["input_ids"].shape) for batch in batches] == [(2, 9), (2, 2)]
    clips = [np.zeros(4000, np.float32), np.zeros(31 * 16000, np.float32)]
    names = prepare(speech_model(), clips, 2, None, sort=True).display_names
    assert names == ["clip 2 from 0 s", "clip 2 from 30 s", "clip 1"]
