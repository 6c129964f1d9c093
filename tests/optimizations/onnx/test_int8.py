"""A file's int8, and its attention row by row."""

from unittest import mock

import onnx
import onnxruntime
import pytest
import torch
import transformers
from architectures import build, reading_words
from onnx import helper, numpy_helper
from small_models import encoder, generator, ragged, shaken
from small_speech import save_whisper, sound

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.errors import BadArgument, Unsupported
from workbench.models.anatomy.lowering import decoder_of
from workbench.models.generation import decoding_of
from workbench.optimizations import quantization
from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.export import open_file
from workbench.optimizations.onnx.graph import Graph
from workbench.optimizations.onnx.int8 import Int8, kept_in_float, plan_for, quantized_trace
from workbench.optimizations.onnx.runners import Session
from workbench.optimizations.onnx.sensitive import EncoderPlan
from workbench.optimizations.onnx.storage import save
from workbench.optimizations.onnx.variant import Onnx
from workbench.optimizations.simulation import simulated
from workbench.runtime.ops import KEY, Linear


def exported(model, folder, precision="int8", **options):
    return wb.onnx.load(wb.onnx.export(model, folder / "model.onnx", precision, **options), "cpu")


def error(model, runner, batch):
    real = batch["attention_mask"] != 0
    expected, actual = (each(**batch)["last_hidden_state"][real] for each in (model, runner))
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("kind", ["bert", pytest.param("electra", marks=pytest.mark.slow)])
def test_large_channels_are_smoothed_and_no_answer_depends_on_its_batch(kind, tmp_path):
    model = build(kind, hidden_act="relu", initializer_range=0.1)
    for layer in model.encoder.layer:
        layer.intermediate.dense.weight[:2] *= 1000
        layer.intermediate.dense.bias[:2] *= 1000
        layer.output.dense.weight[:, :2] /= 1000
    runner, batch = (
        exported(model, tmp_path, calibration=dict(ragged(model, (23, 19, 20, 9)))),
        ragged(model, (9, 9, 9)),
    )
    assert runner.fused["MatMulIntegerToFloat"] >= 4 * 3
    assert 1e-4 < error(model, runner, batch) < 0.03
    alone = runner(**{name: value[:1] for name, value in batch.items()})["last_hidden_state"]
    torch.testing.assert_close(alone, runner(**batch)["last_hidden_state"][:1], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "changes", "left"), [("bert", {}, 4), ("modernbert", {"norm_bias": True}, 3)])
def test_smoothing_takes_nodes_only_where_no_weight_can_hold_it(kind, changes, left, tmp_path):
    """That is after the embeddings, after each layer's activation, and in BERT's pooler."""
    graph = onnx.load(exported(build(kind, num_hidden_layers=2, **changes), tmp_path).session.path).graph
    centers = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    assert sum(node.op_type == "Sub" and node.input[1] in centers for node in graph.node) == left


def test_plain_onnx_runtime_opens_a_file_without_warnings(tmp_path, capfd):
    path = wb.onnx.export(encoder(), tmp_path / "model.onnx", "int8")
    capfd.readouterr()
    onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert not capfd.readouterr().err


def test_signed_weights_do_not_saturate(tmp_path):
    model = encoder(initializer_range=0.1)
    for layer in model.encoder.layer:  # all of one sign and size, on inputs that are too
        layer.intermediate.dense.weight[:] = layer.intermediate.dense.weight[0]
        layer.output.dense.weight[:] = layer.output.dense.weight[:, :1].sign() / 20
    assert error(model, exported(model, tmp_path), ragged(model)) < 0.03


@pytest.mark.slow
def test_a_layer_that_hurts_stays_in_float_and_the_file_and_the_result_say_so(tmp_path):
    subject = reading_words("", num_hidden_layers=4, initializer_range=0.05)
    attention = subject.model.encoder.layer[1].attention
    attention.self.query.weight *= 400
    attention.output.dense.weight *= 20
    about = exported(subject, tmp_path).session.about
    assert "encoder.layer.1.attention.self.key" in about["kept_in_float"] and "signed" in about["weights"]
    result = wb.compare(subject, ["onnx:int8"], max_drop=0.5, device="cpu")["onnx:int8"]
    assert "query, key and value" in result.parity.kept_in_float[1] and "weights are signed" in result.ran


@pytest.mark.parametrize("kind", ["bert", pytest.param("electra", marks=pytest.mark.slow)])
def test_a_layer_that_hurts_less_is_rounded_in_blocks_as_its_simulation_is(kind, tmp_path, monkeypatch):
    model = build(kind, hidden_size=256, embedding_size=256, intermediate_size=512, num_hidden_layers=1)
    monkeypatch.setattr(quantization, "_worst", lambda costs: list(costs)[::3])  # the projections, and the down layer
    runner, batch = exported(model, tmp_path, calibration=dict(ragged(model, (23, 19, 20, 9)))), ragged(model, (9, 9))
    assert runner.fused["MatMulNBits"] >= 2 and "encoder.layer.0.output.dense" in runner.session.about["in_blocks"]
    assert 1e-4 < error(model, runner, batch) < 0.03
    alone = runner(**{name: value[:1] for name, value in batch.items()})["last_hidden_state"]
    torch.testing.assert_close(alone, runner(**batch)["last_hidden_state"][:1], atol=1e-5, rtol=0)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_layer_rounds_as_its_simulation_does_even_a_token_of_zeros(in_blocks, tmp_path):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(512, 32)), torch.randn(5, 512)
    group = quantization.LinearGroup(("0",), x[0], torch.rand(512) + 0.5, 70, 0.0, in_float=in_blocks)
    int8 = Int8(g := Graph(), EncoderPlan([group], model))
    rounding, layer = int8.quantizer([Linear(model[0].weight, model[0].bias, name="0")])
    g.output("y", int8.linear(layer, *int8.quantize(rounding, g.input("x", 1, [5, 512]))), 1, [5, 32])
    assert g.fused == {"MatMulNBits" if in_blocks else "MatMulIntegerToFloat": 1}
    save(g, tmp_path / "model.onnx", {"precision": "int8"})
    found = Session(tmp_path / "model.onnx", torch.device("cpu")).run({"x": x}, {})["y"]
    expected = simulated(model, int8.quantizer, ["0"])(x)
    assert (found - expected).norm() < 0.1 * (expected - model(x)).norm()


@pytest.mark.parametrize(("kind", "head"), [("gpt2", "CausalLM"), ("bert", "MaskedLM")])
@pytest.mark.slow
def test_a_table_that_is_tied_to_the_output_layer_is_stored_once(kind, head, tmp_path):
    model = build(kind, head, vocab_size=20_000)
    exported(model, tmp_path)
    assert (tmp_path / "model.onnx").stat().st_size < 0.48 * model.get_output_embeddings().weight.nbytes


def test_layers_that_read_the_encoder_share_one_smoothing():
    model = generator("bart")
    plan = plan_for(model, decoding_of(model, {}), [ragged(model)])
    across = {group.modules for name, group in plan.by_name.items() if "encoder_attn.k_proj" in name}
    assert [len(names) for names in across] == [2 * model.config.decoder_layers] and model.config.decoder_layers > 1


MODELS = {
    "an encoder": lambda: encoder(initializer_range=0.1),
    "a generator": lambda: generator("gpt2"),
    "a traced model": lambda: encoder("electra", initializer_range=0.1),
}
KINDS = [*list(MODELS)[:2], pytest.param("a traced model", marks=pytest.mark.slow)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_that_rounding_would_hide_is_found_in_float32(kind, tmp_path, monkeypatch):
    sound_linear = Int8.linear
    monkeypatch.setattr(Int8, "linear", lambda *given: sound_linear(*given) * 1.02)
    with pytest.raises(Unsupported, match="differs from the original on a probe"):
        exported(MODELS[kind](), tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_in_the_integer_matmuls_alone_is_found(kind, tmp_path, monkeypatch):
    def fuse(graph, operator, *inputs, sound_fuse=Graph.fuse, **options):
        y = sound_fuse(graph, operator, *inputs, **options)
        return y * 0.0 if operator == "MatMulIntegerToFloat" and graph.fused[operator] == 3 else y

    monkeypatch.setattr(Graph, "fuse", fuse)
    with pytest.raises(Unsupported, match="differs from the original on a probe"):
        exported(MODELS[kind](), tmp_path)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_an_fp16_graph_is_proved_in_float32(kind, tmp_path, monkeypatch):
    def activate(blocks, x, name, sound_activate=Blocks.activate):
        return sound_activate(blocks, x, name) * blocks.real(1.02)

    monkeypatch.setattr(Blocks, "activate", activate)
    with pytest.raises(Unsupported, match="differs from the original on a probe"):
        exported(MODELS[kind](), tmp_path, "fp16")


def weights_in(path):
    return [tensor.raw_data for tensor in onnx.load(path).graph.initializer if tensor.name.startswith("weight")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["texts", "a recording"])
def test_a_run_measures_the_weights_that_an_export_writes(kind, tmp_path):
    if kind == "texts":
        subject, inputs = reading_words(""), wb.read_inputs(FOLDER / "calibration/texts.txt")[:5]
    else:  # a long one turns timestamps on
        subject, inputs = wb.load(save_whisper(tmp_path / "whisper"), device="cpu"), [sound(3.3)]
    measured, build = [], Onnx.build

    def watched(*given):
        measured.append(weights_in((variant := build(*given)).model.session.path))
        return variant

    with mock.patch.object(Onnx, "build", watched):
        wb.compare(subject, ["onnx:int8"], inputs, device="cpu")
    assert measured == [weights_in(wb.onnx.export(subject, tmp_path / "model.onnx", "int8"))]


def test_weights_that_a_trace_joins_are_rounded_and_the_rest_are_listed():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(16, 16) for name in "abcd"})
    weights = [numpy_helper.from_array(layer.weight.detach().numpy().T, name) for name, layer in model.items()]
    nodes = [
        helper.make_node("Concat", ["a", "b"], ["ab"], axis=1),
        helper.make_node("MatMul", ["x", "ab"], ["joined"]),
        helper.make_node("Transpose", ["c"], ["turned"]),
        helper.make_node("Gemm", ["x", "turned"], ["plain"], transB=1),
        helper.make_node("Gemm", ["x", "d"], ["scaled"], alpha=2.0),
    ]
    x, *outputs = map(helper.make_empty_tensor_value_info, ["x", "joined", "plain", "scaled"])
    graph = quantized_trace(helper.make_graph(nodes, "", [x], outputs, weights), model, None, rounds=True)
    assert graph.fused["MatMulIntegerToFloat"] == 2 and kept_in_float(graph, model) == ["d"]
    assert graph.weights.keys() & model.keys() == {"d"}


def test_a_layer_that_the_graph_splits_is_listed_by_its_name():
    model, g = generator("gpt2"), Graph()
    key = next(op for op in decoder_of(model) if op.output == KEY)
    Blocks(g, "fp32").translate(key, g.input("x", 1, ["tokens", "width"]))
    assert kept_in_float(g, model) == ["transformer.h.0.attn.c_attn"]


def test_a_model_of_convolutions_is_refused_as_check_says(tmp_path):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16], depths=[1], num_labels=20)
    model = shaken(transformers.ResNetForImageClassification(config))
    found = wb.check(model)
    assert found["onnx"].ok and not found["onnx:int8"].ok
    with pytest.raises(Unsupported, match="weights are in convolutions"):
        wb.onnx.export(wb.load(model, transformers.ViTImageProcessorPil()), tmp_path / "model.onnx", "int8")


def test_only_int8_takes_calibration(tmp_path):
    with pytest.raises(BadArgument, match="calibration is for"):
        exported(encoder(), tmp_path, "fp32", calibration=["thanks"])


@pytest.mark.parametrize("shape", ["right", "holes", "left", "an empty row", "one row"])
def test_long_rows_attend_one_by_one(tmp_path, shape):
    model = encoder(max_position_embeddings=64)
    runner = exported(model, tmp_path, "fp32")
    batch = ragged(model, (50,) if shape == "one row" else (50, 1, 33, 7), left=shape == "left")
    if shape == "holes":
        batch["attention_mask"][:, 2::3] = 0
    elif shape == "an empty row":
        batch["attention_mask"][1] = 0
    assert error(model, runner, batch) < 1e-5
    traced = open_file(tmp_path / "model.onnx", torch.device("cpu"), trace=tmp_path / "t")
    traced(**batch)
    assert ("SequenceInsert" in traced.session.end_trace().read_text()) == (shape in ("right", "holes"))
