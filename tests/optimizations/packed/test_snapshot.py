"""A converted model answers from its own state dict, whatever is done to it or to the original."""

import copy

import pytest
import torch
from architectures import build
from small_models import assert_same, ragged
from torch.nn.utils import prune
from transformers import CONFIG_MAPPING

import workbench as wb
from workbench.kernels import machine
from workbench.models.copies import shared_copy
from workbench.optimizations.packed.conversion import fast_paths

pytestmark = pytest.mark.filterwarnings("ignore:.*falling back")


@pytest.fixture(params=["bert", "fused bert", "mpnet", "llama", "gpt_neox"])
def models(request):
    model = build(request.param.split()[-1], **({"hidden_dropout": 0.3} if request.param == "gpt_neox" else {}))
    return model, (wb.bettertransformer.convert if "fused" in request.param else wb.jagged.substitute)(model)


def assert_as_reverted(fast):
    batch = ragged(fast)
    assert_same(fast(**batch), wb.jagged.revert(fast)(**batch), batch["attention_mask"], 1e-4)


@pytest.mark.parametrize("trained", [0, 1], ids=["the original", "the converted model"])
def test_a_fused_optimizers_step(models, trained):
    model, fast = models[trained], models[1]
    with torch.enable_grad():
        model.train()(**ragged(model))[0][..., 0].mean().backward()
    model.eval()
    assert_as_reverted(fast)  # between the backward pass and the step, as an evaluation callback may
    torch.optim.AdamW(model.parameters(), 1e-2, fused=True).step()
    assert_as_reverted(fast)


def test_writes_through_data_to_biases_alone(models):
    for name, weight in models[1].named_parameters():
        weight.data.add_(0.1 * ("bias" in name or "norm" in name))
    assert_as_reverted(models[1])


def last_row(weight):
    """Far from the values that are sampled."""
    return weight[-1:]


WRITES = {
    "data": lambda weight: last_row(weight.data).add_(0.5),
    "copy": lambda weight: weight.data.copy_(torch.cat([weight[:-1], last_row(weight) + 0.5])),
    "detached": lambda weight: last_row(weight.detach()).add_(0.5),
    "numpy": lambda weight: last_row(weight.detach().numpy()).__iadd__(0.5),
    "dlpack": lambda weight: last_row(torch.from_dlpack(weight.data)).add_(0.5),
    "assigned": lambda weight: setattr(weight, "data", torch.cat([weight[:-1], last_row(weight) + 0.5])),
}


@pytest.mark.parametrize("how", WRITES)
@pytest.mark.slow
def test_a_write_to_the_end_of_a_weight(models, how):
    (model, fast), batch = models, ragged(models[0])
    before = copy.deepcopy(model.state_dict())
    for weight in [weight for weight in fast.parameters() if weight.ndim == 2][-7:]:
        WRITES[how](weight)
        assert_as_reverted(fast)
    assert not torch.allclose(fast(**batch)[0][:, 0], model(**batch)[0][:, 0], atol=1e-3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mpnet", "deberta-v2", "gemma3_text", "t5", "gpt2"])
@pytest.mark.parametrize("engine", ["ours", "PyTorch's"])
def test_no_weight_is_copied_unwatched_and_a_call_builds_nothing(kind, engine, request):
    if engine != "ours":
        request.getfixturevalue("without_our_kernels")
    fast = wb.jagged.substitute(build(kind, "TextEncoding" if kind == "t5" else None, num_hidden_layers=1))
    for weight in fast.parameters():
        weight.data.view(-1)[32:].mul_(1.5)
        assert_as_reverted(fast)
    built = fast_paths(fast)[0].engine()
    assert_as_reverted(fast)
    assert fast_paths(fast)[0].engine() is built


def test_calls_and_a_state_dict_leave_the_engine_alone(models):
    fast = models[1]
    built, _ = fast_paths(fast)[0].engine(), fast.state_dict()
    assert_as_reverted(fast)
    assert fast_paths(fast)[0].engine() is built and not fast_paths(fast)[0]._cache._compared


def test_a_write_to_the_original_does_not_reach_it(models):
    (model, fast), batch = models, ragged(models[0])
    before = fast(**batch)[0]
    for weight in model.parameters():
        last_row(weight.data).add_(0.5)
    assert torch.equal(fast(**batch)[0], before)
    assert_as_reverted(fast)


@pytest.mark.parametrize("hold", [lambda weight: weight.data, lambda weight: weight.detach().numpy()])
def test_a_view_that_is_held_across_calls_keeps_writing_to_the_model(hold):
    fast = wb.jagged.substitute(build("bert"))
    weight = fast.encoder.layer[1].attention.self.value.weight
    view = hold(weight)
    for row in (-1, -2, -3):
        view[row] = 0
        assert_as_reverted(fast)
        assert not weight[row].any()
    del view
    assert_as_reverted(fast)
    assert not fast.forward._cache._compared


def test_two_converted_models_over_one_storage_both_see_a_write():
    first = wb.jagged.substitute(build("bert"))
    second = shared_copy(first)
    for _ in range(2):
        last_row(first.encoder.layer[1].attention.self.value.weight.data).add_(0.5)
        assert_as_reverted(first)
        assert_as_reverted(second)


@pytest.mark.parametrize("place", ["a mapped file", "shared memory"])
def test_a_model_that_is_converted_in_place_from_memory_that_torch_cannot_watch(place, tmp_path):
    build("bert").save_pretrained(tmp_path)
    model = type(build("bert")).from_pretrained(tmp_path)
    fast = wb.bettertransformer.BetterTransformer.transform(model.share_memory() if "shared" in place else model)
    last_row(fast.encoder.layer[1].attention.self.value.weight.data).add_(0.5)
    assert_as_reverted(fast)
    assert not fast.forward._cache._compared


@torch.inference_mode()
def test_weights_that_were_made_under_inference_mode_keep_no_version():
    fast = wb.jagged.substitute(build("bert"))
    fast.load_state_dict(
        {name: torch.from_numpy(value.numpy().copy()) for name, value in fast.state_dict().items()}, assign=True
    )
    for _ in range(2):
        last_row(fast.encoder.layer[1].attention.self.value.weight).add_(0.5)
        assert_as_reverted(fast)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_lower_precision_is_rounded_from_the_state_dict(precision):
    if reason := machine.unsupported_reason(precision):
        pytest.skip(reason)
    batch = ragged(model := build("bert"))
    fast = wb.jagged.substitute(model, precision, batch if precision == "int8" else None)
    before = fast(**batch)[0]
    fast.encoder.layer[1].attention.self.value.weight.data[16:] = 0
    assert torch.equal(fast(**batch)[0], copy.deepcopy(fast)(**batch)[0]) and not torch.equal(fast(**batch)[0], before)


def test_an_engine_that_was_built_during_training_has_no_dropout(models):
    fast = models[1].train()
    fast.load_state_dict(fast.state_dict())
    wb.jagged.describe(fast)
    assert_as_reverted(fast.eval())


def test_dropout_that_is_turned_on_alone_runs():
    fast = wb.jagged.substitute(build("bert"))
    fast.encoder.layer[0].output.dropout.train()
    assert not torch.equal(*(fast(**ragged(fast))[0] for _ in range(2)))
    assert "a module with dropout is in training mode" in wb.jagged.describe(fast)


@pytest.mark.parametrize("before", [False, True])
def test_pruning(models, before):
    model = models[not before]
    with torch.enable_grad():
        for linear in [module for module in model.modules() if isinstance(module, torch.nn.Linear)][:2]:
            prune.l1_unstructured(linear, "weight", 0.5)
    fast = wb.jagged.substitute(model) if before else model
    assert_as_reverted(fast)
    for name, weight in fast.named_parameters():
        weight.mul_(1 + name.endswith("_orig"))
    assert_as_reverted(fast)


@pytest.mark.parametrize(("kind", "auto"), [("hrm_text", "CausalLM"), ("seamless_m4t", "Seq2SeqLM")])
def test_a_model_whose_own_layers_would_be_misread_is_refused(kind, auto):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    with pytest.raises(wb.WorkbenchError, match=r"once, in order|no one encoder"):
        wb.jagged.substitute(build(kind, auto))
