"""The pass that rounds an operator list."""

import torch
import torch.nn.functional as F
from architectures import build
from small_models import encoder

from workbench.kernels.encoder import int8
from workbench.models.anatomy.lowering import encoder_of
from workbench.optimizations.quantization import LinearGroup, Plan, Quantizer
from workbench.runtime import ops


def test_layers_share_one_rounding_of_an_input_until_it_is_written_over():
    model = build("llama")
    quantizer = Quantizer(Plan((), model))
    layer = encoder_of(model).map_layers(quantizer).layers[0]
    assert [op.inputs[0] for op in ops.of_kind(ops.Quantize, layer)] == ["normed", "context", "normed", "inner"]
    assert {(op.inputs, op.weight.dtype) for op in ops.of_kind(ops.Linear, layer)} == {((ops.ROUNDED,), torch.int8)}
    in_place = ops.Linear(torch.randn(16, 16), None)
    assert [type(op) for op in quantizer((in_place, in_place))] == [ops.Quantize, ops.Linear] * 2


def test_the_rounded_weights_make_up_for_the_smoothing():
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(40, 20), "b": torch.nn.Linear(40, 20)})
    groups = [LinearGroup((name,), torch.randn(40), torch.rand(40) + 0.5, 99, 0.0, name == "b") for name in model]
    a, b = (ops.Linear(layer.weight, layer.bias, name=name).on("x", to="y") for name, layer in model.items())
    rounding, rounded, kept = Quantizer(Plan(groups, model))((a, b))
    assert kept is b and rounding.zero_point == 99
    x = torch.randn(5, 40)
    actual = F.linear(int8.smoothed(x, rounding), rounded.weight * rounded.scales[:, None], rounded.bias)
    torch.testing.assert_close(actual, model.a(x), atol=0.03, rtol=0)


def test_narrow_weights_keep_to_their_limits_where_a_kernel_pads_the_heads():
    model = encoder(hidden_size=78)  # its heads are 26 wide

    def largest_norm(head_step):
        layer = encoder_of(model).map_layers(Quantizer(Plan((), model), True, head_step=head_step)).layers[0]
        levels = ops.of_kind(ops.Linear, layer)[3].weight.float().unflatten(1, (3, 26))
        return int8._largest_norm(int8._runs(F.pad(levels, (0, 6)).flatten(1))).max()

    assert largest_norm(16) <= int8.WEIGHT_NORM + 2 < largest_norm(1)
