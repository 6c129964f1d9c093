"""Embedders and rerankers, against sentence-transformers itself."""

import json

import pytest
import torch
from architectures import build
from small_models import encoder, word_tokenizer
from transformers import AutoModelForSequenceClassification

import workbench as wb
from workbench.data.inputs import prepare

st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
pytestmark = pytest.mark.filterwarnings("error:.*falling back")
TEXTS = ["the soup was cold", "thanks", "the ferry leaves at seven " * 9, "turn left at the library"]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def embedder(folder, kind="bert", include_prompt=True, **options):
    tokenizer = word_tokenizer()
    tokenizer.save_pretrained(folder / "base")
    build(kind, vocab_size=len(tokenizer)).save_pretrained(folder / "base")
    later = [
        modules.Pooling(32, MODES, include_prompt),
        modules.Dense(192, 20),
        modules.LayerNorm(20),
        modules.Normalize(),
    ]
    model = st.SentenceTransformer(
        modules=[modules.Transformer(str(folder / "base"), max_seq_length=12), *later], device="cpu", **options
    )
    model.save(str(folder / "saved"), create_model_card=False)
    return model.eval()


@pytest.mark.parametrize("source", ["folder", "object", pytest.param("traced", marks=pytest.mark.slow)])
def test_the_onnx_file_gives_the_final_embedding(source, tmp_path):
    model = embedder(tmp_path, "electra" if source == "traced" else "bert")
    given = tmp_path / "saved" if source == "folder" else model
    runner = wb.onnx.load(wb.onnx.export(given, tmp_path / "model.onnx"), "cpu")
    for side in ("right", "left"):
        model.tokenizer.padding_side = side
        batch = model.tokenizer(TEXTS, padding=True, truncation=True, max_length=12, return_tensors="pt")
        torch.testing.assert_close(runner(**batch).sentence_embedding, model(dict(batch))["sentence_embedding"])


@pytest.mark.slow
def test_compare_follows_the_limit_and_the_modules_of_an_older_checkpoint(tmp_path):
    model, saved = embedder(tmp_path), tmp_path / "saved"
    flags = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    older = {"word_embedding_dimension": 32} | {f"pooling_mode_{flag}": True for flag in flags[::-1]}
    (saved / "1_Pooling/config.json").write_text(json.dumps(older))
    (saved / "sentence_bert_config.json").write_text('{"max_seq_length": 9}')
    subject = wb.load(saved, device="cpu")
    batch = subject.processor(TEXTS[:2], padding=True, return_tensors="pt")
    pooled = subject.sentences.pooling(subject.model(**batch).last_hidden_state, batch.attention_mask)
    torch.testing.assert_close(pooled, model.encode(TEXTS[:2], convert_to_tensor=True))

    report = wb.compare(subject, inputs=TEXTS)
    assert "truncated to 9 tokens" in " ".join(report.notes)
    for result in report.results[1:]:
        assert result.status == "match", result.reason
        assert result.parity.ranking.text == "top 3 in the same order in 4 of 4 searches"
    assert "same order in 4 of 4" in str(report)


def answers_of(source, items, tmp_path):
    """From raw inputs to the file's outputs, by our reading alone."""
    subject = wb.load(source, device="cpu")
    runner = wb.onnx.load(wb.onnx.export(subject, tmp_path / "model.onnx"), "cpu")
    return runner(**prepare(subject, items, len(items), None).batches[0])


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.filterwarnings("ignore:The model puts the prompt", "ignore:The pooling leaves out")
@pytest.mark.parametrize("include_prompt", [True, False])
def test_truncation_and_the_default_prompt(include_prompt, tmp_path):
    prompts = {"prompts": {"query": "the ferry ", "document": "thanks "}, "default_prompt_name": "query"}
    model = embedder(tmp_path, include_prompt=include_prompt, truncate_dim=8, **prompts)
    for source in (model, tmp_path / "saved"):
        found = answers_of(source, TEXTS, tmp_path).sentence_embedding
        torch.testing.assert_close(found, model.encode(TEXTS, convert_to_tensor=True))
    offered = prompts["prompts"] if include_prompt else {"query": "the ferry "}
    about, notes = wb.onnx.load(tmp_path / "model.onnx").session.about, " ".join(wb.load(model).notes)
    assert (found.shape[1], about["prompt"], about["prompts"]) == (8, "the ferry ", offered)
    assert "'the ferry '" in notes and ("default_prompt_name='document'" in notes) != include_prompt


@pytest.mark.slow
def test_an_older_name_for_the_settings_lower_casing_and_a_limit_past_the_tokenizers(tmp_path):
    embedder(tmp_path)
    saved, texts = tmp_path / "saved", [text.upper() for text in TEXTS]
    (saved / "sentence_bert_config.json").unlink()
    edit(saved / "sentence_roberta_config.json", max_seq_length=20, do_lower_case=True)
    edit(saved / "tokenizer_config.json", do_lower_case=False)
    want = st.SentenceTransformer(str(saved), device="cpu").encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(answers_of(saved, texts, tmp_path).sentence_embedding, want)
    assert not torch.allclose(want[0], want[3], atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "strategy", "activation", "most"),
    [
        ("bert", "max", "relu", None),
        ("bert", "sum", "log1p_relu", 5),
        ("electra", "max", "relu", 5),
    ],
)
@pytest.mark.slow
def test_splade(kind, strategy, activation, most, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.save_pretrained(tmp_path / "base")
    encoder(kind, "MaskedLM", vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(tmp_path / "base")
    model = st.SparseEncoder(str(tmp_path / "base"), max_active_dims=most, device="cpu")
    model[1].pooling_strategy, model[1].activation_function = strategy, activation
    model.save(str(tmp_path / "saved"), create_model_card=False)
    found = answers_of(tmp_path / "saved", TEXTS, tmp_path).sentence_embedding
    torch.testing.assert_close(found, model.encode(TEXTS).to_dense())
    if kind == "bert" and not most:
        report = wb.compare(model, ["jagged", "onnx"], TEXTS)
        assert "SPLADE max pooling" in " ".join(report.notes)
        assert all(result.status == "match" and result.parity.ranking for result in report.results[1:])


@pytest.mark.parametrize(
    ("labels", "activation", "layout"),
    [(1, None, "saved"), (3, torch.nn.Softmax(dim=1), "saved"), (1, None, "base"), (1, torch.nn.Identity(), "older")],
)
@pytest.mark.slow
def test_a_cross_encoders_activation(labels, activation, layout, tmp_path):
    tokenizer, base = word_tokenizer(), tmp_path / "base"
    tokenizer.save_pretrained(base)
    encoder("bert", "SequenceClassification", vocab_size=len(tokenizer), num_labels=labels).save_pretrained(base)
    if layout == "older":
        edit(base / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    model = st.CrossEncoder(str(base), activation_fn=activation, device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    pairs = [("soup", text) for text in TEXTS]
    for source in (model, tmp_path / "saved") if layout == "saved" else (base,):
        found = answers_of(source, pairs, tmp_path).scores.squeeze(1)
        torch.testing.assert_close(found, model.predict(pairs, convert_to_tensor=True))


def test_settings_that_are_not_followed_are_refused_known_or_not(tmp_path):
    embedder(tmp_path)
    saved = tmp_path / "saved"
    edit(saved / "config_sentence_transformers.json", whitening=True)
    edit(saved / "sentence_bert_config.json", processing_kwargs={"text": {"truncation": False}})
    edit(saved / "1_Pooling/config.json", temperature=2.0)
    named = r"wrong: whitening, temperature, processing_kwargs\.text\.truncation\."
    for use in (wb.onnx.export, wb.onnx.bundle, lambda model, _: wb.compare(model, [], TEXTS)):
        with pytest.raises(wb.WorkbenchError, match=named):
            use(saved, tmp_path / "out")
    assert not list(tmp_path.glob("out*"))
    alone = wb.load(wb.load(saved).model)
    assert alone.sentences.pooling is None and wb.compare(alone, [], TEXTS).results


def test_settings_that_change_no_answer_of_encode_are_taken(tmp_path):
    embedder(tmp_path).append(modules.Dropout()).save(str(saved := tmp_path / "saved"), create_model_card=False)
    usual = {"text": {"padding": True, "truncation": True}}
    edit(saved / "sentence_bert_config.json", query_length=3, document_length=4, processing_kwargs=usual)
    want = st.SentenceTransformer(str(saved), device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(answers_of(saved, TEXTS, tmp_path).sentence_embedding, want)


@pytest.mark.slow
def test_an_embedder_with_trusted_code_of_its_own_keeps_its_pooling(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    for loader in ("AutoConfig", "AutoModel"):  # what they register would outlast this test
        monkeypatch.setattr(f"transformers.{loader}.register", lambda *_, **__: None)
    model, saved = embedder(tmp_path), tmp_path / "saved"
    edit(saved / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Own"})
    code = "from transformers import BertConfig, BertModel\nclass Config(BertConfig): model_type = 'own'\n"
    (saved / "own.py").write_text(code + "class Own(BertModel): config_class = Config")
    subject = wb.load(saved, trust_remote_code=True)
    runner = wb.onnx.load(wb.onnx.export(subject, tmp_path / "model.onnx"), "cpu")
    found = runner(**prepare(subject, TEXTS, len(TEXTS), None).batches[0]).sentence_embedding
    torch.testing.assert_close(found, model.encode(TEXTS, convert_to_tensor=True))


def test_a_pooling_that_lost_its_config_is_not_taken_for_the_mean(tmp_path):
    embedder(tmp_path)
    (tmp_path / "saved/1_Pooling/config.json").unlink()
    with pytest.raises(wb.WorkbenchError, match=r"lacks 1_Pooling/config\.json"):
        wb.load(tmp_path / "saved")


def test_a_classifier_that_was_trained_from_an_embedder_has_no_pooling(tmp_path):
    embedder(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved", num_labels=1)
    assert (wb.load(model).sentences.pooling, wb.load(model).sentences.longest) == (None, None)


def test_a_module_that_is_not_followed_is_refused_but_still_converts(tmp_path):
    model = embedder(tmp_path).append(modules.Dense(20, 20, activation_function=torch.nn.Softplus()))
    with pytest.raises(wb.WorkbenchError, match="the module Dense with Softplus"):
        wb.onnx.export(model, tmp_path / "model.onnx")
    torch.testing.assert_close(wb.jagged.substitute(model).encode(TEXTS), model.encode(TEXTS))


@pytest.mark.parametrize("convert", [wb.bettertransformer.convert, wb.jagged.substitute])
@pytest.mark.parametrize("kind", ["bert", "electra"])
def test_a_converted_object_encodes(convert, kind, tmp_path):
    model = embedder(tmp_path, kind)
    fast = convert(model)
    assert type(fast) is type(model) and wb.jagged.describe(fast) and not wb.jagged.describe(model)
    torch.testing.assert_close(fast.encode(TEXTS), model.encode(TEXTS))
    assert not wb.jagged.describe(wb.jagged.revert(fast))


@pytest.mark.slow
def test_a_cross_encoder(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    encoder("bert", "SequenceClassification", vocab_size=len(tokenizer), num_labels=1).save_pretrained(tmp_path)
    model = st.CrossEncoder(str(tmp_path), max_length=16, device="cpu")
    pairs = [(query, text) for query in ("soup", "ferry") for text in TEXTS]
    torch.testing.assert_close(wb.jagged.substitute(model).predict(pairs), model.predict(pairs))

    def upside_down(inner):
        inner.classifier.weight.neg_()
        return inner

    report = wb.compare(model, ["jagged", upside_down], pairs)
    assert "truncated to 16" in report.notes[0]
    assert [result.parity.ranking.text[-15:] for result in report.results[1:]] == ["2 of 2 searches", "0 of 2 searches"]
