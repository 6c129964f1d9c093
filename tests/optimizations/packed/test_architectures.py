"""Both conversions, over every row of the anatomy table, and over types outside it."""

import copy
import pickle
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from architectures import VARIANTS, build, build_variant, inputs_for, longrope, small_config
from small_models import assert_same, ragged

import workbench as wb
from workbench.bettertransformer import BetterTransformer
from workbench.kernels import machine
from workbench.models.anatomy import ANATOMY
from workbench.models.anatomy.masks import masks_of
from workbench.optimizations.packed.conversion import fast_paths, strip

pytestmark = pytest.mark.filterwarnings("error:.*falling back")
CONVERT = {"bettertransformer": wb.bettertransformer.convert, "jagged": wb.jagged.substitute}
FUSED = """albert bart bert bert-generation camembert clip data2vec-text deit distilbert electra ernie fsmt hubert
layoutlm m2m_100 marian markuplm mbart prophetnet rembert roberta roc_bert roformer splinter tapas vilt vit vit_mae
vit_msn wav2vec2 xlm-roberta yolos whisper xlm clip_text_model clip_vision_model siglip""".split()  # noqa: SIM905
CASES = [("bettertransformer", kind) for kind in FUSED] + [("jagged", kind) for kind in ANATOMY if kind != "gemma3"]
CASES += [("on PyTorch's operators", kind) for kind in ("bert", "gpt2", "modernbert", "qwen3", "roformer", "t5")]
CASES += [("on PyTorch's operators", kind) for kind in ("deberta-v2", "gemma3_text", "phi3")]


def run(model, batch):
    torch.manual_seed(0)  # ViLT and ViT-MAE draw patches
    return model(**batch)


def check(model, converted, batch, **options):
    torch.manual_seed(0)
    masks = masks_of(model, batch)
    actual, expected = run(converted, batch | options), run(model, batch | options)
    assert_same(actual, expected, masks[0] if masks else None, 1e-4)
    return actual


def unused(*args, **kwargs):
    raise AssertionError("a layer's own code ran")


@pytest.mark.parametrize(("how", "kind"), CASES)
@pytest.mark.slow
def test_every_type(how, kind, monkeypatch, request):
    if how == "on PyTorch's operators":
        how, _ = "jagged", request.getfixturevalue("without_our_kernels")
    model = build(kind)
    assert wb.check(model)[how].ok
    converted = CONVERT[how](model)
    for shape in ("right", "holes", "wide"):
        batch = inputs_for(model, shape)
        output = check(model, converted, batch)
    picklable = kind not in ("wav2vec2", "hubert")  # torch cannot pickle their weight norm
    check(model, pickle.loads(pickle.dumps(converted)) if picklable else copy.deepcopy(converted), batch)
    check(model, converted, batch, output_hidden_states=True)
    assert isinstance(converted(**batch, return_dict=False), tuple)
    state = output.get("encoder_last_hidden_state", output.get("last_hidden_state"))
    if "input_ids" in batch and state is not None and kind != "vilt":
        assert not state[batch["attention_mask"] == 0].any()
    with warnings.catch_warnings(record=True, action="always") as caught:
        check(model, converted, inputs_for(model, "left"))
    assert all("starts with padding" in str(w.message) for w in caught if "falling back" in str(w.message))

    down, root = ANATOMY[kind].stacks[0].given(model.config).down, fast_paths(converted)[0].module
    endings = tuple(down.rpartition("}")[2].split("|"))
    patched = [module for name, module in root.named_modules() if name.endswith(endings) and name[:5] != "head."]
    for module in patched:
        monkeypatch.setattr(module, "forward", unused)
    check(model, converted, batch)
    with pytest.raises(AssertionError, match="own code ran"):  # the original forward does call what was patched
        run(strip(converted), batch)


HEADS = {
    "SequenceClassification": "albert electra ernie layoutlm markuplm modernbert mpnet roformer tapas xlm gpt2 llama",
    "MaskedLM": "albert deberta-v2 electra modernbert mpnet rembert roc_bert xlm",
    "QuestionAnswering": "splinter xlm camembert",
    "CausalLM": "gpt2 qwen3",
    "ImageClassification": "vit clip siglip dinov2",
    "AudioClassification": "wav2vec2",
    "CTC": "hubert",
}


@pytest.mark.parametrize(("auto", "kind"), [(auto, kind) for auto, kinds in HEADS.items() for kind in kinds.split()])
def test_task_heads(auto, kind):
    model = build(kind, auto, **({"classifier_pooling": "mean"} if kind == "modernbert" else {}))
    converted, batch = wb.jagged.substitute(model), inputs_for(model)
    check(model, converted, batch)
    with warnings.catch_warnings(action="ignore"):
        check(model, converted, inputs_for(model, "left"))


@pytest.mark.parametrize("how", CONVERT)
@pytest.mark.parametrize("kind", ["bart", "fsmt", "m2m_100", "marian", "mbart", "prophetnet"])
def test_beam_search_gives_the_same_tokens(how, kind, tmp_path):
    build(kind, "Seq2SeqLM").save_pretrained(tmp_path)
    model = wb.load(tmp_path, device="cpu").model
    converted, batch = CONVERT[how](model), ragged(model, width=25)
    settings = {"num_beams": 3, "min_new_tokens": 5, "max_new_tokens": 8, "output_scores": True}
    expected, actual = (m.generate(**batch, **settings, return_dict_in_generate=True) for m in (model, converted))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.sequences_scores, expected.sequences_scores)
    assert "3 of 3 layers" in wb.jagged.describe(converted)


@pytest.mark.parametrize("how", CONVERT)
def test_prophetnets_encoder_alone_and_its_width(how):
    model = build("prophetnet").encoder
    converted, batch = CONVERT[how](model), ragged(model, (3, 6), width=11)
    assert check(model, converted, batch).last_hidden_state.shape == (2, 11, 32)
    assert check(model, converted, ragged(model, (4, 2))).last_hidden_state.shape == (2, 4, 32)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "gemma3_text", "phi3", "t5", "olmo2", "opt"])
def test_generation_goes_on_from_a_packed_prompt(kind):
    model = build(kind, "Seq2SeqLM" if kind == "t5" else "CausalLM")
    converted, batch = wb.jagged.substitute(model), ragged(model, left=kind != "t5")
    settings = {"num_beams": 2, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    settings |= {"decoder_start_token_id": 0} if kind == "t5" else {}
    expected, actual = (m.generate(**batch, **settings) for m in (model, converted))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "opt"])
def test_a_decoders_classifier_that_would_read_padding(kind):
    model = build(kind, "SequenceClassification")
    ids, mask = ragged(model).values()
    for given in ({"inputs_embeds": model.get_input_embeddings()(ids)}, {"input_ids": ids.where(mask == 1, 2)}):
        with pytest.warns(UserWarning, match="last token"):
            check(model, wb.jagged.substitute(model), given | {"attention_mask": mask})


def test_texts_that_share_a_row_fall_back():
    model = build("llama", use_cache=False)
    batch = {"input_ids": torch.arange(4, 10)[None], "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}
    with pytest.warns(UserWarning, match="several texts"):
        check(model, wb.jagged.substitute(model), batch)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("t5", {"feed_forward_proj": "gated-gelu"}),
        ("mpnet", {"max_position_embeddings": 320}),
        ("modernbert", {"max_position_embeddings": 320, "local_attention": 128, "norm_bias": True, "mlp_bias": True}),
        ("roformer", {"rotary_value": True, "max_position_embeddings": 320}),
    ],
)
def test_past_the_reach_of_windows_and_biases(kind, changes):
    model = build(kind, "TextEncoding" if kind == "t5" else None, **changes)
    check(model, wb.jagged.substitute(model), ragged(model, (300, 140, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_settings_of_real_checkpoints(variant, request):
    model = build_variant(variant)
    for engine in ("our own fp32 kernels", "matmuls"):
        converted = wb.jagged.substitute(model)
        assert engine in wb.jagged.describe(converted) or not machine.host()
        check(model, converted, ragged(model, (90, 40, 3)))
        check(model, converted, inputs_for(model, "holes"), output_hidden_states=True)
        request.getfixturevalue("without_our_kernels")


def test_longrope_is_packed_up_to_where_its_angles_change():
    model = build("phi3", **longrope(20))
    converted = wb.jagged.substitute(model)
    with pytest.warns(UserWarning, match="passes 20 positions, where longrope"):
        check(model, converted, ragged(model, (21, 5)))
    check(model, converted, ragged(model, (20, 5)))


def test_gemmas_norms_in_half_precision():
    model = build("gemma3_text").bfloat16()
    batch, exact = inputs_for(model), copy.deepcopy(model).float()
    real = batch["attention_mask"] != 0
    errors = [(m(**batch)[0] - exact(**batch)[0])[real].norm() for m in (model, wb.jagged.substitute(model))]
    assert errors[1] < 1.2 * errors[0]


def test_code_that_a_checkpoint_lists_and_that_did_not_run_is_no_obstacle():
    listed = {"AutoModel": "modeling.Model"}
    assert "its own code" in wb.check(small_config("gte", auto_map=listed))["jagged"].reason
    listed["AutoConfig"] = "configuration.Config"
    config = small_config("gte", auto_map=listed, position_embedding_type="rope")
    assert wb.check(config)["jagged"]
    config.__class__ = type("Config", (type(config),), {"__module__": "transformers_modules.configuration"})
    assert "its own code" in wb.check(config)["jagged"].reason


@pytest.mark.slow
def test_t5_in_half_precision_keeps_its_wide_stream(tmp_path):
    build("t5", "TextEncoding").save_pretrained(tmp_path)
    result = wb.compare(tmp_path, ["jagged"], dtype="float16", device="cpu")["jagged"]
    assert result.status == "match", result.reason


def test_a_hook_on_a_layer_of_a_whole_encoder_falls_back():
    model = build("modernbert")
    converted = wb.jagged.substitute(model)
    for each in (model, converted):
        each.layers[1].register_forward_hook(lambda module, args, output: output + 1 / (1 + output.abs()))
    with pytest.warns(UserWarning, match="forward hook"):
        check(model, converted, inputs_for(model))


@pytest.mark.parametrize(
    ("how", "kind", "name"),
    [
        ("jagged", "bert", "embeddings.word_embeddings"),
        ("bettertransformer", "bert", "encoder.layer.1.attention.self.value"),
        ("jagged", "llama", "layers.1.mlp"),
        ("jagged", "gpt_neox", "layers.1.mlp"),
    ],
)
def test_a_hook_on_a_module_that_the_fast_path_skips_runs_until_it_is_removed(how, kind, name):
    model = build(kind)
    converted, batch = CONVERT[how](model), inputs_for(model)
    hooks = [each.get_submodule(name).register_forward_hook(lambda *call: -call[2]) for each in (model, converted)]
    with pytest.warns(UserWarning, match="forward hook"):
        check(model, converted, batch)
    for hook in hooks:
        hook.remove()
    check(model, converted, batch)
    assert fast_paths(converted)[0].fallbacks.total() == 1


def test_hooks_on_layers_see_and_change_what_they_did():
    model = build("electra")
    converted, batch = wb.jagged.substitute(model), inputs_for(model)
    for each in (model, converted):
        each.encoder.layer[1].register_forward_hook(lambda module, args, output: output * 2)
    check(model, converted, batch)
    for each in (model, converted):
        del each.encoder.layer[2]
    check(model, converted, batch)


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("bettertransformer", "roformer", "lacks rotary positions"),
        ("bettertransformer", "clip", "lacks causal attention and the activation quick_gelu"),
        ("bettertransformer", "vit", "fused encoder layer. There is no padding"),
        ("jagged", "vit", "no padding to drop, so any gain is from the kernels"),
        ("jagged", "mpnet", "layers on packed tokens, with"),
        ("jagged", "xlm-roberta-xl", "by the model's own layers"),
    ],
)
def test_the_result_says_what_ran(how, kind, words):
    result = wb.compare(build(kind), [how])[how]
    assert result.status == "match", result.reason
    assert words in result.ran


@pytest.mark.parametrize("kind", ["vilt", "vit_mae", "hubert", "whisper", "prophetnet", "yolos"])
def test_compare_counts_real_positions_only(kind):
    model = build(kind)
    result = wb.compare(model, ["bettertransformer"], inputs_for(model))["bettertransformer"]
    assert result.status == "match", result.reason
    assert len(result.parity.layers) == 3


@pytest.mark.parametrize("kind", ["xlm-roberta-xl", "roberta-prelayernorm", "olmo2", "gpt_neox", "phi", "blenderbot"])
def test_types_outside_the_table_run_their_own_layers(kind):
    model = build(kind)
    assert "unverified" in wb.check(model)["jagged"].reason
    converted = wb.jagged.substitute(model)
    for shape in ("right", "holes", "wide"):
        check(model, converted, inputs_for(model, shape), output_hidden_states=True)
    assert model.config._attn_implementation == converted.config._attn_implementation


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("deberta", {"relative_attention": True}, "relative-position"),
        ("deberta-v2", {"conv_kernel_size": 5}, "conv_kernel_size"),
        ("starcoder2", {"sliding_window": 64}, "sliding_window"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma2", {"sliding_window": None, "layer_types": ["full_attention"] * 3}, "softcap"),
        ("bloom", {}, "its own way"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ("wav2vec2", {"add_adapter": True}, "add_adapter"),
        ("beit", {}, "tries only text models"),
    ],
)
def test_what_jagged_lacks_is_refused_by_name(kind, changes, cause):
    assert cause in wb.check(small_config(kind, **changes))["jagged"].reason
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.jagged.substitute(build(kind, **changes))


@pytest.mark.parametrize(
    "kind", ["blenderbot", "bloom", "codegen", "gpt2", "gpt_neo", "gpt_neox", "gptj", "opt", "pegasus", "t5"]
)
def test_sdpa_is_selected_where_transformers_has_it(kind):
    model = build(kind, attn_implementation="eager")
    if not model._supports_sdpa:
        with pytest.raises(wb.WorkbenchError, match="no SDPA"):
            wb.bettertransformer.convert(model)
        return
    with pytest.warns(UserWarning, match="already has it"):
        converted = wb.bettertransformer.convert(model)
    implementations = [
        m.config._attn_implementation for m in (model, converted, wb.bettertransformer.revert(converted))
    ]
    assert implementations == ["eager", "sdpa", "eager"]
    check(model, converted, inputs_for(model))
    assert "original already has" in wb.compare(build(kind), ["bettertransformer"], inputs_for(model)).results[1].ran


@pytest.mark.parametrize(("kind", "cause"), [("modernbert", "sliding window"), ("mpnet", "relative-position bias")])
def test_what_the_fused_layer_lacks_is_refused_by_name(kind, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.bettertransformer.convert(build(kind))


def test_bark_and_blip_2_from_their_configs():
    assert "no SDPA" in wb.check(transformers.BarkConfig())["bettertransformer"].reason
    assert "original already has" in wb.check(transformers.Blip2Config())["bettertransformer"].reason


@pytest.mark.parametrize("kind", ["bert", "albert"])
def test_optimums_interface(kind, tmp_path):
    model, untouched = build(kind), build(kind)
    kept = BetterTransformer.transform(model, keep_original_model=True)
    assert kept.use_bettertransformer and not wb.bettertransformer.describe(model)
    assert BetterTransformer.transform(model) is model
    assert "layers" in wb.bettertransformer.describe(model)
    check(untouched, model, inputs_for(model))
    with pytest.warns(UserWarning, match="starts with padding"):
        check(untouched, model, inputs_for(model, "left"))
    plain = BetterTransformer.reverse(model)
    assert not any("forward" in vars(module) for module in plain.modules())
    plain.save_pretrained(tmp_path)
    torch.testing.assert_close(transformers.AutoModel.from_pretrained(tmp_path).state_dict(), untouched.state_dict())


@pytest.mark.skipif(
    "gte" not in transformers.CONFIG_MAPPING, reason="The table has types that this transformers lacks."
)
@pytest.mark.slow
def test_the_support_table_is_current():
    docs = Path(__file__).parents[3] / "docs"
    rows = runpy.run_path(docs / "support_table.py")["table"]().splitlines()
    ours = [row for row in rows if "fused" in row or "| – | our" in row]  # the others follow transformers' version
    assert len(ours) > 10 and set(ours) <= set((docs / "models.md").read_text(encoding="utf-8").splitlines())
