"""A file is absent only if the Hub says so, and a checkpoint is downloaded once."""

import io
import json
import threading

import pytest
import torch
import transformers
from huggingface_hub import constants
from mock_hub import mock_hub
from safetensors.torch import load
from small_models import encoder, generator, word_tokenizer

import workbench as wb
from workbench.measure import reference_pipeline
from workbench.models.loading import wrap

NAME = "acme/model"
MODULES = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
CLS = "cls pooling, then normalize"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # the client's pauses before retries
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


def files_of(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or word_tokenizer()).save_pretrained(folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def embedder(hub, tmp_path):
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(MODULES)
    ]
    hub.models[NAME] = files_of(encoder(vocab_size=len(word_tokenizer())), tmp_path / "saved") | {
        "README.md": b"An embedder.",
        "modules.json": json.dumps(modules).encode(),
        "sentence_bert_config.json": b'{"max_seq_length": 9}',
        "1_Pooling/config.json": b'{"word_embedding_dimension": 48, "pooling_mode": "cls"}',
    }
    return hub.models[NAME]


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("also", [[], ["api"]], ids=["listed", "not listed"])
@pytest.mark.parametrize(
    "file", ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "tokenizer_config.json"]
)
def test_an_embedder_is_refused_while_one_of_its_files_is_unavailable(hub, embedder, file, also, monkeypatch):
    hub.unavailable = [file, *also]
    with pytest.raises(wb.WorkbenchError, match=f"answered 503 for {file}"):
        wb.load(NAME)
    go_offline(monkeypatch)
    with pytest.raises(wb.WorkbenchError, match="cannot be reached"):
        wb.load(NAME)


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja", "model.safetensors"])
def test_a_generator_is_refused_while_one_of_its_files_is_unavailable(hub, file, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    hub.models[NAME], hub.unavailable = files_of(generator("gpt2"), tmp_path / "saved", tokenizer), [file]
    with pytest.raises(wb.WorkbenchError, match=f"answered 503 for {file}"):
        wb.load(NAME)


def test_an_adapter_is_not_taken_for_the_model_beside_it(hub, embedder):
    embedder["adapter_config.json"], hub.unavailable = b'{"peft_type": "LORA"}', ["adapter_config.json"]
    with pytest.raises(wb.WorkbenchError, match=r"answered 503 for adapter_config\.json"):
        wb.load(NAME)


@pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror"])
@pytest.mark.parametrize("cached_by", ["workbench", pytest.param("sentence-transformers", marks=pytest.mark.slow)])
def test_a_model_that_was_loaded_once_loads_offline(hub, embedder, cached_by, is_mirror, monkeypatch):
    hub.is_mirror = is_mirror
    first = wb.load if cached_by == "workbench" else pytest.importorskip("sentence_transformers").SentenceTransformer
    first(NAME, device="cpu")
    hub.unavailable = ["api", *embedder]
    assert str(wb.load(NAME).sentences.pooling) == CLS
    go_offline(monkeypatch)
    assert str(wb.load(NAME).sentences.pooling) == CLS


def test_a_hub_that_lists_no_files_is_asked_for_each_and_its_answers_are_kept(hub, embedder, monkeypatch):
    hub.unavailable = ["api"]
    assert str(wb.load(NAME).sentences.pooling) == CLS
    go_offline(monkeypatch)
    assert str(wb.load(NAME).sentences.pooling) == CLS


def test_what_transformers_cached_does_not_tell_of_the_pooling_and_the_advice_works(hub, embedder, monkeypatch):
    model, _ = transformers.AutoModel.from_pretrained(NAME), transformers.AutoTokenizer.from_pretrained(NAME)
    go_offline(monkeypatch)
    with pytest.raises(wb.WorkbenchError, match=r"does not say whether acme/model has a modules\.json") as refusal:
        wb.load(NAME)
    for given in (str(refusal.value).rpartition("folder: ")[2], model):
        subject = wb.load(given)
        assert subject.sentences.pooling is None and subject.tokenizer is not None


@pytest.mark.slow
def test_an_object_from_another_cache_is_checked(hub, embedder, tmp_path):
    pytest.importorskip("sentence_transformers")
    model = transformers.AutoModel.from_pretrained(NAME, cache_dir=tmp_path / "other")
    assert reference_pipeline.check(wrap(model), None).call == "SentenceTransformer.encode()"


def pickled(weights):
    torch.save(weights, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("layout", ["whole", "sharded", "under an adapter"])
@pytest.mark.slow
def test_bin_weights_are_never_sent_for_conversion(hub, embedder, layout, monkeypatch, tmp_path):
    pytest.importorskip("sentence_transformers")
    asked, name, weights = [], NAME, load(embedder.pop("model.safetensors"))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *given, **_: asked.append(given))
    embedder["part.bin" if layout == "sharded" else "pytorch_model.bin"] = pickled(weights)
    if layout == "sharded":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "part.bin")}
        embedder["pytorch_model.bin.index.json"] = json.dumps(index).encode()
    elif layout == "under an adapter":
        peft, name = pytest.importorskip("peft"), tmp_path / "adapter"
        peft.get_peft_model(wb.load(NAME).model, peft.LoraConfig()).save_pretrained(name, save_embedding_layers=False)
        for file in embedder.keys() - {"pytorch_model.bin", "config.json"}:
            (name / file).parent.mkdir(exist_ok=True)
            (name / file).write_bytes(embedder[file])
    subject = wb.load(name, device="cpu")
    assert reference_pipeline.check(subject, None).call == "SentenceTransformer.encode()"
    for thread in threading.enumerate():
        if "conversion" in thread.name:
            thread.join()
    assert not asked and len(hub.sent) == len(set(hub.sent)) and subject.model.name_or_path == NAME
    torch.testing.assert_close(subject.model.state_dict(), weights)


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifier_that_transformers_cached_loads_offline_and_a_reranker_does_not(
    hub, tmp_path, monkeypatch, labels
):
    model = encoder(head="SequenceClassification", vocab_size=len(word_tokenizer()), num_labels=labels)
    hub.models[NAME] = files_of(model, tmp_path / "saved")
    transformers.pipeline("text-classification", NAME)
    go_offline(monkeypatch)
    if labels == 1:
        with pytest.raises(wb.WorkbenchError, match="does not say whether"):
            wb.load(NAME)
    else:
        assert torch.equal(wb.load(NAME).model.classifier.weight, model.classifier.weight)
