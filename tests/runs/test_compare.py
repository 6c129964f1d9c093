"""A comparison from its arguments to its report."""

import re
import threading

import numpy as np
import pytest
import transformers
from small_models import encoder, ragged, word_tokenizer

import workbench as wb
from workbench.models.generation.settings import plain_settings


@pytest.mark.profiled
@pytest.mark.slow
def test_the_default_run(bert_folder):
    report = wb.compare(bert_folder, batch_size=8, device="cpu")
    assert [result.name for result in report] == ["baseline", "bettertransformer", "jagged", "onnx"]
    assert (report.task, report.inputs.count, report.inputs.batches) == ("text-classification", 32, 4)
    assert report.sorted_baseline.speedup > 0
    for result in report.results[1:]:
        assert result.status == "match"
        assert result.speedup_interval[0] < result.speedup < result.speedup_interval[1]
        assert 0 < result.parity.max_abs < 1e-4
        assert (len(result.parity.layers), result.parity.first_bad_layer) == (3, None)
        assert result.parity.heat_map.tokens[0] == "[CLS]"
        assert result.parity.agreement.text == "same label on 32 of 32 inputs"


def test_truncated_texts_are_counted(bert_folder):
    report = wb.compare(bert_folder, [], ["soup " * words for words in (62, 63, 1, 200)])  # 2 of 64 tokens are special
    assert report.inputs.truncated == 2 and "2 of 4 inputs were truncated to 64" in report.notes[0]


@pytest.mark.slow
def test_torch_compile_is_a_variant():
    model = encoder(num_hidden_layers=1)
    result = wb.compare(model, ["compile"], ragged(model))["compile"]
    assert result.status == "match", result.reason
    assert "torch.compile" in result.ran


def test_a_fallback_is_reported():
    model = encoder()
    with pytest.warns(UserWarning, match="falling back"):
        result = wb.compare(model, ["jagged"], ragged(model, left=True))["jagged"]
    assert "fell back" in result.ran and result.detoured


@pytest.mark.slow
def test_a_type_outside_the_table_still_takes_functions():
    model, names = encoder("deberta"), ("bettertransformer", "jagged", "onnx")
    assert all("deberta is unverified" in wb.check(model)[name].reason for name in names)
    assert [wb.check(model)[name].ok for name in names] == [False, False, True]
    report = wb.compare(model.train(), ["jagged", lambda model: model])
    assert [result.status for result in report.results[1:]] == ["unsupported", "match"]
    assert model.training


def test_results_arrive_one_by_one_and_stop_keeps_them():
    stop, seen = threading.Event(), []

    def watch(progress):
        seen.append(len(progress.report.results) if progress.report else 0)
        if "onnx" in progress.message:
            stop.set()

    report = wb.compare(encoder(), watch=watch, stop=stop)
    assert seen == [0, 0, 1, 2, 3]
    assert (report.complete, report["jagged"].status, "onnx" in report) == (False, "match", False)
    assert "too few timing rounds" in report.verdict


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizations": ["jaged"]}, "Unknown optimization 'jaged'"),
        ({"batch_size": 0}, "batch_size must"),
        ({"max_length": 500}, "max_length must be from 4 to 64"),
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "Cannot use cuda:99"),
        ({"dtype": "int4"}, "Unknown dtype"),
        ({"inputs": []}, "no inputs"),
        ({"inputs": "a sentence"}, "put it in a list"),
        ({"inputs": ["a \ud83d"]}, "surrogate"),
        ({"inputs": ["fine", None]}, "input 2 is None"),
        ({"inputs": {"input_ids": [[10**6]]}}, "input_ids must be from 0"),
        ({"inputs": {"pixel_values": [[1.0]]}}, "The original fails"),
        ({"generate": {"num_beams": 2}}, "does not generate"),
    ],
)
def test_bad_arguments(bert_folder, arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        wb.compare(bert_folder, **arguments)
    assert isinstance(caught.value, wb.WorkbenchError)


class Frame:
    columns = ("text", "label")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"inputs": Frame()}, "is not in memory"),
        ({"inputs": "hello there " * 60}, "put it in a list"),
        ({"optimizations": 5}, "Unknown optimization 5"),
        ({"watch": True}, "watch must be"),
        ({"stop": True}, "stop must be"),
        ({"model": "x" * 300}, "cannot be used as a path"),
    ],
)
def test_slips_in_a_comparison(bert_folder, arguments, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.compare(**{"model": bert_folder, **arguments})


def test_slips_elsewhere():
    for takes_a_path in (wb.read_inputs, wb.Report.load, wb.onnx.load):
        with pytest.raises(wb.WorkbenchError, match="None cannot be used as a path"):
            takes_a_path(None)
    with pytest.raises(wb.WorkbenchError, match="processor must be loaded"):
        wb.load(encoder(), "bert-base-uncased")


def test_numpy_numbers_and_compiled_patterns_are_what_they_mean(bert_folder, tmp_path):
    report = wb.compare(bert_folder, [], batch_size=np.int64(2), sample=np.int32(4), budget_ms=np.float32(50))
    assert wb.Report.load(report.save(tmp_path / "run.json")).inputs.batches == 2 and "np." not in report.code
    settings = plain_settings({"ban_pattern": re.compile("the", re.IGNORECASE), "repetition_penalty": 2})
    assert re.search(settings["ban_pattern"], "The") and isinstance(settings["repetition_penalty"], float)


@pytest.mark.slow
def test_a_config_that_asks_for_tuples_or_has_no_longest_input(tmp_path):
    model = encoder(return_dict=False)
    assert {result.status for result in wb.compare(model, inputs=ragged(model))} == {"match"}
    assert wb.onnx.export(model, tmp_path / "m.onnx").is_file() and model.config.return_dict is False
    tokenizer = word_tokenizer()
    xlnet = transformers.XLNetModel(transformers.XLNetConfig(vocab_size=len(tokenizer), d_model=16, n_layer=1))
    assert wb.compare(wb.load(xlnet, tokenizer), [], ["the soup", "thanks"]).inputs.truncated == 0


def test_the_verdict_says_when_a_call_fell_back():
    model = encoder()
    assert "jagged fell back to the original" in wb.compare(model, ["jagged"], ragged(model, left=True)).verdict
