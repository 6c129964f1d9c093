"""For each model that the panel suggests, `check` says what building a variant then does."""

from functools import cache, partial

import pytest
import transformers
from architectures import build
from small_models import generator, whisper

import workbench as wb
from workbench.data.calibration import own_calibration
from workbench.errors import Unsupported
from workbench.hub.search import SUGGESTIONS
from workbench.models.generation import decoding_for
from workbench.models.loading import wrap
from workbench.runs.catalog import resolve

VARIANTS = ("bettertransformer", "jagged", "jagged:int8", "onnx", "onnx:int8")
# The type and the head of each.
KINDS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("bert", ""),
    "intfloat/e5-small-v2": ("bert", ""),
    "sentence-transformers/all-mpnet-base-v2": ("mpnet", ""),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("distilbert", "SequenceClassification"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("bert", "SequenceClassification"),
    "dslim/bert-base-NER": ("bert", "TokenClassification"),
    "distilbert/distilbert-base-cased-distilled-squad": ("distilbert", "QuestionAnswering"),
    "google-bert/bert-base-uncased": ("bert", "MaskedLM"),
    "FacebookAI/roberta-base": ("roberta", "MaskedLM"),
    "FacebookAI/xlm-roberta-base": ("xlm-roberta", "MaskedLM"),
    "answerdotai/ModernBERT-base": ("modernbert", "MaskedLM"),
    "openai/whisper-tiny": ("whisper", "generator"),
    "openai/whisper-base": ("whisper", "generator"),
    "facebook/wav2vec2-base-960h": ("wav2vec2", "CTC"),
    "google/vit-base-patch16-224": ("vit", "ImageClassification"),
    "google/flan-t5-small": ("flan-t5", "generator"),
    "facebook/bart-large-cnn": ("bart", "generator"),
    "distilbert/distilgpt2": ("gpt2", "generator"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", "generator"),
}


@cache
def shrunken(kind, head):
    if head == "generator":
        return wrap(whisper() if kind == "whisper" else generator(kind))
    model = build(kind, head, num_hidden_layers=1)
    if kind == "vit":
        return wb.load(model, transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}))
    return wrap(model)


def promises(model):
    found = wb.check(model)
    return {name: found[name].ok for name in VARIANTS}


def test_every_suggestion_has_a_shrunken_model():
    assert KINDS.keys() == set(SUGGESTIONS.values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*random")
@pytest.mark.parametrize(("kind", "head"), dict.fromkeys(KINDS.values()))
def test_a_variant_builds_if_and_only_if_check_says_so(kind, head):
    subject = shrunken(kind, head)
    decoding = decoding_for(subject, {"max_new_tokens": 4} if head == "generator" else None)
    calibration, built, refusals = cache(partial(own_calibration, subject, None)), {}, {}
    for name, optimization in resolve(VARIANTS).items():
        try:
            built[name] = bool(optimization.build(subject, decoding, calibration))
        except Unsupported as error:
            built[name], refusals[name] = False, str(error)
    assert built == promises(subject.model), refusals


@pytest.mark.hub
@pytest.mark.parametrize("name", KINDS)
def test_check_says_the_same_of_the_real_checkpoint(name):
    assert promises(name) == promises(shrunken(*KINDS[name]).model)
