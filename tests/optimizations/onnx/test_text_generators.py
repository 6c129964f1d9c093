"""Each family of text generators, from a small random config, against `generate()`."""

import base64
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from architectures import longrope
from small_models import GENERATORS, OTHER_GENERATORS, generator, ragged, shaken

import workbench as wb
from workbench.optimizations.onnx.graph import Graph


def prompts(model, lengths=(5, 11, 2, 11, 8)):
    return ragged(model, lengths, left=not model.config.is_encoder_decoder)


def exported(model, folder, **options):
    return wb.onnx.load(wb.onnx.export(model, folder / "model.onnx", **options), device="cpu")


@pytest.fixture(scope="module", params=GENERATORS)
def pair(request, tmp_path_factory):
    model = generator(request.param)
    return model, exported(model, tmp_path_factory.mktemp("generator"))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 1},
        # With the pad token banned, since versions of generate() differ on whether padding counts as a repeat.
        {"num_beams": 1, "repetition_penalty": 1.5, "min_new_tokens": 6, "suppress_tokens": [0]},
        {"num_beams": 2, "length_penalty": 0.0},
        {"num_beams": 4, "num_return_sequences": 4, "repetition_penalty": 1.3, "suppress_tokens": [0]},
        {"num_beams": 8, "length_penalty": 2.0, "max_new_tokens": 30},
    ],
    ids=str,
)
def test_generates_tokens(pair, settings):
    model, runner = pair
    batch = prompts(model)
    assert runner.generate(**batch, **settings).tolist() == model.generate(**batch, **settings).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.slow
def test_compare_with_no_tokenizer(pair, dtype):
    result = wb.compare(pair[0], ["onnx"], generate={"num_beams": 3, "max_new_tokens": 5}, dtype=dtype)["onnx"]
    assert result.status in (("match",) if dtype == "float32" else ("match", "close")), result.reason


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", OTHER_GENERATORS)
def test_past_windows_and_the_reach_of_distances(kind, device, tmp_path):
    model = generator(kind)
    runner, batch = exported(model, tmp_path, device=device), prompts(model)
    assert runner.generate(**batch).tolist() == model.generate(**batch).tolist()
    batch["attention_mask"][1, 7:9] = 0
    settings = {"num_beams": 3, "min_new_tokens": 16, "max_new_tokens": 20, "return_dict_in_generate": True}
    actual, expected = runner.generate(**batch, **settings), model.generate(**batch, **settings, output_scores=True)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=0)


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
def test_m2m_100_skips_the_padding_id_in_a_prompt_and_counts_it_afterwards(tmp_path):
    model = generator("m2m_100")
    batch = prompts(model, (4, 6)) | {"decoder_input_ids": torch.tensor([[0, 1, 7], [0, 8, 1]])}
    settings = {"num_beams": 2, "forced_eos_token_id": None, "return_dict_in_generate": True}
    expected = model.generate(**batch, **settings, output_scores=True).sequences_scores
    torch.testing.assert_close(exported(model, tmp_path).generate(**batch, **settings).sequences_scores, expected)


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


def test_padding_stays_hidden_under_a_steep_distance_bias(tmp_path):
    model = generator("t5")
    model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.data *= 300
    batch, settings = prompts(model), {"num_beams": 2, "return_dict_in_generate": True}
    scores = exported(model, tmp_path).generate(**batch, **settings).sequences_scores
    expected = model.generate(**batch, **settings, output_scores=True).sequences_scores
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)


def test_one_input_alone_and_in_a_padded_batch(pair):
    model, runner = pair
    batch, settings = (
        prompts(model),
        {"num_beams": 3, "repetition_penalty": 1.3, "min_new_tokens": 6, "max_new_tokens": 6},
    )
    alone = runner.generate(batch["input_ids"][2][batch["attention_mask"][2] == 1][None], **settings)
    assert alone[0, -6:].tolist() == runner.generate(**batch, **settings)[2, -6:].tolist()


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("kind", ["bart", "gpt2"])
@pytest.mark.parametrize(
    "baked",
    [
        {"early_stopping": True},
        {"early_stopping": "never", "length_penalty": 2.0},
        {"early_stopping": "never", "length_penalty": -1.0},
        {"eos_token_id": [2, 7, 11, 20]},
        {"no_repeat_ngram_size": 1, "min_new_tokens": 12},
        {"no_repeat_ngram_size": 2, "min_new_tokens": 12},
        {"no_repeat_ngram_size": 3, "min_new_tokens": 12},
        {
            "forced_bos_token_id": 9,
            "forced_eos_token_id": 2,
            "begin_suppress_tokens": list(range(20)),
            "min_length": 30,
        },
        {"suppress_tokens": list(range(4, 30)), "renormalize_logits": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_checkpoints_generation_config_is_followed(kind, baked, tmp_path):
    model = generator(kind)
    model.generation_config.update(**baked)
    runner, batch = exported(model, tmp_path), prompts(model)
    for settings in ({"num_beams": 1}, {"num_beams": 4, "num_return_sequences": 3}):
        assert runner.generate(**batch, **settings).tolist() == model.generate(**batch, **settings).tolist()


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_sequences_are_banned_whole_baked_in_or_not(kind, tmp_path):
    model, settings = generator(kind), {"num_beams": 3, "min_new_tokens": 8, "max_new_tokens": 8}
    batch = prompts(model)
    plain = model.generate(**batch, **settings)
    banned = [plain[0, -8:-6].tolist(), plain[1, -6:-3].tolist(), plain[3, -1:].tolist()]
    expected = model.generate(**batch, **settings, bad_words_ids=banned).tolist()
    assert expected != plain.tolist()
    assert exported(model, tmp_path).generate(**batch, **settings, bad_words_ids=banned).tolist() == expected
    baked = exported(model, tmp_path, generate={**settings, "bad_words_ids": banned}, vocab_mask=False)
    assert baked.generate(**batch).tolist() == expected


@pytest.mark.parametrize("prompt", [[[0, 5, 6]], [[5, 6]]])
def test_a_decoder_prompt_and_distances_past_the_last_bucket(prompt, tmp_path):
    model = generator("t5")
    batch = {**prompts(model, [60]), "decoder_input_ids": torch.tensor(prompt)}
    settings = {"num_beams": 2, "min_new_tokens": 40, "max_new_tokens": 40, "repetition_penalty": 2.0}
    assert (
        exported(model, tmp_path).generate(**batch, **settings).tolist() == model.generate(**batch, **settings).tolist()
    )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("kind", ["flan-t5", "mbart", "gpt2", "qwen3"])
def test_lower_precisions_score_nearly_alike(kind, precision, tmp_path):
    model, settings = generator(kind), {"num_beams": 2, "max_new_tokens": 1, "return_dict_in_generate": True}
    actual = exported(model, tmp_path, precision=precision).generate(**prompts(model), **settings).sequences_scores
    expected = model.generate(**prompts(model), **settings, output_scores=True).sequences_scores
    torch.testing.assert_close(actual, expected, atol=0.02 if precision == "fp16" else 0.35, rtol=0)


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
