"""A back end computes a row only if it lists every feature that the row sets."""

from dataclasses import dataclass, replace

import pytest
from architectures import build, small_config
from small_models import generator

import workbench as wb
from workbench import tensorizer  # now, since it lists its types as it is imported
from workbench.models.anatomy import ANATOMY, StackPaths, missing_feature
from workbench.optimizations.onnx.export import is_traced
from workbench.tasks import task_of


def edit_row(monkeypatch, kind, side, make):
    monkeypatch.setitem(ANATOMY, kind, replace(ANATOMY[kind], **{side: make(getattr(ANATOMY[kind], side))}))


def test_a_checkpoint_has_the_features_that_its_config_sets():
    sliding = {"use_sliding_window": True, "max_window_layers": 1}
    configs = small_config("qwen2"), small_config("qwen2", **sliding)
    paths = ANATOMY["qwen2"].decoder
    implemented = set(paths.given(configs[0]).features)
    reasons = [missing_feature(config, paths, implemented, "this back end") for config in configs]
    assert reasons == [None, "qwen2 has a sliding window, which this back end lacks."]


def test_a_new_column_starts_refused_by_every_back_end(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class WithSinks(StackPaths):
        sinks: str | None = None

    for kind, side in (("roberta", "encoder"), ("bart", "encoder"), ("bart", "decoder")):
        with monkeypatch.context() as patch:
            edit_row(patch, kind, side, lambda paths: WithSinks(**vars(paths), sinks="attention.sinks"))
            model = generator(kind) if kind == "bart" else build(kind)
            refused = {name.partition(":")[0] for name, x in wb.check(model).items() if "the feature sinks" in x.reason}
            converts = {"bettertransformer", "jagged"} if side == "encoder" else set()  # they leave a decoder alone
            assert refused == converts | ({"onnx"} if kind == "bart" else set())
            if kind == "roberta":
                assert is_traced(model.config, task_of(model))
                with pytest.raises(wb.WorkbenchError, match="which the joined module lacks"):
                    tensorizer.join(model)


def test_a_feature_counts_only_where_the_back_end_would_compute_it(monkeypatch):
    for kind in ("bert", "electra"):  # electra's own code runs around its layers
        edit_row(monkeypatch, kind, "encoder", lambda paths: replace(paths, first_position=2))
    assert [wb.check(build(kind))["jagged"].ok for kind in ("bert", "electra")] == [False, True]
