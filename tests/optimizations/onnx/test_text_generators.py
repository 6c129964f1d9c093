"""What is an exported text generator's own. ../searches/ holds its tokens to those of `generate()`."""

import base64
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from architectures import longrope
from searches import exported, prompts
from small_models import generator, ragged, shaken

import workbench as wb
from workbench.optimizations.onnx.graph import Graph


@pytest.mark.slow
def test_a_gemma_that_also_takes_images_is_written_for_text(tmp_path):
    text = generator("gemma3")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    model = shaken(transformers.Gemma3ForConditionalGeneration(config), 0.2)
    model.generation_config = text.generation_config
    assert "images among its tokens" in wb.check(model)["jagged"].reason
    with pytest.warns(UserWarning, match="takes no images"):
        runner, batch = exported(model, tmp_path), prompts(text)
    assert runner.generate(**batch, num_beams=2).tolist() == model.generate(**batch, num_beams=2).tolist()
    assert wb.compare(model, ["onnx"])["onnx"].status == "match"


@pytest.mark.slow
def test_prophetnet_takes_all_its_positions_and_no_longer_prompt(tmp_path):
    model = generator("prophetnet")
    runner, batch, longest = (
        exported(model, tmp_path),
        prompts(model, (40, 3)),
        {"min_new_tokens": 38, "max_new_tokens": 38},
    )
    assert runner.generate(**batch, **longest).tolist() == model.generate(**batch, **longest).tolist()
    with pytest.raises(wb.WorkbenchError, match="39 positions"):
        runner.generate(**batch, max_new_tokens=39)
    with pytest.raises(wb.WorkbenchError, match="decoder_input_ids of one token only"):
        runner.generate(**batch, decoder_input_ids=torch.tensor([[0, 5], [0, 6]]))


@pytest.mark.slow
def test_longrope_ends_where_its_angles_change(tmp_path):
    model = generator("phi3", **longrope(25), partial_rotary_factor=0.75)
    with pytest.warns(UserWarning, match="25 tokens at most"):
        runner, batch = exported(model, tmp_path), prompts(model)
    assert runner.generate(**batch, min_new_tokens=14).tolist() == model.generate(**batch, min_new_tokens=14).tolist()
    with pytest.raises(wb.WorkbenchError, match="25 positions"):
        runner.generate(**batch, max_new_tokens=15)
    feeds = {name: value.int().numpy() for name, value in batch.items()} | {"max_length": np.array([26], np.int32)}
    with pytest.raises(Exception, match="max_length of 25 at most"):
        onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"]).run(None, feeds)


def test_t5_in_fp16_survives_a_residual_past_its_range(tmp_path):
    model, settings = generator("flan-t5"), {"num_beams": 2, "max_new_tokens": 2}
    for block in (model.encoder.block[0], model.decoder.block[0]):
        block.layer[-1].DenseReluDense.wo.weight *= 1e6
    runner = exported(model, tmp_path, precision="fp16")
    assert (
        runner.generate(**prompts(model), **settings).tolist() == model.generate(**prompts(model), **settings).tolist()
    )


@pytest.mark.parametrize("kind", ["marian", "qwen2"])
def test_the_file_stands_alone_and_its_example_holds(kind, tmp_path):
    model = generator(kind)
    path = wb.onnx.export(model, tmp_path / "model.onnx", generate={"num_beams": 3})
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    batch = prompts(model)
    sequences, _ = session.run(None, {name: value.int().numpy() for name, value in batch.items()})
    for row, expected in zip(sequences[:, 0].tolist(), model.generate(**batch, num_beams=3).tolist(), strict=True):
        assert [token for token in row if token not in (0, 2)] == [token for token in expected if token not in (0, 2)]

    example = json.loads(path.with_suffix(".example.json").read_text())
    inputs, outputs = (
        {name: np.array(t["data"], t["type"]).reshape(t["shape"]) for name, t in example[side].items()}
        for side in ("inputs", "outputs")
    )
    for actual, expected in zip(session.run(list(outputs), inputs), outputs.values(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_tied_weights_are_stored_once(tmp_path):
    path = wb.onnx.export(generator("bart"), tmp_path / "model.onnx")
    assert sum(list(tensor.dims) == [50, 32] for tensor in onnx.load(path).graph.initializer) == 1


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic rotary"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "sees both ways"),
    ],
)
def test_what_the_graph_lacks_is_refused_by_name(kind, changes, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.onnx.export(generator(kind, **changes), tmp_path / "model.onnx")


def test_a_prompt_padded_on_the_right_is_refused(tmp_path):
    model = generator("gpt2")
    with pytest.raises(ValueError, match="Pad on the left"):
        exported(model, tmp_path).generate(**ragged(model))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "distilbert/distilgpt2"])
def test_real_models_and_their_words(name, tmp_path):
    subject, settings = wb.load(name, device="cpu"), {"num_beams": 4, "max_new_tokens": 16}
    tokenizer, runner = subject.tokenizer, exported(subject, tmp_path, generate=settings)
    batch = tokenizer(["translate English to French: The café opens at 7, 8, 9,"], return_tensors="pt")
    start = 1 if subject.model.config.is_encoder_decoder else batch["input_ids"].shape[1]

    def text(**bans):
        return tokenizer.decode(runner.generate(**batch, **bans)[0, start:], skip_special_tokens=True)

    assert runner.generate(**batch).tolist() == subject.model.generate(**batch, **settings).tolist()
    first, *_, last = [word.strip(",.") for word in text().split()]
    assert any(map(str.isdigit, text()))
    assert not any(map(str.isdigit, text(ban_pattern=r"\d")))
    assert text(ban_first_words=[first.lower()]).split()[0] != first
    assert last not in [word.strip(",.") for word in text(ban_words=[last.upper()]).split()]

    table = json.loads((tmp_path / "model.tokens.json").read_text())["bytes_base64"]
    spelled = b"".join(base64.b64decode(table[token] or "") for token in batch["input_ids"][0])
    assert spelled.decode().strip() == "translate English to French: The café opens at 7, 8, 9,"


@pytest.mark.parametrize("beams", [3, 5, 6])
def test_banned_tokens_outrank_the_padding_of_cudas_top_k(beams, tmp_path, monkeypatch):
    def padded_top_k(g, scores, count, outputs):
        return g.node("TopK", g.Pad(scores, [0, 7], np.finfo(np.float32).min, [-1]), count, outputs=outputs)

    monkeypatch.setattr(Graph, "TopK", padded_top_k, raising=False)
    model, settings = generator("bart"), {"num_beams": beams, "forced_bos_token_id": 5}
    runner, batch = wb.onnx.load(wb.onnx.export(model, tmp_path / "a.onnx", generate=settings), "cpu"), ragged(model)
    assert runner.generate(**batch).tolist() == model.generate(**batch, **settings).tolist()
