"""What BetterTransformer conversion and jagged substitution both promise."""

import copy
import inspect
import io
import math
import warnings

import pytest
import torch
import transformers
from small_models import ENCODERS, HEADS, assert_same, encoder, ragged, shaken

import workbench as wb
from workbench.kernels.encoder import matmul
from workbench.optimizations.probe import stack_probe

pytestmark = pytest.mark.filterwarnings("error:.*falling back")


@pytest.fixture(params=["bettertransformer", "jagged"])
def convert(request):
    return {"bettertransformer": wb.bettertransformer.convert, "jagged": wb.jagged.substitute}[request.param]


def check(model, converted, batch):
    assert_same(converted(**batch), model(**batch), batch.get("attention_mask"))


def operators(call):
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    return profile.events()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("kind", ENCODERS)
def test_every_architecture_and_head(convert, kind, head):
    model = encoder(kind, head)
    converted = convert(model)
    assert type(converted) is type(model)
    check(model, converted, ragged(model))


@pytest.mark.parametrize("kind", ENCODERS)
def test_the_fused_operator_runs_every_layer_even_under_hooks(kind):
    model = encoder(kind)
    batch = ragged(model, (9, 8))
    model(**batch, output_hidden_states=True)  # leaves forward hooks on the layers
    converted = wb.bettertransformer.convert(model)
    names = [event.name for event in operators(lambda: converted(**batch))]
    assert names.count("aten::_transformer_encoder_layer_fwd") == 3
    assert any("nested" in name for name in names)


@pytest.mark.parametrize("head", ["", "MaskedLM"])
def test_jagged_multiplies_only_real_tokens(head, without_our_kernels):
    model = encoder("distilbert", head)
    batch, converted = ragged(model, (19, 3, 2)), wb.jagged.substitute(model)
    ran = [e for e in operators(lambda: converted(**batch)) if e.name in ("mkldnn::_linear_pointwise", "aten::linear")]
    assert len(ran) >= 4 * 3
    assert {event.input_shapes[0][0] for event in ran} == {24}


@pytest.mark.skipif(not matmul._HAS_ONEDNN, reason="needs oneDNN on x86")
@pytest.mark.parametrize(
    ("cpu", "width", "lengths", "ran", "said"),
    [
        ("AVX2", 512, (64, 61, 3), "mkldnn::_linear_pointwise", "oneDNN's matmuls up to 128 tokens"),
        ("AVX2", 512, (64, 62, 3), "aten::linear", "and PyTorch's beyond"),
        ("AVX2", 384, (20, 3), "aten::linear", "with PyTorch's matmuls,"),
        ("Intel AVX-512", 384, (53, 3), "mkldnn::_linear_pointwise", "oneDNN's matmuls up to 56 tokens"),
        ("Intel AVX-512", 384, (54, 3), "aten::linear", "and PyTorch's beyond"),
        ("Intel AVX-512", 512, (64, 61, 3), "mkldnn::_linear_pointwise", "up to 128 tokens"),
        ("AMD AVX-512", 384, (64, 62, 18), "mkldnn::_linear_pointwise", "with oneDNN's matmuls,"),
    ],
)
def test_jagged_picks_its_matrix_products_and_names_them(
    without_our_kernels, monkeypatch, cpu, width, lengths, ran, said
):
    monkeypatch.setattr(matmul, "_CPU", cpu)
    model = encoder(
        "bert", hidden_size=width, intermediate_size=width, num_attention_heads=4, max_position_embeddings=64
    )
    batch, converted = ragged(model, lengths), wb.jagged.substitute(model)
    events = operators(lambda: converted(**batch))
    on_tokens = {event.name for event in events if "linear" in event.name and event.input_shapes[0][0] == sum(lengths)}
    assert on_tokens == {ran} and said in wb.jagged.describe(converted)
    check(model, converted, batch)


@pytest.mark.skipif(not matmul._HAS_ONEDNN, reason="needs oneDNN on x86")
@pytest.mark.parametrize("rows", [(), (1,), (3,)])
@pytest.mark.slow
def test_changing_token_counts_give_onednn_few_shapes_to_keep_kernels_for(monkeypatch, rows):
    monkeypatch.setattr(matmul, "_CPU", "AMD AVX-512")
    weight, bias = torch.randn(6, 4), torch.randn(6)
    inputs, outputs = [torch.randn(*rows, count, 4) for count in range(1, 600)], []
    events = operators(lambda: outputs.extend(matmul.linear(x, weight, bias) for x in inputs))
    sizes = [math.prod(event.input_shapes[0][:-1]) for event in events if event.name == "mkldnn::_linear_pointwise"]
    assert len(set(sizes)) <= 64
    for x, size, output in zip(inputs, sizes, outputs, strict=True):
        assert size <= x.shape[:-1].numel() * 9 / 8
        torch.testing.assert_close(output, torch.nn.functional.linear(x, weight, bias))


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize("shape", ["left", "holes", "none", "bool", "float", "wide", "one token", "longest"])
def test_masks_and_shapes(convert, kind, shape):
    model = encoder(kind, "TokenClassification")
    options = {
        "left": {"left": True},
        "wide": {"width": 40},
        "one token": {"lengths": [1]},
        "longest": {"lengths": [78, 4]},
    }
    batch = ragged(model, **options.get(shape, {}))
    if shape == "holes":
        batch["attention_mask"][:, 2::3] = 0
    elif shape == "none":
        del batch["attention_mask"]
    elif shape in ("bool", "float"):
        batch["attention_mask"] = getattr(batch["attention_mask"], shape)()
    check(model, convert(model), batch)


def test_many_rows_span_several_groups(convert):
    model = encoder()
    check(model, convert(model), ragged(model, [1 + (7 * i) % 80 for i in range(120)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_row_of_only_padding(convert, dtype):
    model = encoder("distilbert").to(dtype)
    batch = ragged(model, (6, 0, 3))
    output = convert(model)(**batch)
    assert output.last_hidden_state.isfinite().all()
    assert_same(output, model(**batch), batch["attention_mask"], 2e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_other_arguments(convert, kind):
    model = encoder(kind)
    converted, batch = convert(model), ragged(model)
    ids, mask = batch.values()
    check(model, converted, {**batch, "token_type_ids": ids % 2})
    check(model, converted, {**batch, "position_ids": torch.arange(17).flip(0)[None]})
    check(model, converted, {"inputs_embeds": torch.randn(5, 17, 48), "attention_mask": mask})
    check(model, converted, {**batch, "output_hidden_states": True})
    hidden, pooled = converted(ids, mask, return_dict=False)
    assert not hidden[mask == 0].any()
    torch.testing.assert_close(pooled, model(**batch).pooler_output)


@pytest.mark.parametrize(("kind", "head"), [("bert", ""), ("roberta", "SequenceClassification")])
def test_a_head_that_reads_padding_falls_back(convert, kind, head):
    model = encoder(kind, head)
    converted, batch = convert(model), ragged(model, left=True)
    with pytest.warns(UserWarning, match="starts with padding"):
        check(model, converted, batch)
    if not head:
        assert not converted(**batch).last_hidden_state[batch["attention_mask"] == 0].any()


@pytest.mark.parametrize("case", ["attention weights", "mask is not", "training mode", "gradients", "is_causal"])
def test_what_the_fast_path_lacks_falls_back_with_one_warning(convert, case):
    model = encoder(attn_implementation="eager", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    converted, batch = convert(model), ragged(model)
    batch |= {
        "attention weights": {"output_attentions": True},
        "mask is not": {"attention_mask": torch.randn(5, 1, 17, 17)},
        "is_causal": {"is_causal": True},
    }.get(case, {})
    converted.train(case == "training mode")
    with torch.set_grad_enabled(case == "gradients"), warnings.catch_warnings(record=True, action="always") as caught:
        outputs = [converted(**batch) for _ in range(2)]
    assert [case in str(warning.message) for warning in caught] == [True]
    assert outputs[1].last_hidden_state.requires_grad == (case == "gradients")
    assert_same(outputs[1], model(**batch))


def test_a_mask_of_three_axes_is_never_dropped(convert):
    model = encoder(attn_implementation="eager")
    batch = ragged(model) | {"attention_mask": torch.ones(5, 17, 17).tril()}

    def outcome(run):
        try:
            return run(**batch).last_hidden_state.tolist()
        except (RuntimeError, ValueError) as error:  # transformers itself takes one only in some versions
            return str(error)

    with pytest.warns(UserWarning, match="mask is not"):
        assert outcome(convert(model)) == outcome(model)


def test_a_head_that_cannot_be_probed_says_so(convert):
    def picky(module, args):
        if len(args[0]) == 3:
            raise ValueError("no batch of three")

    model = encoder(head="TokenClassification")
    model.classifier.register_forward_pre_hook(picky)
    with pytest.warns(UserWarning, match="does not take the probe's inputs"):
        check(model, convert(model), ragged(model))


@pytest.mark.parametrize("activation", ["relu", "gelu_new", "quick_gelu", "silu"])
def test_the_models_own_activation_and_epsilon(convert, activation):
    model = encoder(hidden_act=activation, layer_norm_eps=0.1)
    check(model, convert(model), ragged(model))


def test_a_second_call_leaves_the_first_output_alone(convert):
    model = encoder()
    converted = convert(model)
    first = converted(**ragged(model)).last_hidden_state
    kept = first.clone()
    converted(**ragged(model, seed=2))
    assert torch.equal(first, kept)


def test_it_stays_an_ordinary_model_and_the_original_is_untouched(convert):
    model = encoder(head="MaskedLM")
    batch, before = ragged(model), copy.deepcopy(model.state_dict())
    converted = convert(convert(model))
    assert converted.get_input_embeddings().weight is converted.get_output_embeddings().weight
    assert converted.get_input_embeddings().weight.data_ptr() != model.get_input_embeddings().weight.data_ptr()
    assert inspect.signature(converted.bert.forward) == inspect.signature(model.bert.forward)

    duplicate, buffer = copy.deepcopy(converted), io.BytesIO()
    torch.save(converted, buffer)
    other = encoder(head="MaskedLM", initializer_range=0.1)
    converted.load_state_dict(other.state_dict())
    check(other, converted, batch)
    check(other.double(), converted.double(), batch)
    check(model, duplicate, batch)
    check(model, torch.load(io.BytesIO(buffer.getvalue()), weights_only=False), batch)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "forward" not in vars(model.bert)


def test_weights_and_modules_changed_later_are_followed(convert):
    model = encoder()
    converted, batch = convert(model), ragged(model)
    converted.encoder.layer[1].attention.self.key.weight.mul_(2)
    converted.encoder.layer[0].output.dense = torch.nn.Linear(64, 48)
    check(wb.jagged.revert(converted), converted, batch)


def test_under_inference_mode(convert):
    with torch.inference_mode():
        model = encoder()
        converted = convert(model)
        check(model, converted, ragged(model))
    check(model, converted, ragged(model))


@pytest.mark.parametrize("revert", [False, True])
def test_plain_transformers_loads_what_it_saves(convert, revert, tmp_path):
    model = encoder(head="MaskedLM")
    converted = convert(model)
    (wb.bettertransformer.revert(converted) if revert else converted).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_pipeline(convert, bert_folder):
    subject = wb.load(bert_folder, device="cpu")
    texts = ["the soup was cold", "thanks"]
    expected, actual = (
        transformers.pipeline("text-classification", model, tokenizer=subject.tokenizer, device="cpu")(
            texts, batch_size=2
        )
        for model in (subject.model, convert(subject.model))
    )
    assert actual == [{"label": row["label"], "score": pytest.approx(row["score"], abs=1e-5)} for row in expected]


def test_loss_and_multiple_choice(convert):
    model = encoder(head="MaskedLM")
    batch = ragged(model)
    check(model, convert(model), {**batch, "labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)})
    model = encoder(head="MultipleChoice")
    check(model, convert(model), {name: value[None] for name, value in batch.items()})


@pytest.mark.parametrize("head", ["MaskedLM", "QuestionAnswering"])
def test_a_loss_that_counts_padding_falls_back(convert, head):
    model = encoder(head=head)
    batch, first = ragged(model), torch.zeros(5, dtype=torch.long)
    batch |= (
        {"labels": batch["input_ids"]} if head == "MaskedLM" else {"start_positions": first, "end_positions": first}
    )
    with pytest.warns(UserWarning, match="the loss"):
        assert_same(convert(model)(**batch), model(**batch))


class MeanOfAll(transformers.BertForTokenClassification):
    def forward(self, **batch):
        return {"logits": super().forward(**batch).logits.mean(dim=1)}


def test_a_head_that_averages_the_padding_too_falls_back(convert):
    model = shaken(MeanOfAll(encoder().config))
    converted = convert(model)
    check(model, converted, ragged(model, (6, 6)))
    with pytest.warns(UserWarning, match="reads padded positions"):
        check(model, converted, ragged(model))


def test_a_head_of_the_users_own(convert):
    model = encoder("roberta", "TokenClassification")
    model.classifier = torch.nn.Sequential(torch.nn.Linear(48, 5), torch.nn.Tanh())
    check(model, convert(model), ragged(model))


def test_refusals_name_their_cause(convert):
    class Adapter(torch.nn.Linear):
        pass

    adapted, hooked = encoder(), encoder()
    adapted.encoder.layer[0].attention.self.query = Adapter(48, 48)
    hooked.encoder.layer[1].register_forward_hook(lambda module, args, output: output * 1.01)
    causes = {
        "is_decoder": encoder(is_decoder=True),
        "relative_key": encoder(position_embedding_type="relative_key"),
        "Adapter": adapted,
        "probe": hooked,
        "Expected a transformers model": "an/id",
    }
    for cause, model in causes.items():
        with pytest.raises(wb.WorkbenchError, match=cause):
            convert(model)


def test_ids_out_of_range_are_caught_before_any_kernel(convert):
    converted = convert(encoder())
    for bad in (99, -1):
        with pytest.raises(IndexError, match="token id"):
            converted(torch.tensor([[4, bad]]))


def test_the_probe_has_a_batch_with_no_row_of_one_token():
    """On CUDA such a row turns off the fused attention of nested tensors, which is the path that users get."""
    model, shortest = encoder(), []
    model.base_model.register_forward_pre_hook(
        lambda _, args, batch: shortest.append(int(batch["attention_mask"].sum(dim=1).min())), with_kwargs=True
    )
    stack_probe(model).finding(model)
    assert min(shortest) == 1 < max(shortest)
