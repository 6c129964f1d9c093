"""Each family from raw inputs, against the call that its user would make; and misreadings that the check must catch."""

import json
import sys
import warnings
from dataclasses import replace

import pytest
import torch
import transformers as T
from small_models import encoder, features, generator, shaken, whisper, word_tokenizer

import workbench as wb
from workbench.measure import reference_pipeline
from workbench.models.generation import decoding_for
from workbench.models.generation.whisper_tokens import WhisperTokens

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
FRENCH = [[1, 50265], [2, 50359], [3, 50363]]
TABLES = ("lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id")


def check(subject, generate=None):
    return reference_pipeline.check(subject, decoding_for(subject, generate))


def text_model(head, **changes):
    tokenizer = word_tokenizer()
    return wb.load(encoder("bert", head, vocab_size=len(tokenizer), **changes), tokenizer)


def chat_model(template):
    model, tokenizer = generator("gpt2"), word_tokenizer()
    tokenizer.chat_template, tokenizer.model_input_names = template, ["input_ids", "attention_mask"]
    return wb.load(model, tokenizer)


def image_model(kind):
    model = kind(T.ViTConfig(image_size=16, patch_size=8, **SMALL))
    return wb.load(shaken(model), T.ViTImageProcessorPil(size={"height": 16, "width": 16}))


def audio_model(kind):
    convolutions = {"conv_dim": [8, 8], "conv_stride": [10, 10], "conv_kernel": [10, 10]}
    model = kind(T.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **convolutions, **SMALL))
    return wb.load(shaken(model), T.Wav2Vec2FeatureExtractor())


FAMILIES = {
    "classifier": lambda: text_model("SequenceClassification", num_labels=3),
    "several labels": lambda: text_model("SequenceClassification", problem_type="multi_label_classification"),
    "reranker": lambda: text_model("SequenceClassification", num_labels=1),
    "tagger": lambda: text_model("TokenClassification"),
    "fill-mask": lambda: text_model("MaskedLM"),
    "encoder": lambda: text_model(""),
    "generator": lambda: chat_model(None),
    "chat": lambda: chat_model(
        "{% for m in messages %}< {{ m.content }} >{% endfor %}{{ '$' * add_generation_prompt }}"
    ),
    "image classifier": lambda: image_model(T.ViTForImageClassification),
    "image encoder": lambda: image_model(T.ViTModel),
    "audio classifier": lambda: audio_model(T.Wav2Vec2ForSequenceClassification),
    "CTC": lambda: audio_model(T.Wav2Vec2ForCTC),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_pipeline_agrees_and_would_show_other_inputs(family, monkeypatch):
    subject, ours = FAMILIES[family](), reference_pipeline._our_batches
    assert check(subject).call == "pipeline()"
    monkeypatch.setattr(
        reference_pipeline, "_our_batches", lambda *given: [{k: v + 1 for k, v in ours(*given)[0].items()}]
    )
    with pytest.raises(wb.WorkbenchError, match="it feeds the model other"):
        check(subject)


def test_a_wrong_label_shows(monkeypatch):
    monkeypatch.setattr("workbench.tasks.definitions._classes", lambda _, o: o["logits"].values.argmin(1, keepdim=True))
    with pytest.raises(wb.WorkbenchError, match="its label is"):
        check(FAMILIES["classifier"]())


def test_a_check_that_raises_leaves_no_verdict_and_no_file(monkeypatch, tmp_path):
    subject = FAMILIES["classifier"]()
    monkeypatch.setattr(T.TextClassificationPipeline, "postprocess", lambda *_, **__: 1 / 0)
    for use in (lambda: wb.compare(subject, [], ["thanks"]), lambda: wb.onnx.export(subject, tmp_path / "model.onnx")):
        with pytest.raises(wb.WorkbenchError, match=r"check against pipeline\(\) failed \(ZeroDivisionError"):
            use()
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    st, folder = pytest.importorskip("sentence_transformers"), tmp_path_factory.mktemp("embedder")
    subject = text_model("")
    subject.model.save_pretrained(folder / "base")
    subject.tokenizer.save_pretrained(folder / "base")
    model = st.SentenceTransformer(str(folder / "base"), truncate_dim=8, device="cpu")
    model.save(str(folder / "saved"), create_model_card=False)
    return model, folder / "saved"


@pytest.mark.parametrize(
    ("misread", "message"),
    [
        (
            lambda read: replace(read, pooling=replace(read.pooling, steps=())),
            "gives 8 values for an input, and we give 48",
        ),
        (lambda read: replace(read, pooling=replace(read.pooling, modes=("cls",))), "our values are off by"),
        (lambda read: replace(read, prompt="the "), "input_ids have the shape"),
        (lambda read: replace(read, longest=20), r"and ours \(1, 20\)"),
    ],
)
@pytest.mark.slow
def test_a_misread_embedder_is_not_exported(embedder, misread, message, tmp_path):
    subject = wb.load(embedder[1], device="cpu")
    with pytest.raises(wb.WorkbenchError, match=f"SentenceTransformer.encode.*{message}"):
        wb.onnx.export(replace(subject, sentences=misread(subject.sentences)), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_is_refused_too_and_the_advice_works(embedder, tmp_path):
    class Doubling(type(embedder[0])):
        def encode(self, *arguments, **options):
            return 2 * super().encode(*arguments, **options)

    model = Doubling(str(embedder[1]), device="cpu")
    with pytest.raises(wb.WorkbenchError, match=r"not be those of SentenceTransformer\.encode"):
        wb.compare(model, [], ["thanks"])
    with pytest.raises(wb.WorkbenchError, match=r"save wb\.load\(model\)\.model with save_pretrained"):
        wb.onnx.export(model, tmp_path / "model.onnx")
    wb.load(model).model.save_pretrained(tmp_path)
    assert wb.onnx.export(tmp_path, tmp_path / "model.onnx").exists()


@pytest.mark.slow
def test_sentence_transformers_need_not_be_installed(embedder, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.warns(UserWarning, match="Install sentence-transformers"):
        wb.onnx.export(embedder[1], tmp_path / "model.onnx")
    assert "Install sentence-transformers" in " ".join(wb.compare(embedder[1], [], ["thanks"]).notes)


@pytest.mark.slow
def test_changed_weights_and_a_users_own_tokenizer_are_no_misreading(embedder):
    tokenizer = word_tokenizer()
    tokenizer.model_max_length = 10
    subject, state = wb.load(embedder[1], tokenizer, device="cpu"), torch.get_rng_state()
    assert not check(replace(subject, model=encoder(vocab_size=len(tokenizer), num_hidden_layers=1))).notes
    torch.set_rng_state(state)
    assert not check(subject).notes and torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_a_conversion_that_changes_what_encode_gives_is_refused(embedder, monkeypatch):
    def cut_short(model):
        converted = wb.jagged.revert(model)
        converted.max_seq_length = 3
        return converted

    monkeypatch.setattr("workbench.jagged.JAGGED.apply", cut_short)
    with pytest.raises(wb.WorkbenchError, match=r"differs from the original in SentenceTransformer\.encode"):
        wb.jagged.substitute(embedder[0])


@pytest.mark.parametrize("forced", [None, [[1, None], [2, 45]], [[1, 44], [2, 46], [3, 47]]], ids=str)
@pytest.mark.slow
def test_whisper_starts_as_its_own_generate_does(forced, tmp_path):
    model = whisper()
    model.generation_config.forced_decoder_ids, audio = forced, features(model)
    runner = wb.onnx.load(wb.onnx.export(model, tmp_path / "model.onnx"), "cpu")
    for settings in (
        {},
        {"return_timestamps": True},
        {"language": "fr", "temperature": 0.0},
        {"language": ["fr", "de", "en"] * 2, "task": "translate"},
        {"prompt_ids": torch.tensor([39, 5, 6])},
        *([{"task": "translate"}] if not forced or forced[0][1] is None else []),
    ):
        settings |= {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
        want = model.generate(audio, **settings, force_unique_generate_call=True)["sequences"]
        with warnings.catch_warnings(action="ignore"):  # that a window's speech may go on
            assert runner.generate(audio, **settings).sequences.tolist() == want.tolist(), settings
    with pytest.raises(ValueError, match=r"out of scope.*temperature=0"):
        runner.generate(audio, temperature=(0.0, 0.2))


def test_a_misread_whisper_prompt_is_not_exported_and_the_advice_works(monkeypatch, tmp_path):
    model = whisper()
    model.generation_config.forced_decoder_ids = [[1, 44], [2, 46]]
    monkeypatch.setattr(WhisperTokens, "forcing", lambda self, *_: replace(self, default=[41, 42, 45, 47]))
    with pytest.raises(wb.WorkbenchError, match=r"its tokens start \[41, 44, 46, 47.*Give language and task"):
        wb.onnx.export(model, tmp_path / "model.onnx")
    assert wb.onnx.export(model, tmp_path / "model.onnx", generate={"language": "de", "task": "translate"})


def test_a_whisper_that_conditions_on_earlier_windows_is_refused_and_the_advice_works(tmp_path):
    model = whisper()
    model.generation_config.condition_on_prev_tokens = True
    with pytest.raises(wb.WorkbenchError, match="sets condition_on_prev_tokens"):
        wb.onnx.export(model, tmp_path / "model.onnx")
    assert check(wb.load(model), {"condition_on_prev_tokens": False}).call == "Whisper's own generate()"


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "door"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "SentenceTransformer.encode()"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "CrossEncoder.predict()"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "pipeline()"),
        ("openai/whisper-tiny", "Whisper's own generate()"),
    ],
)
def test_real_checkpoints_agree_and_leave_nothing_to_note(name, door):
    subject = wb.load(name, device="cpu")
    assert (check(subject).call, subject.notes) == (door, ())


@pytest.fixture(scope="module")
def fine_tune():
    """Small random weights, with OpenAI's vocabulary and settings."""
    sizes = {
        name: value for name, value in vars(whisper().config).items() if name.endswith(("layers", "heads", "_dim"))
    }
    config = T.WhisperConfig.from_pretrained("openai/whisper-tiny", d_model=8, max_source_positions=50, **sizes)
    model = T.WhisperForConditionalGeneration(config).eval()
    model.generation_config = T.GenerationConfig.from_pretrained("openai/whisper-tiny")
    return model


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:.*no tokenizer files")
@pytest.mark.parametrize("dropped", [None, TABLES, ["forced_decoder_ids"]], ids=["no file", "no tables", "no ids"])
def test_whisper_in_an_older_layout(fine_tune, dropped, tmp_path):
    fine_tune.save_pretrained(tmp_path)
    for name, gone in (("config.json", ()), ("generation_config.json", dropped or ())):
        settings = json.loads((tmp_path / name).read_text()) | {"forced_decoder_ids": FRENCH}
        (tmp_path / name).write_text(json.dumps({key: value for key, value in settings.items() if key not in gone}))
    if dropped is None:
        (tmp_path / "generation_config.json").unlink()
    runner = wb.onnx.load(wb.onnx.export(tmp_path, tmp_path / "model.onnx", generate={"max_new_tokens": 2}), "cpu")
    audio = features(fine_tune, 1)
    assert runner.generate(audio)[0, :4].tolist() == [50258, 50265, 50359, 50363]
    assert runner.generate(audio, language="de", task="translate")[0, :4].tolist() == [50258, 50261, 50358, 50363]


@pytest.mark.hub
def test_whisper_without_its_tokenizer_says_how_to_give_one(fine_tune, tmp_path):
    fine_tune.save_pretrained(tmp_path)
    T.WhisperFeatureExtractor(chunk_length=1).save_pretrained(tmp_path)
    path, settings = tmp_path / "model.onnx", {"max_new_tokens": 2, "ban_pattern": r"\d"}
    with pytest.warns(UserWarning, match=r"no tokenizer files.*wb\.load\(model, processor="):
        wb.onnx.export(tmp_path, path)
    assert not path.with_suffix(".tokens.json").exists()
    with pytest.raises(ValueError, match="needs a tokenizer"):
        wb.compare(tmp_path, [], generate=settings)
    subject = wb.load(tmp_path, processor=T.AutoProcessor.from_pretrained("openai/whisper-tiny"))
    assert len(decoding_for(subject, settings).settings["suppress_tokens"]) > 500 and not subject.notes
