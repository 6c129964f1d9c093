"""A back end computes a model only if it lists every operator and option in the model's list."""

from collections import Counter
from dataclasses import MISSING, dataclass, fields, replace

import pytest
import torch
from architectures import VARIANTS, build, build_variant, small_config
from small_models import generator
from transformers.activations import ACT2FN

import workbench as wb
from workbench import tensorizer  # now, since it lists its types as it is imported
from workbench.models.anatomy import ANATOMY, lowering
from workbench.models.anatomy.parts import root_of
from workbench.optimizations.jagged import native
from workbench.optimizations.onnx.export import is_traced
from workbench.optimizations.packed import conversion, engine
from workbench.optimizations.packed.packing import pack
from workbench.runtime import ops
from workbench.runtime.ops.backend import Backend
from workbench.tasks import task_of

KINDS = {kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, ops.Operator)}


class Sinks(ops.Operator):
    pass


def with_sinks(monkeypatch):
    layer = lowering._Lowering.layer
    monkeypatch.setattr(lowering._Lowering, "layer", lambda *given: [*layer(*given), Sinks()])


def test_a_checkpoint_has_the_options_that_its_config_sets():
    configs = small_config("qwen2"), small_config("qwen2", use_sliding_window=True, max_window_layers=1)
    backend = Backend("this back end", KINDS, "causal frequencies")
    reasons = [backend.refusal("qwen2", lowering.outline(config, ANATOMY["qwen2"].decoder)) for config in configs]
    assert reasons == [None, "qwen2 has a sliding window, which this back end lacks."]


def test_a_new_option_starts_refused_once_it_is_set():
    @dataclass(frozen=True, eq=False)
    class Capped(ops.Attention):
        cap: float | None = None

    backend = Backend("", {Capped})
    assert [backend.lacks([Capped(cap=cap)]) for cap in (None, 0.0)] == ["", "the option cap of Capped"]


def test_no_two_kinds_have_an_option_of_one_name():
    options = [f.name for kind in KINDS for f in fields(kind) if not f.kw_only and f.default is not MISSING]
    assert Counter(options).most_common(1)[0][1] == 1


@pytest.mark.parametrize("kind", ["roberta", "bart"])
def test_a_new_operator_starts_refused_by_every_back_end(kind, monkeypatch):
    with_sinks(monkeypatch)
    model = generator(kind) if kind == "bart" else build(kind)
    refused = {name for name, support in wb.check(model).items() if "the operator Sinks" in support.reason}
    assert refused >= {"bettertransformer", "jagged", "jagged:int8", *["onnx"] * (kind == "bart")}
    if kind == "roberta":
        assert is_traced(model.config, task_of(model))
        with pytest.raises(wb.WorkbenchError, match="which the joined module lacks"):
            tensorizer.join(model)


def test_our_kernels_do_not_inherit_what_the_packed_engine_learns(monkeypatch):
    with_sinks(monkeypatch)
    wider = replace(engine.PACKED_ENGINE, kinds={*KINDS, Sinks})
    assert conversion.unsupported_row(small_config("bert"), wider) is None
    assert native.unsupported_reason(lowering.encoder_of(build("bert")), "fp32") == "they lack the operator Sinks"


def test_an_option_counts_only_where_the_back_end_would_compute_it(monkeypatch):
    """BART's own code runs before its layers, and its positions start from 2."""
    row = ANATOMY["bert"]
    monkeypatch.setitem(ANATOMY, "bert", replace(row, encoder=replace(row.encoder, first_position=2)))
    assert [wb.check(build(kind))["jagged"].ok for kind in ("bert", "bart")] == [False, True]
    with pytest.raises(wb.WorkbenchError, match="the option first of Positions"):
        engine.Engine(lowering.encoder_of(build("bart"))).encode(pack((1, 3), None), None, embed=True)


@pytest.mark.parametrize("spelling", ops.SAME_ACTIVATIONS)
def test_the_spellings_of_an_activation_are_one_function(spelling):
    x, name = torch.linspace(-6, 6, 99), ops.SAME_ACTIVATIONS[spelling]
    torch.testing.assert_close(ACT2FN[spelling](x), ACT2FN[name](x), atol=1e-6, rtol=1e-6)
    outline = lowering.outline(small_config("bert", hidden_act=spelling), ANATOMY["bert"].encoder)
    assert {op.activation for op in ops.of_kind(ops.Linear, outline)} == {None, name}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(kind for kind in ANATOMY if kind not in ("gemma3", "clip")), *VARIANTS])
def test_the_outline_from_a_config_has_all_that_the_models_own_list_has(name):
    def needs(stack):
        options = (words for op in stack for words in Backend("", KINDS, activations=())._missing(op))
        return {*map(type, stack), *options}

    model = build_variant(name) if name in VARIANTS else build(name)
    anatomy = ANATOMY[model.config.model_type]
    for paths in filter(None, (anatomy.encoder, anatomy.decoder)):
        root, config = root_of(model, paths)
        assert needs(lowering.stack_of(root, paths, config)) <= needs(lowering.outline(model.config, paths))
