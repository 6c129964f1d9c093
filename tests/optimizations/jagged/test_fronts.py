"""Models that take images or waveforms: on our kernels from end to end, and shipped so."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from architectures import build, inputs_for

import workbench as wb
from workbench.data import samples
from workbench.errors import BadArgument, Unsupported
from workbench.kernels import machine
from workbench.optimizations import quantization
from workbench.optimizations.jagged import JAGGED, saving
from workbench.optimizations.jagged.lossy import LossyJagged
from workbench.runtime.kernels.program import Program
from workbench.runtime.native import NativeModel, front, own_threads
from workbench.runtime.ops import storage
from workbench.runtime.pipelines import waveforms
from workbench.runtime.windows import windows_of
from workbench.shipping.bundle import plan
from workbench.shipping.in_process import InProcess

pytestmark = [
    pytest.mark.skipif(not machine.host(), reason="needs our kernels"),
    pytest.mark.filterwarnings("error:.*falling back"),
    pytest.mark.slow,
]
CLASSIFIERS = ("vit", "deit", "vit_msn", "dinov2", "dinov2_with_registers", "clip", "siglip")
CASES = [(kind, "ImageClassification", "logits", {"architectures": []}) for kind in CLASSIFIERS]
CASES += [(kind, None, "pooler_output", {}) for kind in ("vit", "dinov2", "clip_vision_model", "siglip_vision_model")]
CASES += [
    ("vit", None, "pooler_output", {"image_size": (16, 12), "patch_size": (4, 3), "qkv_bias": False}),
    ("siglip_vision_model", None, "last_hidden_state", {"vision_use_head": False}),
    ("wav2vec2", "CTC", "logits", {"conv_kernel": (10, 20), "num_conv_pos_embeddings": 5, "conv_bias": True}),
    ("wav2vec2", "AudioClassification", "logits", {}),
    ("hubert", "CTC", "logits", {"feat_proj_layer_norm": False}),
]


def main_input(model):
    given = inputs_for(model)[model.main_input_name]
    return given[..., :12] if getattr(model.config, "image_size", 0) == (16, 12) else given


@pytest.mark.parametrize(("kind", "auto", "output", "changes"), CASES, ids=str)
def test_the_list_gives_the_models_own_output(kind, auto, output, changes, monkeypatch):
    model = build(kind, auto, **changes)
    given, converted = main_input(model), wb.jagged.substitute(model)
    expected, shipped = model(given)[output], NativeModel(saving.operators_of(converted), *own_threads(2))
    if auto != "AudioClassification":  # which asks for each layer's output
        monkeypatch.setattr(torch.nn.modules.conv._ConvNd, "__call__", None)
    torch.testing.assert_close(converted(given)[output], expected, atol=1e-4, rtol=1e-4)
    actual = torch.from_numpy(np.stack(shipped.on_arrays(given.numpy())))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(BadArgument, match=r"takes an image as|too short"):
        shipped.on_arrays([given[0, ..., :2].numpy()])


@pytest.mark.parametrize("kind", ["dinov2", "dinov2_with_registers"])
def test_positions_are_resized_for_any_image(kind, monkeypatch):
    model = build(kind)
    converted = wb.jagged.substitute(model)
    monkeypatch.setattr(type(converted.embeddings), "__call__", None)
    actual = {size: converted(torch.ones(1, 3, *size))[0] for size in ((28, 28), (4, 50), (61, 13))}
    monkeypatch.undo()
    for size, hidden in actual.items():
        torch.testing.assert_close(hidden, model(torch.ones(1, 3, *size))[0], atol=1e-4, rtol=1e-4)


def test_a_classifier_takes_its_first_token_alone_through_the_end_of_the_last_layer(monkeypatch):
    model, counts = build("vit", "ImageClassification"), []
    converted, given = wb.jagged.substitute(model, "int8", inputs_for(model)), main_input(model)
    run = Program.run
    monkeypatch.setattr(Program, "run", lambda *arguments: counts.append(arguments[-1].shape[1]) or run(*arguments))
    logits = converted(given).logits
    assert counts[-2:] == [5 * 17, 5]
    converted.vit.register_forward_hook(lambda module, inputs, output: counts.append(output[0].shape[1]))
    torch.testing.assert_close(converted(given).logits, logits, atol=1e-6, rtol=0)
    assert counts[-2:] == [5 * 17, 17]


def test_padded_waveforms_skip_the_convolutions_of_their_padding(monkeypatch):
    model, lengths = build("wav2vec2", feat_extract_norm="layer"), []
    converted, batch = wb.jagged.substitute(model), inputs_for(model)
    embedded = front.Front._embedded
    monkeypatch.setattr(front.Front, "_embedded", lambda self, wave: lengths.append(len(wave)) or embedded(self, wave))
    actual, expected = converted(**batch), model(**batch)
    assert lengths == batch["attention_mask"].sum(dim=1).tolist()
    real = actual.last_hidden_state.any(dim=2)
    assert real.sum(dim=1).tolist() == [6, 24, 2, 24, 10] and actual.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(actual[name][real], expected[name][real], atol=1e-4, rtol=1e-4)


def test_what_the_row_does_not_describe_is_left_to_the_models_own_code():
    teacher = transformers.DeiTForImageClassificationWithTeacher(build("deit").config).eval()
    others = build("hubert", "CTC", conv_pos_batch_norm=True), build("hubert", "CTC", feat_extract_activation="mish")
    for model in (teacher, build("hubert", "AudioClassification", use_weighted_layer_sum=True), *others):
        converted, given = wb.jagged.substitute(model), main_input(model)
        torch.testing.assert_close(converted(given).logits, model(given).logits, atol=1e-4, rtol=1e-4)
        assert saving.operators_of(converted) is None

    model, mask = build("siglip_text_model"), torch.tensor([[1, 1, 0]])
    with pytest.warns(UserWarning, match="the mask hides some positions"):  # and it pools at the last
        assert torch.equal(wb.jagged.substitute(model)(mask + 5, mask)[1], model(mask + 5, mask)[1])


@pytest.mark.parametrize("kind", ["dinov2_with_registers", "wav2vec2"])
def test_int8_is_saved_and_loaded_with_the_same_bits(kind, tmp_path):
    model, optimization = build(kind), LossyJagged("int8")
    given = main_input(model)
    converted = wb.jagged.substitute(model, "int8", {model.main_input_name: given})
    optimization.save(converted, tmp_path)
    expected, loaded = converted(given), optimization.load(tmp_path, lambda: build(kind), None)
    assert torch.equal(loaded(given)[0], expected[0])
    shipped = np.stack(NativeModel.load(tmp_path).on_arrays(given.numpy()))
    assert np.array_equal(shipped, expected.get("pooler_output", expected[0]))
    if kind == "wav2vec2":  # version 0.1.0 wrote no list, and named the layers from the encoder
        groups = quantization.load(file := tmp_path / "calibration.safetensors")
        for group in groups:
            vars(group)["modules"] = tuple(name.removeprefix("encoder.") for name in group.modules)
        quantization.save(groups, file)
        (tmp_path / storage.RECORDS).unlink()
        assert torch.equal(optimization.load(tmp_path, lambda: model, None)(given)[0], expected[0])


def test_a_text_tower_has_a_list_too(tmp_path):
    model, ids = build("clip_text_model"), [[3, 9, 41, 59, 2]]
    JAGGED.save(wb.jagged.substitute(model), tmp_path)
    actual = torch.from_numpy(NativeModel.load(tmp_path)(ids)[0])
    torch.testing.assert_close(actual, model(torch.tensor(ids))[0][0], atol=1e-4, rtol=1e-4)


def speller(folder, **settings):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"'.ABCNST"]
    (folder / "vocab.json").write_text(json.dumps({letter: number for number, letter in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", **settings)
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    return wb.load(build("wav2vec2", "CTC", vocab_size=len(letters)), processor)


def test_letters_are_joined_as_the_tokenizer_does_and_long_audio_is_cut_as_a_run_cuts_it(tmp_path):
    subject = speller(tmp_path, do_lower_case=True, clean_up_tokenization_spaces=True)
    bundle, wave = plan(subject, None), np.random.default_rng(0).standard_normal(10**6, np.float32) / 9
    pipeline = bundle.pipeline(InProcess(subject.model, bundle, subject.device, subject.dtype, None), 1)
    parts = {"feature_extractor": subject.processor.feature_extractor, "tokenizer": subject.tokenizer}
    theirs = transformers.AutomaticSpeechRecognitionPipeline(subject.model, device="cpu", **parts)
    cuts = list(windows_of(wave, 480_000, at_pauses=True))
    assert len(cuts) == 3 and len(list(waveforms._windows(np.array_split(wave, 7), 480_000))) == 3
    assert pipeline.answers(wave) == [{"text": " ".join(theirs(wave[start:end])["text"] for start, end in cuts)}]
    subject.tokenizer.decode = lambda ids: "a word"
    with pytest.raises(Unsupported, match="does more than join letters"):
        plan(subject, None)


@pytest.mark.parametrize("task", ["images", "speech", "sounds"])
def test_a_folder_answers_as_the_model_does(task, tmp_path):
    if task == "images":
        processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
        subject, file = wb.load(build("vit", "ImageClassification"), processor), tmp_path / "a.png"
        samples.photographs()[1].save(file)
    else:
        sounds = wb.load(build("hubert", "AudioClassification"), transformers.Wav2Vec2FeatureExtractor())
        subject, file = speller(tmp_path) if task == "speech" else sounds, samples.FOLDER / "rain.flac"
    best = wb.optimize(subject, [file], optimizations=["jagged"])
    folder = best.save(tmp_path / "out", name="jagged")
    assert "torch" not in (folder / "requirements.txt").read_text()
    ran = subprocess.run([sys.executable, folder / "run.py", file, "nothing"], capture_output=True, check=False)
    answer, error = map(json.loads, ran.stdout.splitlines())
    [expected] = wb.Optimized.load(folder).predict([file])
    key = "text" if task == "speech" else "label"
    assert answer[key] == expected[key] != "" and "is not a file" in error["error"]
