import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from small_models import encoder, generator

import workbench as wb
from workbench.variants import VARIANTS


def test_auto_is_float32_on_a_cpu_but_a_loaded_model_keeps_its_own(tmp_path):
    model = encoder().half()
    model.save_pretrained(tmp_path)
    assert wb.load(tmp_path, device="cpu").dtype == torch.float32
    assert wb.load(model).model is model
    assert (wb.load(model, dtype="float32").dtype, model.dtype) == (torch.float32, torch.float16)


def test_check_needs_only_the_config(tmp_path):
    encoder("roberta").config.save_pretrained(tmp_path)
    assert type(found := wb.check(tmp_path)) is dict and sorted(found) == sorted(VARIANTS)
    assert [name for name, support in found.items() if not support and not name.startswith("jagged:")] == []
    with pytest.raises(ValueError, match="Cannot load"):
        wb.load(tmp_path)


@pytest.mark.slow
def test_a_pooler_that_the_checkpoint_lacks_gives_no_output(tmp_path):
    model = encoder()
    model.pooler = None
    model.save_pretrained(tmp_path)
    subject = wb.load(tmp_path, device="cpu")
    assert subject.model(torch.tensor([[3, 4]])).pooler_output is None
    assert all(result.status == "match" for result in wb.compare(subject, ["jagged", "onnx"]).results)


@pytest.mark.parametrize(
    ("head", "lost"),
    [("", "encoder.layer.0.output.dense.weight"), ("SequenceClassification", "bert.pooler.dense.bias")],
)
def test_random_values_never_stand_in_for_weights(head, lost, tmp_path):
    model = encoder("bert", head)
    model.save_pretrained(tmp_path, state_dict={key: value for key, value in model.state_dict().items() if key != lost})
    with pytest.raises(wb.WorkbenchError, match=f"lacks {lost}, so .* random values"):
        wb.load(tmp_path)


def test_a_damaged_generation_config_is_not_passed_over(tmp_path):
    generator("gpt2").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"num_beams": 4')
    with pytest.raises(wb.WorkbenchError, match="Cannot load"):
        wb.load(tmp_path)


def test_a_head_that_the_checkpoint_lacks_is_left_out(tmp_path):
    model = encoder()
    model.save_pretrained(tmp_path)
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained(tmp_path)
    assert wb.load(tmp_path).task.name == "feature-extraction"
    with pytest.warns(UserWarning, match="encoder alone"):
        wb.onnx.export(tmp_path, tmp_path / "model.onnx")


def test_remote_code_is_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        wb.load(tmp_path)


def test_remote_code_runs_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, folder = encoder(), tmp_path / "model"
    model.config.auto_map = {"AutoModel": "own.OwnModel"}
    model.save_pretrained(folder)
    (folder / "own.py").write_text("from transformers import BertModel\nclass OwnModel(BertModel): pass")
    assert type(wb.load(folder).model).__name__ == "BertModel" and "auto_map" in wb.load(folder).notes[0]
    monkeypatch.setattr("transformers.AutoModel.register", lambda *_, **__: None)  # it would outlast this test
    assert type(wb.load(folder, trust_remote_code=True).model).__name__ == "OwnModel"


def test_things_that_are_no_model(tmp_path):
    cases = {"": "No model was named", "not/a/hub id": "neither a folder", tmp_path: "no config.json", 3: "got int"}
    for model, message in cases.items():
        with pytest.raises(ValueError, match=message):
            wb.check(model)


def test_a_model_spread_over_devices_is_refused():
    model = encoder()
    model.pooler.to("meta")
    with pytest.raises(ValueError, match="spread over cpu, meta"):
        wb.load(model)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_weights_are_never_unpickled_freely(tmp_path):
    encoder().config.save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(tmp_path / "sprung"), 2))
    with pytest.raises(wb.WorkbenchError, match="Cannot load"):
        wb.load(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_files_that_nothing_reads_are_named_and_never_unpickled(bert_folder, tmp_path):
    folder = shutil.copytree(bert_folder, tmp_path / "model")
    for name in ("optimizer.pt", "training_args.bin", "trainer_state.json", "rng_state_0.pth"):
        (folder / name).touch()
    assert not wb.load(folder).notes
    (folder / "sparse_linear.pt").write_bytes(trap := pickle.dumps(Trap(tmp_path / "sprung"), 2))
    assert "sparse_linear.pt" in wb.load(folder).notes[0]
    (folder / "model_head.pkl").write_bytes(trap)
    with pytest.raises(wb.WorkbenchError, match=r"is a SetFit model.*give SentenceTransformer"):
        wb.load(folder)
    assert not (tmp_path / "sprung").exists()


def test_a_tokenizer_that_lost_its_vocabulary_is_no_tokenizer(tmp_path):
    encoder().save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    with pytest.raises(ValueError, match="has no tokenizer"):
        wb.compare(tmp_path, inputs=["thanks"])


def test_a_class_that_transformers_lacks_is_not_loaded_without_its_head(bert_folder, tmp_path):
    config = Path(shutil.copytree(bert_folder, tmp_path / "model "), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["MyClassifier"]}))
    with pytest.raises(wb.WorkbenchError, match=r"is a MyClassifier.*leave out classifier\.bias and 1 more"):
        wb.load(config.parent)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["AutoModel"]}))
    assert "BertModel, which has no use for classifier.bias and 1 more" in wb.load(config.parent).notes[0]
    assert not wb.load(bert_folder).notes


@pytest.mark.hub
def test_a_sentencepiece_model_alone_is_a_tokenizer(tmp_path):
    generator("t5").save_pretrained(tmp_path)
    shutil.copy(hf_hub_download("google-t5/t5-small", "spiece.model"), tmp_path)
    assert len(wb.load(tmp_path, device="cpu").tokenizer) == 32_100
