"""Embedders and rerankers, against sentence-transformers itself."""

import json

import pytest
import torch
from architectures import build
from small_models import encoder, word_tokenizer

import workbench as wb

st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
pytestmark = pytest.mark.filterwarnings("error:.*falling back")
TEXTS = ["the soup was cold", "thanks", "the ferry leaves at seven " * 9, "turn left at the library"]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def embedder(folder, kind="bert"):
    tokenizer = word_tokenizer()
    tokenizer.save_pretrained(folder / "base")
    build(kind, vocab_size=len(tokenizer)).save_pretrained(folder / "base")
    later = [modules.Pooling(32, MODES), modules.Dense(192, 20), modules.LayerNorm(20), modules.Normalize()]
    model = st.SentenceTransformer(
        modules=[modules.Transformer(str(folder / "base"), max_seq_length=12), *later], device="cpu"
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


def test_compare_follows_the_limit_and_the_modules_of_an_older_checkpoint(tmp_path):
    model, saved = embedder(tmp_path), tmp_path / "saved"
    flags = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    (saved / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{flag}": True for flag in flags[::-1]}))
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


def test_a_module_that_is_not_followed_is_named(tmp_path):
    model = embedder(tmp_path).append(modules.Dense(20, 20, activation_function=torch.nn.Softplus()))
    subject = wb.load(model)
    assert subject.sentences.pooling is None and "Dense with Softplus is not followed" in subject.notes[0]


@pytest.mark.parametrize("convert", [wb.bettertransformer.convert, wb.jagged.substitute])
@pytest.mark.parametrize("kind", ["bert", "electra"])
def test_a_converted_object_encodes(convert, kind, tmp_path):
    model = embedder(tmp_path, kind)
    fast = convert(model)
    assert type(fast) is type(model) and wb.jagged.describe(fast) and not wb.jagged.describe(model)
    torch.testing.assert_close(fast.encode(TEXTS), model.encode(TEXTS))
    assert not wb.jagged.describe(wb.jagged.revert(fast))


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
