"""What a new user brings: inputs in other shapes, unusual checkpoints, slips, and functions that misbehave."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from architectures import build
from PIL import Image
from saved_files import SAVED
from small_models import encoder, generator, ragged, shaken, word_tokenizer

import workbench as wb
from workbench.measure.answers import Scorer, word_error_rate
from workbench.models.generation import plain_settings
from workbench.models.inputs import prepare
from workbench.models.reading import Inputs


def speech_model(head="CTC"):
    return wb.load(build("hubert", head), transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True))


def reading_words(head, **changes):
    tokenizer = word_tokenizer()
    return wb.load(encoder("bert", head, vocab_size=len(tokenizer), **changes), tokenizer)


def test_one_input_is_not_taken_apart():
    pictures = wb.load(build("vit"), transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}))
    ranker, clip = reading_words("SequenceClassification", num_labels=1), np.zeros((4000, 2), np.float32)
    cases = [
        (pictures, np.zeros((40, 60, 3), np.uint8), 1),
        (pictures, Image.new("L", (9, 9)), 1),
        (pictures, np.zeros((5, 40, 60, 3), np.uint8), 5),
        (speech_model(), clip, 1),
        (speech_model(), np.zeros((3, 4000), np.float32), 3),
        (ranker, ("thanks", "the soup"), 1),
        (ranker, np.array([["thanks", "the soup"]] * 3), 3),
    ]
    assert [prepare(subject, inputs, 8, None).given for subject, inputs, _ in cases] == [count for *_, count in cases]


def test_clips_in_stereo_or_as_integers():
    wave = np.random.default_rng(0).integers(-9000, 9000, 4000).astype(np.int16)
    forms = [wave / np.float32(2**15), wave, np.stack([wave, wave], axis=1), np.stack([wave, wave])]
    first, *others = prepare(speech_model(), forms, 8, None).batches[0]["input_values"]
    assert all(torch.allclose(first, other, atol=1e-6) for other in others)


class Frame:
    columns = ("text", "label")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"inputs": Frame()}, "one of its columns"),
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


def test_a_tokenizer_that_lost_its_vocabulary_is_no_tokenizer(tmp_path):
    encoder().save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    with pytest.raises(ValueError, match="has no tokenizer"):
        wb.compare(tmp_path, inputs=["thanks"])


@pytest.mark.parametrize("name", ["MyClassifier", "AutoModel"])
def test_weights_that_are_left_out_are_noted(bert_folder, name, tmp_path):
    config = Path(shutil.copytree(bert_folder, tmp_path / "model "), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [name]}))
    assert "BertModel, which has no use for classifier.bias and 1 more" in wb.load(config.parent).notes[0]
    assert not wb.load(bert_folder).notes


def test_a_config_that_asks_for_tuples_or_has_no_longest_input(tmp_path):
    model = encoder(return_dict=False)
    assert {result.status for result in wb.compare(model, inputs=ragged(model))} == {"match"}
    assert wb.onnx.export(model, tmp_path / "m.onnx").is_file() and model.config.return_dict is False
    tokenizer = word_tokenizer()
    xlnet = transformers.XLNetModel(transformers.XLNetConfig(vocab_size=len(tokenizer), d_model=16, n_layer=1))
    assert wb.compare(wb.load(xlnet, tokenizer), [], ["the soup", "thanks"]).inputs.truncated == 0


@pytest.mark.parametrize("size", [{"height": 24, "width": 24}, {"shortest_edge": 24}])
def test_a_traced_file_takes_what_the_processor_makes(size):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    processor = transformers.ViTImageProcessorPil(size=size)
    subject = wb.load(shaken(transformers.ResNetForImageClassification(config), 0.01), processor)
    pictures = [Image.effect_noise(shape, 60) for shape in ((50, 30), (30, 90))]
    result = wb.compare(subject, ["onnx"], pictures, batch_size=1)["onnx"]
    assert result.status == "match", result.reason
    assert ("24, 24" in result.file.inputs["pixel_values"]) == ("height" in size)


def test_damage_that_still_parses(tmp_path):
    model, path = encoder(), tmp_path / "m.onnx"
    with pytest.raises(wb.WorkbenchError, match="failed on these inputs"):
        batch = ragged(model)
        wb.onnx.load(wb.onnx.export(model, path), "cpu")(**batch | {"token_type_ids": batch["input_ids"] + 99})
    graph = onnx.load(path)
    for metadata in ("{", "[]", '{"format": 1}'):
        graph.metadata_props[0].value = metadata
        onnx.save(graph, path)
        with pytest.raises(ValueError, match="damaged"):
            wb.onnx.load(path, "cpu")
    saved = json.loads(SAVED / "first_report.json".read_text()) | {"results": []}
    (tmp_path / "run.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match="damaged"):
        wb.Report.load(tmp_path / "run.json")


@pytest.mark.parametrize("generates", [False, True])
def test_an_answer_that_goes_stale_is_caught_after_the_timing(generates):
    def keyed_by_shape(model):
        cache, name = {}, "generate" if generates else "forward"
        run = getattr(model, name)
        setattr(model, name, lambda **call: cache.setdefault(call["input_ids"].shape, run(**call)))
        return model

    model = generator("gpt2") if generates else encoder()
    report = wb.compare(model, [keyed_by_shape], generate={"max_new_tokens": 4} if generates else None)
    assert report["keyed_by_shape"].status == "mismatch" and "right at first" in report["keyed_by_shape"].reason
    assert report.winner is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: torch.set_num_threads(torch.get_num_threads() + 1), "number of threads"),
        (lambda: torch.set_grad_enabled(True), "gradient mode"),
        (lambda: torch.set_default_dtype(torch.float64), "default dtype"),
        (lambda: torch.set_float32_matmul_precision("high"), "float32 precision"),
    ],
)
def test_a_function_that_changes_torchs_settings_fails_alone(change, cause):
    threads, model = torch.get_num_threads(), encoder(num_hidden_layers=1)
    _, meddler, jagged = wb.compare(model, [lambda model: (change(), model)[1], "jagged"], ragged(model))
    assert meddler.status == "failed" and cause in meddler.reason
    assert jagged.status == "match" and not jagged.detoured
    assert (torch.get_num_threads(), torch.get_default_dtype()) == (threads, torch.float32)


def test_a_function_may_return_arrays():
    def as_arrays(model):
        return lambda **batch: [output.cpu().numpy() for output in model(**batch).values()]

    assert wb.compare(encoder(), [as_arrays])["as_arrays"].status == "match"


def test_the_verdict_says_when_the_ordinary_path_ran():
    model = encoder()
    assert "jagged took the ordinary, padded path" in wb.compare(model, ["jagged"], ragged(model, left=True)).verdict


def test_a_lossy_variant_is_not_close_on_no_comparisons():
    subject = reading_words("SequenceClassification", num_labels=1)
    result = wb.compare(subject, ["onnx:int8"], [("thanks", "the soup")], device="cpu")["onnx:int8"]
    assert (result.status, result.parity.agreement) == ("mismatch", None)


def test_every_label_of_a_multi_label_model_counts():
    def second_label_on(model):
        model.classifier.bias[1] += 60
        return model

    subject = reading_words("SequenceClassification", problem_type="multi_label_classification")
    subject.model.classifier.bias.copy_(torch.tensor([90.0, -30.0]))
    parity = wb.compare(subject, [second_label_on], ["thanks", "the soup"]).results[1].parity
    assert parity.agreement.value == 0 and parity.changed[0].actual == "LABEL_0, LABEL_1"
    with pytest.raises(ValueError, match="several labels"):
        wb.compare(subject, [], Inputs(["thanks"], ["0"]))


def test_right_answers_are_scored_as_right():
    def score(subject, inputs, labels, answers):
        return Scorer(subject, prepare(subject, inputs, 8, None), labels).score(answers).value

    spans = ["$3.50", "Jean-Luc", "Zürich.", "1,200"], ["$ 3. 50", "jean - luc", "zurich", "12, 00"]
    assert score(reading_words("QuestionAnswering"), [("the", "soup")] * 4, *spans) == 0.75
    stars = reading_words("SequenceClassification", id2label={0: "1.0", 1: "2.0"})
    assert score(stars, ["thanks"] * 2, ["1", "2.0"], ["1.0", "2.0"]) == 1
    long_and_short = [np.zeros(61 * 16000, np.float32), np.zeros(4000, np.float32)]
    windows = ["LABEL_0", "LABEL_1", "LABEL_1", "LABEL_0"]
    assert score(speech_model("AudioClassification"), long_and_short, ["1", "0"], windows) == 1
    assert word_error_rate(["今天天气很好 ok"], ["今天天气真好 ok"]) == pytest.approx(1 / 7)
