"""A converted model's `generate()` with what only transformers' own loops take. ../searches/ tests our own search."""

import copy
import io

import pytest
import torch
import transformers
from architectures import longrope
from searches import ON_OUR_KERNELS, prompts
from small_models import features, generator, ragged, whisper, word_tokenizer
from transformers import DynamicCache, LogitsProcessorList

import workbench as wb
from workbench.errors import Unsupported
from workbench.models.generation import decoding_of
from workbench.models.generation.followed import for_our_search
from workbench.optimizations.jagged.generation import _CACHE, backend_of
from workbench.runtime.native import decoder

pytestmark = ON_OUR_KERNELS


@pytest.fixture(scope="module", params=["gemma3", "bart"])
def pair(request):
    with torch.no_grad():
        return (model := generator(request.param)), wb.jagged.substitute(model)


def both(pair, **arguments):
    return [(torch.manual_seed(0), model.generate(**copy.deepcopy(arguments)))[1] for model in pair]


def assert_same_caches(actual, expected, real):
    parts = [(actual, expected)]
    if hasattr(expected, "self_attention_cache"):
        parts = [(actual.self_attention_cache, expected.self_attention_cache)]
        parts.append((actual.cross_attention_cache, expected.cross_attention_cache))
    assert type(actual) is type(expected) and actual.get_seq_length() == expected.get_seq_length()
    for ours, theirs in (layers for a, b in parts for layers in zip(a.layers, b.layers, strict=True)):
        torch.testing.assert_close(ours.keys[real], theirs.keys[real], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(ours.values[real], theirs.values[real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}, "sampling"),
        ({"do_sample": True, "num_beams": 2}, "sampling"),
        ({"sequence_bias": [[[5], 2.0]], "num_beams": 3, "use_cache": False}, "SequenceBias"),
        ({"logits_processor": LogitsProcessorList([lambda ids, scores: scores.roll(1, 1)])}, "<lambda>"),
        ({"prefix_allowed_tokens_fn": lambda row, _: [5 + row, 20, 30], "num_beams": 2}, "PrefixConstrained"),
        ({"max_time": 1e6, "cache_implementation": "static"}, "a stopping criterion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_transformers_loop_runs_over_our_steps(pair, arguments, named):
    expected, actual = both(pair, **prompts(pair[0]), **arguments)
    assert actual.tolist() == expected.tolist()
    assert named in wb.jagged.describe(pair[1]) and not pair[1].generate.fallbacks


def test_streaming_drafts_and_stop_strings(pair):
    model, fast = pair
    batch, streamed = ragged(model, [9]) | {"min_new_tokens": 12}, []
    streamer = type("Streamer", (), {"put": lambda _, ids: streamed.extend(ids.flatten().tolist()), "end": print})()
    expected = model.generate(**batch).tolist()
    assert fast.generate(**batch, streamer=streamer).tolist() == expected == [streamed]
    plain = {"input_ids": batch["input_ids"], "suppress_tokens": [2]}
    for drafts in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": fast}):
        assert fast.generate(**plain, **drafts).tolist() == model.generate(**plain).tolist()
    (tokenizer := word_tokenizer()).add_tokens(["abcdef"])  # by which transformers finds how tokens are joined
    stop = {"stop_strings": [tokenizer.decode(max(expected[0][-12:-4]))], "tokenizer": tokenizer}
    assert fast.generate(**batch, **stop).tolist() == model.generate(**batch, **stop).tolist()
    assert not fast.generate.fallbacks


@pytest.mark.parametrize("beams", [1, 2])
def test_scores_and_the_cache_come_back_as_the_models_own(pair, beams):
    outputs = {"return_dict_in_generate": True, "output_logits": True, "num_beams": beams, "min_new_tokens": 14}
    expected, actual = both(pair, **prompts(pair[0], (7, 4)), **outputs)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert_same_caches(actual[_CACHE], expected[_CACHE], 0)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3"])
def test_a_conversation_goes_on_from_the_users_cache(kind):
    model, found = generator(kind), []
    for each in (model, fast := wb.jagged.substitute(model)):
        batch, cache = prompts(model, (9, 5)), DynamicCache(config=model.config)
        for _ in range(2):
            ids = each.generate(**batch, **{_CACHE: cache}, min_new_tokens=4, max_new_tokens=4)
            mask = torch.nn.functional.pad(batch["attention_mask"], (0, 7), value=1)
            batch = {"input_ids": torch.cat([ids, ids[:, -6:-3]], dim=1), "attention_mask": mask}
        found.append((ids.tolist(), cache))
    assert found[0][0] == found[1][0] and not fast.generate.fallbacks
    assert_same_caches(found[1][1], found[0][1], 0)


def test_embeddings_in_place_of_tokens(pair):
    batch = prompts(pair[0])
    embeds = pair[0].get_input_embeddings()(batch.pop("input_ids")).roll(1, 2)
    expected, actual = both(pair, inputs_embeds=embeds, **batch, num_beams=2)
    assert actual.tolist() == expected.tolist() and not pair[1].generate.fallbacks


def test_whispers_own_generate_with_its_fallback_to_sampling():
    pair = (model := whisper()), wb.jagged.substitute(model)
    long = {"input_features": torch.cat([features(model, 1)] * 2, dim=2), "return_timestamps": True}
    for arguments in (long, long | {"temperature": (0.0, 0.5), "logprob_threshold": -0.1}):
        expected, actual = both(pair, **arguments, language="en")
        assert actual.tolist() == expected.tolist()
        assert bool(pair[1].generate.loops) == ("temperature" in arguments)
    outputs = both(pair, input_features=features(model), language="en", return_dict_in_generate=True)
    assert outputs[0].sequences.tolist() == outputs[1].sequences.tolist()


@pytest.mark.filterwarnings("ignore:.*falling back to the original forward")
@pytest.mark.parametrize(
    ("kind", "changes", "arguments", "reason"),
    [
        ("gpt2", {}, {"return_dict_in_generate": True, "output_hidden_states": True}, "hidden states"),
        ("gpt2", {}, {"token_type_ids": torch.ones(2, 6, dtype=torch.long)}, "token_type_ids was passed"),
        ("gpt2", {}, {"position_ids": torch.arange(3, 9).expand(2, 6)}, "position_ids"),
        ("llama", {}, {"attention_mask": torch.tensor([[1] * 6, [1] * 5 + [0]])}, "padded other than on the left"),
        ("phi3", longrope(25) | {"partial_rotary_factor": 0.75}, {"max_new_tokens": 30}, "may pass 25 positions"),
        ("prophetnet", {}, {"use_cache": False}, "predicting stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_our_steps_would_compute_otherwise_falls_back_and_says_so(kind, changes, arguments, reason):
    pair = (model := generator(kind, **changes)), wb.jagged.substitute(model)
    with pytest.warns(UserWarning, match=f"original decoder, because .*{reason}"):
        expected, actual = both(pair, **prompts(model, (6, 6)) | arguments)
    assert getattr(actual, "sequences", actual).tolist() == getattr(expected, "sequences", expected).tolist()
    assert reason in wb.jagged.describe(pair[1])


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_it_follows_writes_copies_and_moves_and_can_be_reverted(kind):
    fast, batch = wb.jagged.substitute(model := generator(kind)), prompts(model)
    before = fast.generate(**batch).tolist()
    for each in (model, fast):
        each.get_output_embeddings().weight.data[4:30].mul_(-1)
        list(each.get_decoder().parameters())[-5].data.mul_(3)
    torch.save(fast, file := io.BytesIO())
    copies = copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (fast, *copies):
        assert each.generate(**batch).tolist() == model.generate(**batch).tolist() != before
        assert type(each) is type(model) and "our own search" in wb.jagged.describe(each)
    assert "generate" not in vars(wb.jagged.revert(fast))
    assert fast.double().generate(**batch).tolist() == model.double().generate(**batch).tolist()
    assert "only in float32 on a CPU" in wb.jagged.describe(fast)


def test_a_pipeline_takes_it():
    tokenizer = word_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    pair = (model := generator("llama", vocab_size=len(tokenizer))), wb.jagged.substitute(model)
    pipelines = [transformers.pipeline("text-generation", each, tokenizer=tokenizer, device="cpu") for each in pair]
    expected, actual = (each("the soup was", do_sample=False, max_new_tokens=8) for each in pipelines)
    assert actual == expected and not pair[1].generate.fallbacks


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_fault_in_the_steps_is_refused(precision, monkeypatch):
    def look_up(op, ids, sound=decoder.word_embeddings):
        return sound(op, ids if len(ids) > 1 else ids // 2)

    monkeypatch.setattr(decoder, "word_embeddings", look_up)
    with pytest.raises(Unsupported, match="In the steps of generation"):
        wb.jagged.substitute(generator("llama"), precision)


def test_where_our_kernels_lack_the_decoder_check_says_so():
    model = generator("qwen3", hidden_act="mish")
    assert "steps of generation, as they lack the activation mish" in wb.check(model)["jagged"].reason
    assert "later steps run as usual" in wb.jagged.describe(wb.jagged.substitute(model))


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_length": 12},
        {"repetition_penalty": 0.7, "renormalize_logits": True, "eos_token_id": [2, 7]},
        {"forced_bos_token_id": 9, "forced_eos_token_id": 2, "begin_suppress_tokens": list(range(20))},
        {"bad_words_ids": [[2], *([a, b] for a in range(8, 50) for b in range(a % 2, 50, 2))], "min_new_tokens": 3},
        {"suppress_tokens": list(range(4, 30)), "early_stopping": "never", "length_penalty": 2.0},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_folders_search_reads_its_settings_as_generate_does(pair, settings):
    model, fast = pair
    for beams in ({}, {"num_beams": 3, "num_return_sequences": 2}):
        decoding = decoding_of(model, settings | beams)
        backend = backend_of(fast, for_our_search(decoding))
        for ids in ([7], [5, 9, 30, 11, 4]):
            rows = decoding.generate(model, {"input_ids": torch.tensor([ids])}).tolist()
            start = 1 if model.config.is_encoder_decoder else len(ids)
            assert backend.generate([ids], 14) == [[decoding.until_end(row[start:]) for row in rows]]
