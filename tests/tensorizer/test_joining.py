"""One module from text to a model's output, against the Hub's tokenizer and transformers' model."""

import subprocess
import sys

import pytest
import small_tokenizers as small
import torch
from small_models import encoder

import workbench as wb
from workbench.cli import main
from workbench.tensorizer.probe import split_words

ROWS = [
    ("Thanks!", "No."),
    ("The soup was cold, and the bread was not much better. " * 9, "Sorry."),  # over the limit
    ("", ""),
    ("Déjà <pad> vu", "RoBERTa's positions pass over a written padding token."),
]
LANGUAGES = [["en", "de"], ["fr", "en"], ["de", "de"], ["fr", "de"]]


@pytest.fixture(scope="module")
def hubs(tmp_path_factory):
    hubs = {
        "xlm": small.xlm(tmp_path_factory.mktemp("xlm")),
        "roberta": small.roberta(),
        "xlm-roberta": small.xlm_roberta(),
    }
    return {kind: (hub, wb.tensorizer.script(wb.load(small.model_for(kind, hub), hub))) for kind, hub in hubs.items()}


def assert_joined_is_the_model(joined, model, hub):
    inputs = hub(ROWS, padding=True, truncation=True, max_length=joined.tensorizer.max_length, return_tensors="pt")
    inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    if model.config.model_type == "xlm":
        actual = joined(tokens=[[split_words(hub, text) for text in row] for row in ROWS], languages=LANGUAGES)
        ends = (inputs["input_ids"] == hub.sep_token_id).long()
        sentence = (ends.cumsum(1) - ends).clamp(max=1)
        inputs["langs"] = torch.tensor([[small.LANGUAGES[name] for name in row] for row in LANGUAGES]).gather(
            1, sentence
        )
    else:
        actual = joined(ROWS)
    outputs = model(**inputs)
    expected = torch.stack(outputs[:2], -1) if "start_logits" in outputs else outputs[0]
    expected = expected * inputs["attention_mask"][..., None] if expected.ndim == 3 else expected
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    ("kind", "head", "changes", "fused"),
    [
        ("xlm", "", {}, True),
        ("xlm", "SequenceClassification", {"gelu_activation": False, "use_lang_emb": False}, True),
        ("xlm-roberta", "MaskedLM", {}, True),
        ("xlm-roberta", "SequenceClassification", {"hidden_act": "gelu_new"}, False),
        ("roberta", "QuestionAnswering", {"layer_norm_eps": 0.1}, True),
    ],
)
def test_the_joined_module_is_tokenizer_plus_model(hubs, kind, head, changes, fused):
    hub, tensorizer = hubs[kind]
    model = small.model_for(kind, hub, head, **changes)
    joined = wb.tensorizer.join(model, tensorizer)
    assert_joined_is_the_model(joined, model, hub)
    assert ("3 of 3 layers as PyTorch's fused encoder layer" in joined.describe()) == fused
    assert len(joined(**{"tokens" if kind == "xlm" else "texts": []})) == 0


@pytest.mark.slow
def test_the_weights_are_frozen_copies_in_float32(hubs):
    hub, tensorizer = hubs["roberta"]
    model = small.model_for("roberta", hub, "MaskedLM").bfloat16()
    joined = wb.tensorizer.join(wb.bettertransformer.convert(model), tensorizer)
    assert joined.embeddings.words.data_ptr() == list(joined.head.children())[-1].weight.data_ptr()
    with torch.enable_grad():
        before = joined(ROWS)
    assert (before.requires_grad, before.dtype, model.dtype) == (False, torch.float32, torch.bfloat16)

    model = model.float()
    joined = wb.tensorizer.join(model, tensorizer)
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(joined(ROWS), before)


def test_what_cannot_be_joined_is_refused(hubs):
    hub, tensorizer = hubs["roberta"]
    for model, message in [
        (encoder("distilbert"), "not to distilbert"),
        (small.model_for("roberta", hub, is_decoder=True), "is_decoder"),
        (small.model_for("roberta", hub, hidden_act="mish"), "activation mish"),
        (small.model_for("roberta", hub, "MultipleChoice"), "head=False"),
        (small.model_for("roberta", hub, vocab_size=50), "has 50 embeddings"),
        (small.model_for("roberta", hub, max_position_embeddings=20), "has 18 positions"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.tensorizer.join(model, tensorizer)


def test_an_embedder_that_lower_cases_first_is_refused(hubs, tmp_path):
    hub, _ = hubs["roberta"]
    hub.save_pretrained(tmp_path)
    encoder("roberta", vocab_size=len(hub)).save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.Transformer"}]')
    (tmp_path / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    with pytest.raises(wb.WorkbenchError, match="Lower-case them yourself"):
        wb.tensorizer.join(tmp_path)


def test_the_probe_catches_a_model_that_computes_something_else(hubs):
    hub, tensorizer = hubs["roberta"]
    model = small.model_for("roberta", hub)
    model.encoder.layer[1].intermediate.intermediate_act_fn = torch.nn.ReLU()
    with pytest.raises(wb.WorkbenchError, match="differs from the model on a probe"):
        wb.tensorizer.join(model, tensorizer)


@pytest.mark.slow
def test_exported_files_run_with_torch_alone(hubs, tmp_path, capsys):
    hub, _ = hubs["xlm-roberta"]
    model = small.model_for("xlm-roberta", hub, "TokenClassification")
    for part in (hub, model):
        part.save_pretrained(tmp_path)
    assert main(["export", str(tmp_path), str(tmp_path / "joined.pt"), "--no-head"]) == 0
    assert "From text to hidden states" in capsys.readouterr().out
    assert main(["export", str(tmp_path), str(tmp_path / "joined.pt"), "--beams", "2"]) == 2
    assert "--beams is for an .onnx file" in capsys.readouterr().err
    for kind in ("xlm", "roberta"):
        wb.tensorizer.save(hubs[kind][1], tmp_path / f"{kind}.pt")

    code = f"""
import sys
sys.modules.update(dict.fromkeys(["workbench", "transformers", "tokenizers", "regex", "sacremoses"]))  # importing fails
import torch
load = torch.jit.load
texts, words = {ROWS!a}, [[["D\\xe9j\\xe0", "seen"]]]
torch.save([load("joined.pt")(texts), load("roberta.pt").tensorize(texts), load("xlm.pt")(tokens=words)], "outputs")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    hidden, roberta, xlm = torch.load(tmp_path / "outputs")
    inputs = hub(ROWS, padding=True, truncation=True, max_length=78, return_tensors="pt")
    expected = model.base_model(**inputs)[0] * inputs.attention_mask[..., None]
    torch.testing.assert_close(hidden, expected, atol=2e-5, rtol=2e-5)
    assert small.real(roberta) == hubs["roberta"][0](ROWS, truncation=True, max_length=78).input_ids
    assert small.real(xlm) == [hubs["xlm"][0]("Déjà seen").input_ids]


def test_a_failed_save_keeps_the_old_file(hubs, tmp_path, monkeypatch):
    def fill_the_disk(module, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "old.pt").write_text("old")
    monkeypatch.setattr(torch.jit, "save", fill_the_disk)
    with pytest.raises(wb.WorkbenchError, match="No space left"):
        wb.tensorizer.save(hubs["xlm"][1], tmp_path / "old.pt")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
