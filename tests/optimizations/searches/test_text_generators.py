"""Each family of text generators, from a small random config, against `generate()`."""

import pytest
import torch
from searches import ON_OUR_KERNELS, prompts
from small_models import GENERATORS, OTHER_GENERATORS, generator

import workbench as wb
from workbench.kernels import machine

pytestmark = pytest.mark.filterwarnings("ignore:.*the mask has holes")


@pytest.fixture(scope="module", params=GENERATORS)
def pair(request, made):
    model = generator(request.param)
    return model, made(model)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "dtype"), [("onnx", "float32"), ("onnx", "float16"), ("jagged", "float32")], scope="module"
)
@pytest.mark.parametrize("kind", GENERATORS)
def test_compare_with_no_tokenizer(kind, search, dtype, untimed):
    result = wb.compare(generator(kind), [search], generate={"num_beams": 3, "max_new_tokens": 5}, dtype=dtype)[search]
    assert result.status in (("match",) if dtype == "float32" else ("match", "close")), result.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "device"),
    [("onnx", "cpu"), ("onnx", "cuda"), pytest.param("jagged", "cpu", marks=ON_OUR_KERNELS)],
    scope="module",
)
@pytest.mark.parametrize("kind", OTHER_GENERATORS)
def test_past_windows_and_the_reach_of_distances(kind, device, made):
    model = generator(kind)
    runner, batch = made(model, device=device), prompts(model)
    assert runner.generate(**batch).tolist() == model.generate(**batch).tolist()
    batch["attention_mask"][1, 7:9] = 0
    settings = {"num_beams": 3, "min_new_tokens": 16, "max_new_tokens": 20, "return_dict_in_generate": True}
    actual, expected = runner.generate(**batch, **settings), model.generate(**batch, **settings, output_scores=True)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_m2m_100_skips_the_padding_id_in_a_prompt_and_counts_it_afterwards(made):
    model = generator("m2m_100")
    batch = prompts(model, (4, 6)) | {"decoder_input_ids": torch.tensor([[0, 1, 7], [0, 8, 1]])}
    settings = {"num_beams": 2, "forced_eos_token_id": None, "return_dict_in_generate": True}
    expected = model.generate(**batch, **settings, output_scores=True).sequences_scores
    torch.testing.assert_close(made(model).generate(**batch, **settings).sequences_scores, expected)


def test_padding_stays_hidden_under_a_steep_distance_bias(made):
    model = generator("t5")
    model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.data *= 300
    batch, settings = prompts(model), {"num_beams": 2, "return_dict_in_generate": True}
    scores = made(model).generate(**batch, **settings).sequences_scores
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
def test_the_checkpoints_generation_config_is_followed(kind, baked, made):
    model = generator(kind)
    model.generation_config.update(**baked)
    runner, batch = made(model), prompts(model)
    for settings in ({"num_beams": 1}, {"num_beams": 4, "num_return_sequences": 3}):
        assert runner.generate(**batch, **settings).tolist() == model.generate(**batch, **settings).tolist()


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_sequences_are_banned_whole_baked_in_or_not(kind, made):
    model, settings = generator(kind), {"num_beams": 3, "min_new_tokens": 8, "max_new_tokens": 8}
    batch = prompts(model)
    plain = model.generate(**batch, **settings)
    banned = [plain[0, -8:-6].tolist(), plain[1, -6:-3].tolist(), plain[3, -1:].tolist()]
    expected = model.generate(**batch, **settings, bad_words_ids=banned).tolist()
    assert expected != plain.tolist()
    assert made(model).generate(**batch, **settings, bad_words_ids=banned).tolist() == expected
    baked = made(model, generate={**settings, "bad_words_ids": banned}, vocab_mask=False)
    assert baked.generate(**batch).tolist() == expected


@pytest.mark.parametrize("prompt", [[[0, 5, 6]], [[5, 6]]])
def test_a_decoder_prompt_and_distances_past_the_last_bucket(prompt, made):
    model = generator("t5")
    batch = {**prompts(model, [60]), "decoder_input_ids": torch.tensor(prompt)}
    settings = {"num_beams": 2, "min_new_tokens": 40, "max_new_tokens": 40, "repetition_penalty": 2.0}
    assert made(model).generate(**batch, **settings).tolist() == model.generate(**batch, **settings).tolist()


@pytest.mark.parametrize("precision", ["16 bits", "int8"])
@pytest.mark.parametrize("kind", ["flan-t5", "mbart", "gpt2", "qwen3"])
@pytest.mark.slow
def test_lower_precisions_score_nearly_alike(kind, precision, search, made):
    if precision == "16 bits":
        precision = "fp16" if search == "onnx" else "bf16"
    if reason := search == "jagged" and machine.unsupported_reason(precision):
        pytest.skip(reason)
    model, settings = generator(kind), {"num_beams": 2, "max_new_tokens": 1, "return_dict_in_generate": True}
    actual = made(model, precision=precision).generate(**prompts(model), **settings).sequences_scores
    expected = model.generate(**prompts(model), **settings, output_scores=True).sequences_scores
    torch.testing.assert_close(actual, expected, atol=0.02 if precision == "fp16" else 0.35, rtol=0)
