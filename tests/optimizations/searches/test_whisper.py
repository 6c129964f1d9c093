"""Whisper on one window, against `GenerationMixin.generate`."""

import pytest
import torch
from searches import PROMPT, reference
from small_models import features, whisper
from transformers.generation import WhisperTimeStampLogitsProcessor


@pytest.fixture(scope="module")
def model():
    return whisper()


@pytest.fixture(scope="module")
def runner(model, made):
    return made(model)


def test_the_inputs_end_at_different_steps(model):
    assert len(set((reference(model, num_beams=3) != 40).sum(dim=1).tolist())) > 2


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("beams", range(1, 9))
def test_beams_and_length_penalty(model, runner, beams, penalty):
    settings = {"num_beams": beams, "length_penalty": penalty, "num_return_sequences": min(beams, 3)}
    actual = runner.generate(features(model), language="en", return_dict_in_generate=True, **settings)
    expected = reference(model, return_dict_in_generate=True, output_scores=True, **settings)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert runner.generate(features(model), language="en", **settings).tolist() == expected.sequences.tolist()
    if beams > 1:
        torch.testing.assert_close(actual.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize(
    "settings",
    [{"max_length": 5}, {"max_new_tokens": 7}, {"min_length": 12}, {"min_new_tokens": 9}, {"repetition_penalty": 1.7}],
    ids=str,
)
def test_settings_that_are_inputs(model, runner, beams, settings):
    actual = runner.generate(features(model), language="en", num_beams=beams, **settings)
    assert actual.tolist() == reference(model, num_beams=beams, **settings).tolist()
    assert actual.tolist() != reference(model, num_beams=beams).tolist()


@pytest.mark.parametrize("beams", [1, 4])
def test_timestamps(model, runner, beams):
    rules = WhisperTimeStampLogitsProcessor(model.generation_config, begin_index=3)
    settings = {"num_beams": beams, "min_length": 20, "max_length": 30}
    expected = reference(model, PROMPT[:3], logits_processor=[rules], **settings)
    actual = runner.generate(features(model), language="en", return_timestamps=True, **settings)
    assert actual.tolist() == expected.tolist()
    assert (expected[:, 4:] > 47).any()


def test_language_is_detected_for_each_row_or_given(model, runner):
    prompts = torch.tensor([41, 42, 47]).repeat(6, 1)  # with no language asked for, generate() names no task
    prompts[:, 1] = model.detect_language(features(model))
    assert runner.generate(features(model), num_beams=2).tolist() == reference(model, prompts, num_beams=2).tolist()
    translated = runner.generate(features(model), language="french", task="translate")
    assert translated.tolist() == reference(model, [41, 43, 46, 47]).tolist()


def test_a_checkpoint_that_forces_its_language(made):
    model = whisper()
    model.generation_config.forced_decoder_ids = [[1, 44], [2, 46]]
    runner = made(model)
    assert runner.generate(features(model))[:, :4].tolist() == [[41, 44, 46, 47]] * 6


def test_english_only_with_128_mel_bins(made):
    model = whisper(multilingual=False, num_mel_bins=128)
    runner = made(model, generate={"num_beams": 3})
    assert runner.generate(features(model)).tolist() == reference(model, [41, 47], num_beams=3).tolist()
    with pytest.raises(ValueError, match="English-only"):
        runner.generate(features(model), language="fr")
