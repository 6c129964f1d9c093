"""A bundle in a process that cannot import torch, transformers or workbench, against the model's own pipeline."""

import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
import transformers
from architectures import longrope
from folders import run, saved
from small_models import encoder, generator, shaken, word_tokenizer
from small_speech import own_generate, save_whisper, sound
from small_tokenizers import roberta

import workbench as wb
from workbench.cli import main
from workbench.data.samples import FOLDER, pictures
from workbench.errors import BadArgument, Unsupported

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The checkpoint's max_length")]
TEXTS = ["The soup was cold.", '-thanks "Café" </script>', "the ferry leaves at seven " * 30]
PAIRS = [("the soup", "The soup was cold."), ("a | b", "thanks"), ("the ferry", TEXTS[2])]


def approx(values):
    return pytest.approx(values, abs=1e-4)


def test_an_embedder(tmp_path):
    from sentence_transformers import SentenceTransformer

    options = {
        "prompts": {"query": "query: ", "document": "the soup: "},
        "default_prompt_name": "query",
        "truncate_dim": 20,
    }
    model = SentenceTransformer(saved(tmp_path / "bert"), device="cpu", **options)
    model.max_seq_length = 24
    with pytest.warns(UserWarning, match="the prompts query, document"):
        lines = run(wb.onnx.bundle(model, tmp_path / "out"), *TEXTS)
    (document,) = run(tmp_path / "out", "--prompt-name", "document", TEXTS[1])
    assert document["embedding"] == approx(model.encode_document(TEXTS[1]).tolist())
    assert "query, document" in run(tmp_path / "out", "--prompt-name", "doc", "a", code=2)[0]["error"]
    assert [line["embedding"] for line in lines] == list(map(approx, model.encode(TEXTS).tolist()))
    assert [(line["input"], line.get("truncated_to")) for line in lines] == [*zip(TEXTS, [None, None, 24], strict=True)]


def test_a_reranker(tmp_path):
    from sentence_transformers import CrossEncoder

    model = saved(tmp_path / "bert", "SequenceClassification", num_labels=1)
    CrossEncoder(model, device="cpu").save(model)
    arguments = [" | ".join(PAIRS[0]), json.dumps(PAIRS[1]), " | ".join(PAIRS[2]), "one text"]
    *lines, last = run(wb.onnx.bundle(model, tmp_path / "out"), *arguments, code=2)
    assert [line["score"] for line in lines] == approx(CrossEncoder(model, device="cpu").predict(PAIRS).tolist())
    assert "takes a pair" in last["error"]


@pytest.mark.filterwarnings("ignore:run.py prints this regression's own value")
@pytest.mark.parametrize("problem", [None, "regression"])
def test_one_label_for_one_text_from_a_model_in_memory(tmp_path, problem):
    tokenizer = word_tokenizer()
    tokenizer.split_special_tokens = True
    model = encoder("bert", "SequenceClassification", vocab_size=len(tokenizer), num_labels=1, problem_type=problem)
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
    lines = run(wb.onnx.bundle(wb.load(model, tokenizer), tmp_path / "out"), "the [SEP] soup", " | ".join(PAIRS[0]))
    expected = pipeline(["the [SEP] soup", dict(zip(("text", "text_pair"), PAIRS[0], strict=True))])
    assert [line["score"] for line in lines] == approx([each["score"] for each in expected])
    assert [line["read_as"] for line in lines] == ["one text", "a pair"]


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_classifier_from_the_command_line(tmp_path, problem, capsys):
    names = dict(enumerate(["né", "'''\"", "c"]))
    model = saved(
        tmp_path / "bert", "SequenceClassification", id2label=names, problem_type=problem, function_to_apply="none"
    )
    assert main(["export", model, f"{tmp_path / 'out.v1'}/"]) == 0 and "run.py" in capsys.readouterr().out
    example = json.loads((tmp_path / "out.v1" / "example.json").read_text())
    texts = [*example["arguments"], *TEXTS]
    lines = run(tmp_path / "out.v1", *texts, json.dumps(PAIRS[0]))
    pipeline = transformers.pipeline("text-classification", model, device="cpu", top_k=None, truncation=True)
    expected = pipeline([*texts, dict(zip(("text", "text_pair"), PAIRS[0], strict=True))])
    assert [line["scores"] for line in lines] == [approx({x["label"]: x["score"] for x in xs}) for xs in expected]
    assert [line["label"] for line in lines] == [xs[0]["label"] for xs in expected] and lines[0] == example["output"]


@pytest.mark.parametrize("place", ["I-LOC", "S-LOC"])
def test_entities_masks_and_answers(tmp_path, place):
    tags = dict(enumerate(["O", "B-PER", "I-PER", place]))
    model, text = saved(tmp_path / "a", "TokenClassification", id2label=tags), "the ferry leaves at seven, so thanks"
    expected = transformers.pipeline("ner", model, device="cpu", aggregation_strategy="simple")(text)
    found = run(wb.onnx.bundle(model, tmp_path / "out"), text)[0]["entities"]
    assert expected and [(x["label"], x["text"], x["score"]) for x in found] == [
        (x["entity_group"], text[x["start"] : x["end"]], approx(x["score"])) for x in expected
    ]

    model = saved(tmp_path / "b", "MaskedLM")
    expected = transformers.pipeline("fill-mask", model, device="cpu")("the [MASK] was cold")
    (found,) = run(wb.onnx.bundle(model, tmp_path / "out"), "the [MASK] was cold")[0]["masks"]
    assert found == [{"token": x["token_str"], "score": approx(x["score"])} for x in expected]
    assert "lies past" in run(tmp_path / "out", f"[MASK] {TEXTS[2]} [MASK]", code=2)[0]["error"]

    subject, words = wb.load(saved(tmp_path / "c", "QuestionAnswering"), device="cpu"), text.replace(",", "").split()
    outputs = subject.model(**subject.tokenizer("thanks", " ".join(words), return_tensors="pt"))
    starts, ends = outputs.start_logits[0, 3:-1], outputs.end_logits[0, 3:-1]
    _, first, last = max((starts[a] + ends[b], a, b) for b in range(len(words)) for a in range(b + 1))
    found = run(wb.onnx.bundle(subject, tmp_path / "out"), f"thanks | {' '.join(words)}")[0]
    assert found["answer"] == " ".join(words[first : last + 1])


def scripted(folder, logits):
    """The bundle's `answer`, with outputs that follow from each token's id, and the windows that it reads."""
    script, seen = runpy.run_path(str(folder / "run.py")), []

    def on_tokens(output, rows, types):
        seen.extend(rows)
        return [logits(np.array(ids)) for ids in rows]

    script["MODEL"].load().backend.on_tokens = on_tokens
    return script["answer"], seen


def test_a_long_page_is_read_in_windows_and_spans_are_whole_words(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "who", "ada", "##line", "東", "京"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}, model_max_length=16)
    tags = dict(enumerate(["O", "B-PER"]))

    def shipped(head):
        model = encoder("bert", head, vocab_size=len(words), id2label=tags)
        return wb.onnx.bundle(wb.load(model, tokenizer), tmp_path / head)

    tagger = shipped("TokenClassification")
    answer, seen = scripted(tagger, lambda ids: np.eye(2)[np.isin(ids, [7, 8, 10]) * 1])
    for count in range(40):
        found = answer(f"{'the ' * count}Adaline the 東京")["entities"]
        assert [(x["text"], x["start"]) for x in found] == [("Adaline", 4 * count), ("京", 4 * count + 13)]
    assert max(map(len, seen)) == 16 and {(ids[0], ids[-1]) for ids in seen} == {(2, 3)}

    answer, _ = scripted(tagger, lambda ids: np.eye(2)[(ids == 7) & (np.arange(len(ids)) < 13) * 1])
    for count in range(40):  # this model sees no name in the last places of a window, which begin the next
        assert [x["start"] for x in answer(f"{'the ' * count}Ada {'the ' * 20}")["entities"]] == [4 * count]

    reader = shipped("QuestionAnswering")
    answer, seen = scripted(reader, lambda ids: np.outer(ids == 8, [9.0, 9.0]))
    for count in range(40):
        assert answer(f"who | {'the ' * count}Adaline {'the ' * 9}")["answer"] == "Adaline"
    assert max(map(len, seen)) == 16 and {tuple(ids[:3]) for ids in seen} == {(2, 6, 3)}
    with pytest.raises(ValueError, match="question leaves too few"):
        answer(f"{'who ' * 14}| the the")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_stay_on_the_cores_that_the_process_was_given(tmp_path):
    folder = wb.onnx.bundle(saved(tmp_path / "bert", "SequenceClassification"), tmp_path / "out")
    code = f"""
import os, runpy
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
runpy.run_path({str(folder / "run.py")!r})["answers"](["thanks", "the soup"])
print(len({{core for thread in os.listdir("/proc/self/task") for core in os.sched_getaffinity(int(thread))}}))
"""
    unset = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert subprocess.check_output([sys.executable, "-c", code], env=unset).strip() == b"1"


def marian_tokenizer(folder):
    """As in the OPUS models, each language has its own pieces, and both share one numbering."""
    import sentencepiece

    pieces, lines = (
        ["<pad>", "<unk>", "</s>", ">>fra<<"],
        (FOLDER / "texts.txt").read_text(encoding="utf-8").split("\n"),
    )
    for name, texts in {"source": lines, "target": [f"é{line[::-1]}" for line in lines]}.items():
        with (folder / name).open("wb") as file:
            options = {"vocab_size": 150, "minloglevel": 2, "num_threads": 1}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=file, **options)
        pieces += sentencepiece.SentencePieceProcessor(str(folder / name)).id_to_piece(list(range(3, 150)))
    (folder / "vocab").write_text(json.dumps({piece: i for i, piece in enumerate(dict.fromkeys(pieces))}))
    return transformers.MarianTokenizer(*(str(folder / name) for name in ("source", "target", "vocab")))


@pytest.mark.filterwarnings("ignore:run.py puts each text in the chat template", "ignore:Marian's tokenizer")
@pytest.mark.parametrize(
    ("kind", "content"), [("bart", ""), ("marian", ""), ("llama", "m.content"), ("llama", "m.content | trim")]
)
def test_translators_and_a_chat_model(tmp_path, kind, content):
    tokenizer = marian_tokenizer(tmp_path) if kind == "marian" else roberta(clean_up_tokenization_spaces=True)
    model, texts = generator(kind), [*TEXTS[:2], ">>fra<<  Thanks , \uff46erry ", TEXTS[2]]
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    torch.nn.init.normal_(model.get_output_embeddings().weight, std=0.3)
    if kind == "llama":
        tokenizer.chat_template = (
            "<s>{% for m in messages %}{{ m.role }}: {{ " + content + " }}</s>{% endfor %}assistant:"
        )
    settings = {"num_beams": 3, "max_new_tokens": 9, "num_return_sequences": 2}

    def generate(text):
        if kind == "llama":
            batch = tokenizer.apply_chat_template([{"role": "user", "content": text}], return_tensors="pt")
        else:
            batch = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**batch, **settings)[:, batch["input_ids"].shape[1] * (kind == "llama") :]
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    *lines, long = run(wb.onnx.bundle(wb.load(model, tokenizer), tmp_path / "out", generate=settings), *texts)
    assert [[line["text"], line["others"][0]["text"]] for line in lines] == list(map(generate, texts[:3]))
    assert lines[0]["text"]
    assert long["truncated_to"] == (71 if kind == "llama" else 80)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    (line,) = run(tmp_path / "out", "--max-new-tokens=3", json.dumps(messages), code=2 * (kind != "llama"))
    if kind == "llama":
        batch = tokenizer.apply_chat_template(messages, return_tensors="pt")
        tokens = model.generate(**batch, **settings | {"max_new_tokens": 3})[0, batch["input_ids"].shape[1] :]
        assert line["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
    else:
        assert "not a list of messages" in line["error"]


@pytest.mark.filterwarnings("ignore:The file takes 25 tokens")
def test_a_prompt_is_cut_to_what_the_file_takes(tmp_path):
    model, tokenizer = generator("phi3", **longrope(25), partial_rotary_factor=0.75), word_tokenizer()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    folder = wb.onnx.bundle(wb.load(model, tokenizer), tmp_path / "out", generate={"max_new_tokens": 5})
    assert run(folder, TEXTS[2])[0]["truncated_to"] == 20


def test_a_translator_is_given_its_language_by_code(tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.NllbTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    model = generator("m2m_100")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    subject, batch = wb.load(model, tokenizer), tokenizer("abc", return_tensors="pt")
    runner = wb.onnx.load(wb.onnx.export(subject, tmp_path / "a.onnx", generate={"language": "deu_Latn"}), "cpu")
    expected = model.generate(**batch, forced_bos_token_id=tokenizer.convert_tokens_to_ids("deu_Latn"))
    assert runner.generate(**batch).tolist() == expected.tolist()
    with pytest.raises(BadArgument, match=r"no language 'German'\. Its codes look like"):
        wb.onnx.bundle(subject, tmp_path / "out", generate={"language": "German"})
    with pytest.warns(UserWarning, match="No language to translate into"):
        wb.onnx.bundle(subject, tmp_path / "out")


def test_whisper(tmp_path):
    subject, wave = wb.load(save_whisper(tmp_path / "whisper"), device="cpu"), sound(3.3)
    folder = wb.onnx.bundle(subject, tmp_path / "out", generate={"max_new_tokens": 12})
    soundfile.write(file := tmp_path / "a.wav", wave, 16000, "FLOAT")
    for options, settings in [
        ([], {}),
        (["--language", "fr", "--prompt", "ada"], {"language": "fr", "prompt": "ada"}),
        (["--language", "French"], {"language": "fr"}),
    ]:
        line, missing = run(folder, file, "no.wav", *options, code=2)
        found = line["text"], [tuple(segment.values()) for segment in line["segments"]]
        assert found == own_generate(subject, wave, max_new_tokens=12, **settings) and "not a file" in missing["error"]
        assert line["language"] in ([settings["language"]] if settings else ["en", "fr"])
    subtitles = subprocess.check_output([sys.executable, folder / "run.py", file, "--vtt", "--language=fr"], text=True)
    assert subtitles.startswith("WEBVTT\n\n1\n00:00:0") and subtitles.count(" --> ") == len(line["segments"]) > 0


@pytest.mark.parametrize("head", ["ForImageClassification", "Model"])
def test_an_image_classifier_and_an_embedder(tmp_path, head):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "image_size": 32, "num_labels": 7}
    model = shaken(getattr(transformers, f"ViT{head}")(transformers.ViTConfig(num_hidden_layers=1, **sizes)))
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    pictures()[3].resize((90, 61)).save(file := tmp_path / "a.png")
    line, missing = run(wb.onnx.bundle(wb.load(model, processor), tmp_path / "out"), file, "no.png", code=2)
    task = "image-feature-extraction" if head == "Model" else "image-classification"
    pipeline = transformers.pipeline(task, model, image_processor=processor, device="cpu")
    if head == "Model":
        assert line["embedding"] == approx(pipeline(str(file), pool=True)[0])
    else:
        expected = {each["label"]: approx(each["score"]) for each in pipeline(str(file))}
        assert line["scores"] == expected and line["label"] == next(iter(expected))
    assert "is not a file" in missing["error"]


def test_it_is_written_whole_or_not_at_all(bert_folder, tmp_path, tmp_path_factory, monkeypatch):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    (wb.onnx.bundle(bert_folder, tmp_path / "out") / "mine.txt").write_text("kept")
    before = contents()
    (script := tmp_path_factory.mktemp("script") / "run.py").write_text("raise OSError('no room')")
    monkeypatch.setattr("workbench.shipping.folder.SCRIPT", script)
    for name in ("out", "new"):
        with pytest.raises(Unsupported, match=r"run\.py fails\. OSError: no room"):
            wb.onnx.bundle(bert_folder, tmp_path / name, max_length=9)
    assert contents() == before and [entry.name for entry in tmp_path.iterdir()] == ["out"]
    with pytest.raises(BadArgument, match="holds other files"):
        wb.onnx.bundle(bert_folder, tmp_path)


def test_what_cannot_be_shipped_is_refused(bert_folder, tmp_path, capsys):
    class Shouting(transformers.BertTokenizer):
        def __call__(self, texts, **options):
            return super().__call__([f"{text} !" for text in texts], **options)

    viewer = transformers.ViTModel(transformers.ViTConfig(hidden_size=12, num_hidden_layers=1))
    sounds = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(hidden_size=48, num_hidden_layers=1))
    in_bgr = transformers.MobileViTImageProcessorPil()
    for model, message in [
        (wb.load(bert_folder, Shouting.from_pretrained(bert_folder)), "does more than its tokenizer.json"),
        (wb.load(bert_folder, transformers.ByT5Tokenizer()), "has no tokenizer.json"),
        (encoder(), "no tokenizer to ship"),
        (viewer, "no image processor to ship"),
        (wb.load(viewer, in_bgr), "does more than resize, crop and normalize"),
        (sounds, "call the model with what its processor gives"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.onnx.bundle(model, tmp_path / "out")
    assert main(["export", bert_folder, str(tmp_path / "out"), "--waveform"]) == 2
    assert "--waveform is for an .onnx file" in capsys.readouterr().err and not any(tmp_path.iterdir())
