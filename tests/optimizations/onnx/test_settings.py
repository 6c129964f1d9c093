"""Everyday `generate()` calls, moved over to the runner. Each refusal's advice is followed, to see that it works."""

import ast
import math
import re

import pytest
import torch
from small_models import generator, ragged, word_tokenizer
from transformers import GenerationConfig, TextStreamer

import workbench as wb
from workbench.optimizations.onnx import settings

BEAMS = {"num_beams": 3}


@pytest.fixture(scope="module")
def model():
    model = generator("bart")
    model.generation_config.no_repeat_ngram_size = 2
    return model


@pytest.fixture(scope="module")
def runner(model, tmp_path_factory):
    return exported(model, tmp_path_factory.mktemp("bart"))


def exported(model, folder, **options):
    return wb.onnx.load(wb.onnx.export(model, folder / "model.onnx", **options), "cpu")


def refusal(call, *arguments, **options):
    with pytest.raises(wb.WorkbenchError) as raised:
        call(*arguments, **options)
    return str(raised.value)


def advised(message):
    return ast.literal_eval(re.search(r"generate=(\{.*\})", message)[1])


def test_every_setting_of_this_transformers_is_accounted_for():
    assert not vars(GenerationConfig()).keys() - settings.KNOWN


@pytest.mark.parametrize(
    "arguments",
    [
        {"do_sample": False, "temperature": 0.0, "top_p": None, "top_k": 5},
        {"eos_token_id": [2], "no_repeat_ngram_size": 2, "early_stopping": True, "use_cache": False},
        {"num_beam_groups": 1, "diversity_penalty": 0.0, "guidance_scale": 1.0, "renormalize_logits": False},
        {"logits_processor": [], "stopping_criteria": None, "streamer": None, "output_scores": True},
        {"generation_config": GenerationConfig(max_new_tokens=5, num_beams=3), "num_return_sequences": 2},
        {"pad_token_id": 7, **BEAMS},
        {"decoder_start_token_id": 9, **BEAMS},
        {"forced_bos_token_id": 9, "length_penalty": 2.0, **BEAMS},
        {"sequence_bias": {(token,): -math.inf for token in range(4, 30)} | {(33, 34): -math.inf}},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_arguments_that_change_nothing_or_that_the_inputs_express(model, runner, arguments):
    batch = ragged(model)
    assert runner.generate(**batch, **arguments).tolist() == model.generate(**batch, **arguments).tolist()


def test_a_generation_config_is_read_by_the_runner_and_the_export(model, runner, tmp_path):
    batch, config = ragged(model), GenerationConfig(no_repeat_ngram_size=1, return_dict_in_generate=True, **BEAMS)
    own = runner.generate(**batch, generation_config=model.generation_config)
    assert own.tolist() == model.generate(**batch).tolist()
    found = exported(model, tmp_path, generate=config).generate(**batch, generation_config=config)
    assert found.sequences.tolist() == model.generate(**batch, generation_config=config).sequences.tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        {"no_repeat_ngram_size": None},
        {"eos_token_id": [2, 7, 11]},
        {"early_stopping": "never", **BEAMS},
        {"forced_eos_token_id": 0},
        {"begin_suppress_tokens": list(range(30)), "forced_bos_token_id": 40},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
@pytest.mark.slow
def test_a_setting_that_is_baked_in_works_once_exported_as_advised(model, runner, arguments, tmp_path):
    batch = ragged(model)
    again = exported(model, tmp_path, generate=advised(refusal(runner.generate, **batch, **arguments)))
    assert again.generate(**batch, **arguments).tolist() == model.generate(**batch, **arguments).tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        {"stop_strings": ["."]},
        {"sequence_bias": [[[5], 2.0]]},
        {"encoder_repetition_penalty": 1.5},
        {"cache_implementation": "quantized"},
        {"prefix_allowed_tokens_fn": lambda *_: [5]},
        {"position_ids": torch.zeros(1)},
        {"output_attentions": True, "return_dict_in_generate": True},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_no_file_can_follow_is_never_sent_to_the_export(model, runner, arguments):
    message, (name, *others) = refusal(runner.generate, **ragged(model), **arguments), arguments
    assert name in message and "Leave it out" in message and "Export" not in message
    assert len(runner.generate(**ragged(model), **{other: arguments[other] for other in others}))


def test_the_checkpoints_own_settings_are_refused_or_named_and_turn_off_as_advised(tmp_path):
    model, batch = generator("gpt2"), {"input_ids": torch.tensor([[5, 6, 7]])}
    want = model.generate(**batch).tolist()
    model.generation_config.update(stop_strings=["."], max_time=9.0, do_sample=True, temperature=0.6)
    model.generation_config.mirostat = 2
    off = advised(refusal(wb.compare, model, [], batch))
    off |= advised(refusal(exported, model, tmp_path, generate=off))
    with pytest.warns(UserWarning) as said:
        runner = exported(model, tmp_path, generate=off)
    assert re.search("sampling, which is out of scope.*mirostat", " ".join(str(each.message) for each in said))
    for sampling in ({"do_sample": True}, {"top_p": 0.9}, {"generation_config": GenerationConfig(do_sample=True)}):
        assert re.search("out of scope.*Pass do_sample=False", refusal(runner.generate, **batch, **sampling))
        assert runner.generate(**batch, **sampling | {"do_sample": False}).tolist() == want
    assert "Streaming is out of scope" in refusal(runner.generate, **batch, streamer=TextStreamer(None))


@pytest.mark.slow
def test_bans_work_once_the_file_has_what_the_refusal_asks_for(tmp_path):
    tokenizer, batch = word_tokenizer(), {"input_ids": torch.tensor([[5, 6, 7]])}
    model = generator("gpt2")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    first = int(model.generate(**batch, suppress_tokens=list(range(50)))[0, 3])
    bans = {"ban_words": [tokenizer.decode(first)], "suppress_tokens": list(range(50))}
    bare = exported(model, tmp_path, vocab_mask=False)
    assert "vocab_mask=True" in refusal(bare.generate, **batch, suppress_tokens=[5])
    assert "wb.load(model, processor=" in refusal(bare.generate, **batch, **bans)
    assert "wb.load(model, processor=" in refusal(exported, model, tmp_path, generate=bans)
    assert first not in exported(wb.load(model, processor=tokenizer), tmp_path).generate(**batch, **bans)[0, 3:]


def test_a_call_turns_a_setting_off_or_says_that_it_cannot(tmp_path):
    model = generator("bart")
    model.generation_config.update(repetition_penalty=3.0, suppress_tokens=[49])
    runner, batch = exported(model, tmp_path), ragged(model)
    found = runner.generate(**batch, repetition_penalty=None, num_beams=None).tolist()
    assert found == model.generate(**batch, repetition_penalty=None).tolist() != runner.generate(**batch).tolist()
    with pytest.raises(ValueError, match="cannot remove the file's own suppress_tokens") as said:
        runner.generate(**batch, suppress_tokens=[])
    again = exported(model, tmp_path, generate=advised(str(said.value)))
    assert "suppress_tokens" not in again.session.about["settings"]
    del again.session.about["settings"]["length_penalty"]
    assert "damaged: it lacks 'length_penalty'" in refusal(again.generate, **batch)
