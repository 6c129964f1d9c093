import numpy as np
import pytest
import soundfile
import torch
import transformers
from small_models import encoder, ragged, whisper

import workbench as wb
from workbench.models.inputs import padding_share, prepare, sorted_by_length

TEXTS = ['Café, "hot"', "two; three"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.txt", 'Café, "hot"\ntwo; three\n'),
        ("windows.txt", '\ufeffCafé, "hot"\r\n\r\n two; three \r\n'),
        ("commas.csv", 'id,text\n1,"Café, ""hot"""\n2,two; three\n'),
        ("semicolons.csv", '\ufeffid;text\r\n1;"Café, ""hot"""\r\n;\r\n2;"two; three"\r\n'),
        ("tabs.tsv", 'id\ttext\n1\tCafé, "hot"\n2\ttwo; three\n'),
        ("rows.jsonl", '{"id": 1, "text": "Caf\\u00e9, \\"hot\\""}\n\n{"id": 2, "text": "two; three"}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert wb.read_inputs(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("two.csv", b"query,passage\nwho,me\n", "It has: query, passage"),
        ("unquoted.csv", b"text\none, two\n", "line 2 has a cell"),
        ("title.csv", b"My survey,\nid,text\n1,one\n", "no title"),
        ("quotes.tsv", b'id\ttext\n1\t"one\n2\ttwo"\n', "spans whole rows"),
        ("latin.txt", "café".encode("latin-1"), "Save it as UTF-8"),
        ("wide.txt", "cafe".encode("utf-16-le"), "Save it as UTF-8"),
        ("cut.jsonl", b'{"text": "a"}\n{"text', "line 2 is not JSON"),
        ("gap.jsonl", b'{"text": "a"}\n{"text": null}', "line 2 has no text"),
        ("empty.txt", b"\n\n", "no inputs"),
    ],
)
def test_files_that_need_mending(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        wb.read_inputs(tmp_path / name)


def test_pairs_from_chosen_columns(tmp_path):
    (tmp_path / "two.csv").write_text("query,passage\nwho,me\n")
    assert wb.read_inputs(tmp_path / "two.csv", text="passage", pair="query") == [("me", "who")]


def test_long_stereo_audio_is_resampled_and_split(tmp_path):
    def tone(rate):
        return 0.3 * np.sin(2 * np.pi * 440 * np.arange(31 * rate) / rate)

    soundfile.write(tmp_path / "long.wav", np.stack([2 * tone(44100), 0 * tone(44100)], axis=1), 44100, "FLOAT")
    processor = type("Processor", (), {"feature_extractor": transformers.WhisperFeatureExtractor()})
    subject = wb.load(whisper(), processor)
    from_file, from_array = (prepare(subject, inputs, 8, None) for inputs in (tmp_path, [tone(16000)]))
    assert from_file.labels == ["long.wav from 0 s", "long.wav from 30 s"]
    assert "split" in from_file.notes[0]
    assert (from_file.batches[0]["input_features"] - from_array.batches[0]["input_features"]).abs().mean() < 1e-3


def test_a_missing_pad_token_is_supplied_without_touching_the_tokenizer(bert_folder):
    subject = wb.load(bert_folder)
    subject.tokenizer.pad_token = None
    assert "no pad token" in prepare(subject, ["thanks", "the soup was cold"], 2, None).notes[0]
    assert subject.tokenizer.pad_token is None


def test_sorting_keeps_every_token():
    model = encoder()
    batches = prepare(wb.load(model), ragged(model, (2, 9, 8, 1)), 2, None).batches
    ordered = sorted_by_length(batches)
    assert [batch["attention_mask"].sum(1).tolist() for batch in ordered] == [[9, 8], [2, 1]]
    assert torch.equal(ordered[0]["input_ids"][0], batches[0]["input_ids"][1])
    assert padding_share(ordered) == pytest.approx(2 / 22)
