import itertools

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from architectures import build, reading_words, speech_model
from PIL import Image
from small_models import encoder, ragged, whisper

import workbench as wb
from workbench.data.batches import padding_share, sorted_by_length
from workbench.data.calibration import own_calibration
from workbench.data.inputs import across_lengths, prepare
from workbench.data.readers import Inputs
from workbench.runtime.audio import read_audio
from workbench.runtime.images import read_image


def test_long_stereo_audio_is_resampled_and_split(tmp_path):
    def tone(rate):
        return 0.3 * np.sin(2 * np.pi * 440 * np.arange(31 * rate) / rate)

    soundfile.write(tmp_path / "long.wav", np.stack([2 * tone(44100), 0 * tone(44100)], axis=1), 44100, "FLOAT")
    processor = type("Processor", (), {"feature_extractor": transformers.WhisperFeatureExtractor()})
    subject = wb.load(whisper(), processor)
    from_file, from_array = (prepare(subject, inputs, 8, None) for inputs in (tmp_path, [tone(16000)]))
    assert from_file.display_names == ["long.wav from 0 s", "long.wav from 30 s"]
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
    ordered = sorted_by_length(batches, 2)
    assert [batch["attention_mask"].sum(1).tolist() for batch in ordered] == [[9, 8], [2, 1]]
    assert torch.equal(ordered[0]["input_ids"][0], batches[0]["input_ids"][1])
    assert padding_share(ordered) == pytest.approx(2 / 22)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "LA", "CMYK", "I;16", "I", "F", "1"])
def test_images_of_any_mode(mode, tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (6, 4))
    image = (
        Image.fromarray(stripes.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(stripes).convert(mode)
    )
    image.save(tmp_path / "a.tiff")
    assert np.array_equal(read_image(tmp_path / "a.tiff", "a"), np.dstack([stripes] * 3))


@pytest.mark.parametrize(("kind", "white"), [("float32", 1), ("float32", 255), ("int32", 65535), ("int32", 10**6)])
def test_deep_greys_are_not_clipped(kind, white):
    ramp = np.arange(256)[None]
    assert np.array_equal(read_image(Image.fromarray((ramp * white / 255).astype(kind)), "a").convert("L"), ramp)


def test_a_folder_of_images_and_what_is_not_one(tmp_path):
    upright = Image.linear_gradient("L").resize((20, 30))
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone held upright saves it
    upright.save(tmp_path / "a.png")
    upright.rotate(90, expand=True).save(tmp_path / "b.png", exif=exif)
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    subject = wb.load(build("vit", "ImageClassification"), processor)
    first, second = prepare(subject, tmp_path, 8, None).batches[0]["pixel_values"]
    assert torch.equal(first, second)
    distinct = [tmp_path / "a.png", upright.rotate(180), np.asarray(upright) // 2]
    report = wb.compare(subject, ["bettertransformer", "jagged"], distinct)
    assert report["bettertransformer"].parity.agreement.text == "same label on 3 of 3 inputs"
    assert report["jagged"].status == "match" and "any gain is from the kernels" in report["jagged"].ran

    (tmp_path / "c.png").write_text("not a picture")
    for bad, cause in {tmp_path / "c.png": "c.png is not an image", "a cat": "not a file"}.items():
        with pytest.raises(ValueError, match=cause):
            wb.compare(subject, inputs=[bad])


def test_a_sampled_image_is_called_by_its_place_among_all():
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    subject = wb.load(build("vit", "ImageClassification"), processor)
    images = [np.zeros((side, side), np.uint8) for side in (8, 8, 20)]
    assert prepare(subject, images, 8, most=1).display_names == ["image 3"]


@pytest.mark.slow
def test_ragged_clips_for_a_speech_encoder():
    subject = wb.load(build("hubert", "CTC"), transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True))
    clips = [np.random.default_rng(0).standard_normal(n, np.float32) for n in (6400, 3200, 5)]
    for result in wb.compare(subject, ["bettertransformer", "jagged"], clips).results[1:]:
        assert result.status == "match", result.reason
        assert result.parity.agreement.text == "same letter on 35 of 35 frames"


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 8000, 1, "ULAW"),
        ("a.WAV", 96000, 6, "PCM_24"),
        ("a.flac", 22050, 2, None),
        ("a.mp3", 44100, 2, None),
        ("a.ogg", 48000, 1, "OPUS"),
        ("a.aiff", 11025, 1, None),
    ],
)
def test_audio_of_any_rate_channels_and_format(name, rate, channels, subtype, tmp_path):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(tmp_path / name, np.tile(tone[:, None], channels), rate, subtype)
    wave = read_audio(*wb.read_inputs(tmp_path), 16000)
    assert len(wave) == 16000 and np.abs(np.fft.rfft(wave)).argmax() == 440
    assert wave.std() == pytest.approx(tone.std(), rel=0.05)


@pytest.mark.parametrize(("name", "codec"), [("memo.m4a", "aac"), ("call.webm", "libopus")])
def test_audio_as_phones_and_browsers_record_it(name, codec, tmp_path):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(48000, dtype=np.float32) / 48000)
    with av.open(str(tmp_path / name), "w") as file:
        track, frame = file.add_stream(codec, 48000), av.AudioFrame.from_ndarray(np.stack([tone, tone]), "fltp")
        frame.rate = 48000
        file.mux([*track.encode(frame), *track.encode()])
    wave = read_audio(*wb.read_inputs(tmp_path), 16000)
    assert 0 <= len(wave) - 16000 < 800 and np.abs(np.fft.rfft(wave[:16000])).argmax() == 440  # a codec adds some
    assert wave.std() == pytest.approx(tone.std(), rel=0.05)
    (tmp_path / name).write_bytes(b"cut off")
    with pytest.raises(ValueError, match=f"Cannot read .*{name} as audio"):
        read_audio(tmp_path / name, 16000)


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.flac"])
def test_audio_read_in_blocks_has_no_seams(name, tmp_path, monkeypatch):
    soundfile.write(tmp_path / name, np.random.default_rng(0).normal(0, 0.1, (30_000, 2)), 44100)
    monkeypatch.setattr("workbench.runtime.audio.BLOCK", 5000)
    whole = soxr.resample(soundfile.read(tmp_path / name, dtype="float32")[0].mean(axis=1), 44100, 16000)
    np.testing.assert_allclose(read_audio(tmp_path / name, 16000), whole, atol=1e-6)


def test_a_sample_is_seeded_spans_the_lengths_and_has_the_longest():
    lengths = np.random.default_rng(1).integers(1, 500, 20_000).tolist()
    lengths[77] = 900
    sample = across_lengths(lengths, 200)
    assert sample == across_lengths(lengths, 200) == sorted(set(sample)) and len(sample) == 200 and 77 in sample
    assert np.abs(np.histogram([lengths[i] for i in sample], 5, (0, 500))[0] - 40).max() <= 4


@pytest.mark.slow
def test_many_texts_are_sampled_and_the_time_is_told_first(bert_folder, capsys):
    texts = ["the soup " * (1 + i % 9) for i in range(20_000)]
    texts[12_345] = "the soup " * 30

    def wrong_when_long(model):
        model.bert.embeddings.position_embeddings.weight[40:] = 0
        return model

    report = wb.compare(bert_folder, [wrong_when_long], Inputs(texts, ["0"] * len(texts)), batch_size=250, device="cpu")
    assert (report.inputs.count, report.inputs.given) == (1000, 20_000)
    assert "1,000 of 20,000 inputs were checked" in report.notes[0]
    assert "Checking 1,000 of 20,000 inputs will take" in capsys.readouterr().err
    assert "on input 12346" in report.results[1].reason and report.results[1].parity.heat_map.row == 12_345
    assert wb.compare(bert_folder, [], texts[:1100], batch_size=550, sample="all", device="cpu").inputs.count == 1100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"inputs": itertools.repeat("a")}, "2,000,000 inputs at most"),
        ({"inputs": ["a", "b" * 10_000_001]}, "Input 2 has 10,000,001 characters"),
        ({"sample": 0}, "sample must be"),
    ],
)
def test_past_a_limit(bert_folder, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        wb.compare(bert_folder, **arguments)


@pytest.mark.slow
def test_files_past_a_limit(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(2_100_000_000)
    soundfile.write(tmp_path / "a.wav", np.zeros(13 * 3600), 1)
    with pytest.raises(ValueError, match=r"2\.1 GB, and the limit is 2"):
        wb.read_inputs(tmp_path / "a.txt")
    with pytest.raises(ValueError, match="over 12 hours, which is the limit"):
        read_audio(tmp_path / "a.wav", 16000)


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


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.slow
def test_a_long_text_is_tokenized_only_as_far_as_it_is_kept(bert_folder, side, monkeypatch):
    subject, longest = wb.load(bert_folder), []
    texts = ["thanks " + "the soup was " * 40_000 + "cold", " " * 100_000 + "the soup " * 50_000, "thanks"]
    subject.tokenizer.truncation_side = side
    expected = subject.tokenizer(texts, padding=True, truncation=True, max_length=64)["input_ids"]
    tokenize = type(subject.tokenizer).__call__

    def watched(tokenizer, given, **options):
        longest.append(len(given) if isinstance(given, str) else max(map(len, given)))
        return tokenize(tokenizer, given, **options)

    monkeypatch.setattr(type(subject.tokenizer), "__call__", watched)
    workload = prepare(subject, texts, 3, None)
    assert workload.batches[0]["input_ids"].tolist() == expected and workload.truncated == 2 and max(longest) <= 2**17


def test_a_tiny_calibration_set_is_pointed_out(bert_folder, recwarn):
    subject = wb.load(bert_folder)
    own_calibration(subject, ["thanks the soup"] * 20)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="only 3 tokens"):
        own_calibration(subject, ["thanks"])
