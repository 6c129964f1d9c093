"""A runner in the place of the model in transformers' `pipeline()`."""

import pickle
from unittest import mock

import pytest
import transformers
from architectures import reading_words
from small_models import generator, word_tokenizer

import workbench as wb

TEXT = "the ferry leaves at [MASK]"
LABELS = {"id2label": {0: "contradiction", 1: "entailment"}, "label2id": {"contradiction": 0, "entailment": 1}}


def exported(model, folder, **options):
    return wb.onnx.load(wb.onnx.export(model, folder / "model.onnx", **options), "cpu")


def flat(answer):
    if isinstance(answer, dict | list):
        return [leaf for part in (answer.values() if isinstance(answer, dict) else answer) for leaf in flat(part)]
    return [answer]


@pytest.mark.parametrize(
    ("task", "head", "options"),
    [
        ("zero-shot-classification", "SequenceClassification", {"candidate_labels": ["travel", "soup"]}),
        ("text-classification", "SequenceClassification", {}),
        ("token-classification", "TokenClassification", {}),
        ("fill-mask", "MaskedLM", {}),
        ("feature-extraction", "", {}),
    ],
)
def test_a_pipeline_gives_the_models_answers_and_logs_no_error(task, head, options, tmp_path):
    subject = reading_words(head, num_hidden_layers=1, **LABELS)
    runner = pickle.loads(pickle.dumps(exported(subject, tmp_path)))
    # In a batch, feature extraction also returns the padded positions, which the file leaves at zero.
    with mock.patch("transformers.pipelines.base.logger.error") as error:
        ours, own = (
            transformers.pipeline(task, each, tokenizer=subject.tokenizer, device="cpu", batch_size=2 if head else 1)
            for each in (runner, subject.model)
        )
    assert not error.called and type(subject.model).__name__ in repr(ours)
    texts = [TEXT, f"{TEXT} and then the soup"]
    assert flat(ours(texts, **options)) == pytest.approx(flat(own(texts, **options)), abs=1e-4)


def test_the_file_does_not_tell_where_its_model_lay(bert_folder, tmp_path):
    runner = exported(bert_folder, tmp_path)
    assert runner.config.num_labels == 2 and bert_folder not in str(runner.session.about)


def test_what_a_pipeline_cannot_run_is_refused_with_the_next_step(tmp_path):
    subject = reading_words("SequenceClassification", num_hidden_layers=1)
    runner = exported(subject, tmp_path)
    with pytest.raises(wb.WorkbenchError, match=r"device=runner\.device"):
        transformers.pipeline("text-classification", runner, tokenizer=subject.tokenizer, device="meta")
    older = wb.onnx.load(tmp_path / "model.onnx", "cpu")
    del older.session.about["config"]
    with pytest.raises(wb.WorkbenchError, match="Export it again"):
        transformers.pipeline("text-classification", older, tokenizer=subject.tokenizer, device="cpu")("the soup")
    search = exported(generator("gpt2"), tmp_path)
    with pytest.raises(wb.WorkbenchError, match=r"Call the runner's generate\(\)"):
        transformers.pipeline("text-generation", search, tokenizer=word_tokenizer(), device="cpu")
