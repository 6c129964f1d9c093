"""The code that a report gives, run as a user would paste it."""

import pytest
import torch
from architectures import build, flipped
from small_models import encoder, ragged, word_tokenizer

import workbench as wb


@pytest.mark.slow
def test_a_list_that_was_read_is_repeated_from_its_file_until_it_is_changed(bert_folder, tmp_path):
    (tmp_path / "a.csv").write_text("text,gold\nthanks,0\nthe soup,1\n")
    inputs = wb.read_inputs(tmp_path / "a.csv", label="gold")
    report = wb.compare(bert_folder, [], inputs, device="cpu")
    exec(report.code, names := {})
    assert report.inputs.source == "a.csv" and names["report"]["baseline"].quality == report["baseline"].quality
    assert inputs[::-1].labels == ["1", "0"]
    inputs.reverse()
    with pytest.raises(ValueError, match="no longer line up"):
        wb.compare(bert_folder, [], inputs)


@pytest.mark.parametrize("generates", [False, True])
@pytest.mark.slow
def test_the_code_applies_each_variant_and_repeats_the_run(generates, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, tokenizer = tmp_path / 'it\'s "here"', word_tokenizer()
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    build(*(("bart", "Seq2SeqLM") if generates else ("bert",)), vocab_size=len(tokenizer)).save_pretrained(folder)
    settings = {"num_beams": 2, "max_new_tokens": 3} if generates else None
    report = wb.compare(folder, inputs=["it's \"cold\"\n'''", "thanks"], batch_size=1, generate=settings, device="cpu")
    (mine := tmp_path / "model.onnx").write_text("mine")
    for result in report.results[1:]:
        exec(result.code, names := {})
        model, subject = names["model"], names["subject"]
        batch = tokenizer(["the soup was cold"], return_tensors="pt")
        assert model is not subject.model and (result.name == "onnx" or wb.jagged.describe(model))
        if generates:
            assert model.generate(**batch, **settings).tolist() == subject.model.generate(**batch, **settings).tolist()
        else:
            torch.testing.assert_close(model(**batch).pooler_output, subject.model(**batch).pooler_output)
    exec(report.code, names := {})
    again = names["report"]
    assert mine.read_text() == "mine"
    assert (again.inputs, again.generate, again.code) == (report.inputs, report.generate, report.code)


def test_code_leaves_to_variables_what_it_cannot_spell():
    model = encoder()
    report = wb.compare(model, [flipped, lambda copy: copy], ragged(model))
    given = {"your_model": model, "your_inputs": ragged(model), "flipped": flipped, "your_function": lambda copy: copy}
    assert report.code.startswith("# First set your_model to")
    exec(report.code, given)
    assert [result.status for result in given["report"]] == ["match", "failed", "match"]


def test_a_search_is_repeated_as_a_search(bert_folder, monkeypatch):
    monkeypatch.setattr("workbench.runs.optimize._candidates", lambda *_: ({}, []))
    code = wb.optimize(bert_folder, ["thanks", "the soup"], goal="latency", max_drop=0.01, device="cpu").report.code
    exec(code, names := {})
    assert names["best"].report.code == code and "goal='latency'" in code and "max_drop=0.01" in code
