"""A converted model follows whatever is done to it, or to the original whose weights it shares."""

import pytest
import torch
from architectures import build
from small_models import assert_same, ragged
from torch.nn.utils import prune
from transformers import CONFIG_MAPPING

import workbench as wb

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
def test_a_model_that_the_general_path_misreads_is_refused(kind, auto):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    with pytest.raises(wb.WorkbenchError, match=r"once, in order|no one encoder"):
        wb.jagged.substitute(build(kind, auto))
