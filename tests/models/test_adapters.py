"""Fine-tunes that are adapters, against peft's own unmerged model."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch
from sentence_transformers import SentenceTransformer
from small_models import encoder, features, generator, ragged, whisper, word_tokenizer
from transformers import AutoModelForSequenceClassification

import workbench as wb
from workbench.variants import DEFAULT

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The adapter is merged", "error:.*falling back")]


def tuned(model, config=peft.LoraConfig, **options):
    """Only the adapter's weights move, as in a training."""
    model = peft.get_peft_model(model, config(**options)).eval()
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.1 * weight.requires_grad
    return model


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Its base has no head, and the adapter brings one with three labels."""
    folder, tokenizer = tmp_path_factory.mktemp("lora"), word_tokenizer()
    tokenizer.save_pretrained(folder / "base")
    encoder(vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(folder / "base")
    with torch.no_grad():
        base = AutoModelForSequenceClassification.from_pretrained(folder / "base", num_labels=3)
        model = tuned(base, task_type="SEQ_CLS", target_modules=["query", "value"])
    model.save_pretrained(folder / "tuned")
    return model, folder / "tuned"


@pytest.mark.parametrize("source", [0, 1], ids=["object", "folder"])
def test_what_check_promises_then_happens(classifier, source, tmp_path):
    model, given = classifier[0], classifier[source]
    batch, before = ragged(model), {name: weight.clone() for name, weight in model.state_dict().items()}
    want, subject = model(**batch).logits, wb.load(given, device="cpu")
    assert all(map(wb.check(given).get, DEFAULT)) and len(subject.notes) == 1 and "merged" in subject.notes[0]
    torch.testing.assert_close(wb.onnx.load(wb.onnx.export(given, tmp_path / "m.onnx"), "cpu")(**batch).logits, want)
    for convert in (wb.jagged.substitute, wb.bettertransformer.BetterTransformer.transform):
        torch.testing.assert_close(convert(subject.model if source else model)(**batch).logits, want)
    assert wb.compare(given, ["jagged"], ["the soup was cold", "thanks"])["jagged"].status == "match"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_head_that_was_trained_on_an_embedder_is_kept(classifier, tmp_path):
    model, folder = classifier
    base, tuned = (shutil.copytree(folder.parent / name, tmp_path / name) for name in ("base", "tuned"))
    SentenceTransformer(str(base), device="cpu").save(str(base))
    settings = json.loads((file := tuned / "adapter_config.json").read_text())
    file.write_text(json.dumps(settings | {"base_model_name_or_path": str(base)}))
    batch = ragged(model)
    torch.testing.assert_close(wb.load(tuned, device="cpu").model(**batch).logits, model(**batch).logits)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (peft.LoraConfig, {"use_dora": True, "use_rslora": True, "bias": "all"}),
        (peft.LoraConfig, {"target_modules": ["embed_tokens", "q_proj"]}),
        (peft.LoraConfig, {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
        (peft.LoraConfig, {"trainable_token_indices": [5, 6]}),
        (peft.AdaLoraConfig, {"total_step": 10}),
        (peft.IA3Config, {}),
        (peft.LoHaConfig, {"target_modules": ["q_proj"]}),
        (peft.LoKrConfig, {"target_modules": ["q_proj"]}),
    ],
)
def test_each_kind_that_is_merged_and_weights_that_were_tied(config, options, tmp_path):
    model = tuned(generator("qwen2", tie_word_embeddings=True), config, task_type="CAUSAL_LM", **options)
    batch = ragged(model, [7])
    want = model(**batch).logits
    wb.load(model).model.save_pretrained(tmp_path)
    torch.testing.assert_close(wb.load(tmp_path, device="cpu").model(**batch).logits, want, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*lora_bias=True")
@pytest.mark.parametrize(("kind", "has_biases"), [("qwen2", True), ("llama", False)])
def test_check_knows_whether_an_adapters_biases_can_be_merged(kind, has_biases, tmp_path):
    generator(kind).save_pretrained(tmp_path / "base")
    model = tuned(wb.load(tmp_path / "base", device="cpu").model, task_type="CAUSAL_LM", lora_bias=True)
    model.save_pretrained(tmp_path / "tuned")
    for given in (model, tmp_path / "tuned"):
        assert wb.check(given)["onnx"].ok == has_biases
        with nullcontext() if has_biases else pytest.raises(wb.WorkbenchError, match="no bias to merge"):
            wb.load(given)


def test_an_adapter_whose_reload_is_random_is_refused(classifier, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(classifier[1].parent / "base")
    tuned(base, task_type="SEQ_CLS", init_lora_weights="pissa_niter_2").save_pretrained(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="at random on each load"):
        wb.load(tmp_path, device="cpu")


def test_whisper_with_no_task_type(tmp_path):
    whisper().save_pretrained(tmp_path / "base")
    model = tuned(type(whisper()).from_pretrained(tmp_path / "base"), target_modules=["q_proj", "v_proj"])
    model.save_pretrained(tmp_path / "tuned")
    batch = {"input_features": features(model, 1), "decoder_input_ids": torch.tensor([[41, 42]])}
    found = wb.load(tmp_path / "tuned", device="cpu").model(**batch).logits
    torch.testing.assert_close(found, model(**batch).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_that_is_switched_off_is_left_out(classifier):
    model, batch = classifier[0], ragged(classifier[0])
    with model.disable_adapter():
        torch.testing.assert_close(wb.load(model).model(**batch).logits, model(**batch).logits)


def test_an_adapter_inside_a_sentence_transformer(classifier, tmp_path):
    st = pytest.importorskip("sentence_transformers")
    model, texts = st.SentenceTransformer(str(classifier[1].with_name("base")), device="cpu"), ["the soup", "thanks"]
    model.add_adapter(peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    model.save(str(tmp_path), create_model_card=False)
    want, batch = model.encode(texts, convert_to_tensor=True), model.tokenizer(texts, padding=True)
    torch.testing.assert_close(wb.jagged.substitute(model).encode(texts, convert_to_tensor=True), want)
    torch.testing.assert_close(
        wb.onnx.load(wb.onnx.export(tmp_path, tmp_path / "m.onnx"), "cpu")(**batch).sentence_embedding, want
    )


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        (peft.PromptTuningConfig, {"num_virtual_tokens": 2}, "PROMPT_TUNING"),
        (peft.LoraConfig, {"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name_and_check_agrees(config, options, named, tmp_path):
    model = tuned(generator("qwen2"), config, task_type="CAUSAL_LM", **options)
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        assert all(not support and named in support.reason for support in wb.check(given).values())
        with pytest.raises(wb.WorkbenchError, match=named):
            wb.onnx.export(given, tmp_path / "m.onnx")
    with pytest.raises(wb.WorkbenchError, match=named):
        wb.jagged.substitute(model)


def test_another_kind_works_as_its_refusal_advises():
    model = tuned(encoder(), peft.LNTuningConfig, target_modules=["LayerNorm"])
    with pytest.raises(wb.WorkbenchError, match="merge_and_unload"):
        wb.jagged.substitute(model)
    want = model(**ragged(model)).pooler_output
    torch.testing.assert_close(wb.jagged.substitute(model.merge_and_unload())(**ragged(model)).pooler_output, want)


def test_without_peft(classifier, monkeypatch):
    monkeypatch.setattr("workbench.models.loading.adapters.find_spec", lambda _: None)
    assert "pip install peft" in wb.check(classifier[1])["onnx"].reason
    with pytest.raises(wb.WorkbenchError, match="pip install peft"):
        wb.load(classifier[1])


def test_an_unknown_setting_and_weights_that_do_not_fit_are_refused(classifier, tmp_path):
    classifier[0].save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    settings = json.loads(path.read_text())
    path.write_text(json.dumps(settings | {"use_future": True}))
    with pytest.raises(wb.WorkbenchError, match="sets use_future, which this peft does not know"):
        wb.load(tmp_path)
    path.write_text(json.dumps(settings | {"use_future": False}))
    assert wb.load(tmp_path).task.pools
    path.write_text(json.dumps(settings | {"target_modules": ["query", "key"]}))
    with pytest.raises(wb.WorkbenchError, match="do not fit"):
        wb.load(tmp_path)
    path.write_text(json.dumps(settings | {"base_model_name_or_path": str(tmp_path / "gone")}))
    with pytest.raises(wb.WorkbenchError, match=r"is an adapter for .*gone.* set base_model_name_or_path"):
        wb.load(tmp_path)
