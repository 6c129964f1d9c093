"""What a run saves time on: the short piece that variants are screened on, and a recording's second check."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from small_models import encoder
from small_speech import save_whisper, sound

import workbench as wb
from workbench.data.batches import Workload
from workbench.measure.parity.long_form import features_of
from workbench.models.loading import wrap
from workbench.records import BASELINE, Recording, Result, Segment
from workbench.runs import measurement as measuring
from workbench.runs.measurement import Candidate
from workbench.runs.model_measurement import ModelMeasurement, Original
from workbench.runs.screening import screen, short_piece
from workbench.runs.work import Settings, Work

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint's max_length")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return Original.of(wb.load(save_whisper(tmp_path_factory.mktemp("whisper")), device="cpu"), {"max_new_tokens": 6})


def on_a_recording(original):
    work = Work.prepare(original, [sound(2.3)], Settings())
    measurement = ModelMeasurement(work.original, work.workload, lambda: None, is_timed=False)
    measurement.start(work.original.baseline())
    return measurement


def copy_of_baseline(measurement, name, run):
    return Candidate(Result(name, "match", ""), replace(measurement.candidates[0].variant, run=run))


@pytest.mark.parametrize(("baseline_ms", "lengths"), [(10, [40, 30, 6]), (900, [40, 20]), (5000, [30])])
def test_the_piece_is_spread_over_the_work_and_shrinks_for_a_slow_model(baseline_ms, lengths):
    batches = [{"input_ids": torch.ones(2, length, dtype=torch.long)} for length in (40, 30, 20, 6, 4, 4, 3, 3)]
    original = Original(wrap(encoder()), None)
    measurement = ModelMeasurement(original, Workload(batches, ["a text"] * 16), lambda: None, is_timed=False)
    measurement.start(original.baseline())
    measurement.candidates[0].update(latency_ms=baseline_ms)
    assert [batch["input_ids"].shape[1] for batch in short_piece(measurement)] == lengths


def test_a_recording_is_screened_on_the_window_where_its_speech_starts(whisper, monkeypatch):
    monkeypatch.setattr("workbench.runs.screening.LEAST_MS", 0)
    measurement = on_a_recording(whisper)
    baseline, late = measurement.candidates[0], Recording("", 2.3, (Segment(1.0, 2.0, "speech"),))
    measurement._findings[baseline] = replace(measurement._findings[baseline], recordings=(late,))
    whole, window = mock.Mock(), mock.Mock(wraps=baseline.variant.generate)
    candidate = Candidate(Result("copy", "match", ""), replace(baseline.variant, run=whole, generate=window))
    staying, _ = screen(measurement, {"copy": lambda: candidate}, lambda *_: None)
    assert staying["copy"]().variant and not whole.called and window.call_count == 2
    expected = features_of(whisper.subject, sound(2.3)[16000:32000])
    assert torch.equal(window.call_args.args[0]["input_features"], expected)


@pytest.mark.parametrize("changes", [False, True])
def test_the_original_hears_a_recording_again_only_if_a_variant_changes_its_transcript(whisper, changes):
    measurement = on_a_recording(whisper)
    baseline, [clip] = measurement.candidates[0], measurement.batches
    right = baseline.variant.run(clip)
    wrong = replace(right, text="other", segments=(Segment(0.0, 1.0, "other"),))
    run = mock.Mock(side_effect=[right, *[wrong if changes else right] * 2])
    measurement.check({"copy": lambda: copy_of_baseline(measurement, "copy", run)})
    baseline.variant = replace(baseline.variant, run=mock.Mock(return_value=right))
    measurement.recheck()
    assert measurement.candidates[1].result.status == ("mismatch" if changes else "match")
    assert baseline.variant.run.called == changes


def test_a_slow_check_tells_its_progress_between_batches(monkeypatch):
    monkeypatch.setattr(measuring, "TELLING_S", 0)
    told, ids = [], torch.randint(4, 50, (8, 5), generator=torch.Generator().manual_seed(0))
    report = wb.compare(encoder(), ["bettertransformer"], {"input_ids": ids}, batch_size=2, watch=told.append)
    assert report[BASELINE].status == report["bettertransformer"].status == "match"
    for step in ("Running the original", "Building and checking"):
        assert len({progress.fraction for progress in told if progress.message.startswith(step)}) >= 4
