"""torchtext's layers and encoders, against their arithmetic written out."""

import pytest
import torch
import torch.nn.functional as F
from small_models import shaken
from torch import nn

from workbench.bettertransformer import from_torchtext, from_torchtext_encoder
from workbench.optimizations.bettertransformer import torchtext

WIDTH = 24


class Layer(nn.Module):
    """Laid out as torchtext's. It takes (length, batch, width), and a mask that is true at padding."""

    def __init__(self, heads=4, normalize_before=False, scaling=None):
        super().__init__()
        self.normalize_before = normalize_before
        self.attention, self.residual_mlp = nn.Module(), nn.Module()
        self.attention.num_heads, self.attention.scaling = heads, scaling or (WIDTH // heads) ** -0.5
        self.attention.input_projection = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention.output_projection = nn.Linear(WIDTH, WIDTH)
        self.residual_mlp.mlp = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Dropout(), nn.Linear(40, WIDTH))
        self.attention_layer_norm, self.final_layer_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def attend(self, x, padding):
        q, k, v = self.attention.input_projection(x).unflatten(2, (3, self.attention.num_heads, -1)).unbind(2)
        scores = torch.einsum("ibhd,jbhd->bhij", q * self.attention.scaling, k)
        weights = scores.masked_fill(padding[:, None, None], -torch.inf).softmax(-1)
        return self.attention.output_projection(torch.einsum("bhij,jbhd->ibhd", weights, v).flatten(2))

    def forward(self, x, padding):
        if self.normalize_before:
            x = x + self.attend(self.attention_layer_norm(x), padding)
            return x + self.residual_mlp.mlp(self.final_layer_norm(x))
        x = self.attention_layer_norm(x + self.attend(x, padding))
        return self.final_layer_norm(x + self.residual_mlp.mlp(x))


class Encoder(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.padding_idx, self.normalize_before = 1, settings.get("normalize_before", False)
        self.token_embedding, self.positional_embedding = nn.Embedding(30, WIDTH), nn.Module()
        self.positional_embedding.embedding = nn.Embedding(20, WIDTH)
        self.embedding_layer_norm = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(Layer(**settings) for _ in range(11))  # so that 10 sorts after 2

    def forward(self, tokens):
        padding = tokens == 1
        x = self.token_embedding(tokens) + self.positional_embedding.embedding((~padding).cumsum(1) * ~padding + 1)
        x = (x if self.normalize_before else self.embedding_layer_norm(x)).transpose(0, 1)
        for layer in self.layers:
            x = layer(x, padding)
        return (self.embedding_layer_norm(x) if self.normalize_before else x).transpose(0, 1)


SETTINGS = [{}, {"normalize_before": True, "scaling": 0.11}, {"heads": 3, "scaling": 1.0}]


def both_ways(convert, source, settings):
    given = {name: value for name, value in settings.items() if name != "heads"}
    return convert(source), convert(source.state_dict(), num_heads=settings.get("heads", 4), **given)


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_layer_or_its_state_dict(settings):
    torch.manual_seed(0)
    layer, x = shaken(Layer(**settings)), torch.randn(7, 3, WIDTH)
    padding = torch.arange(7) >= torch.tensor([[7], [2], [4]])
    expected = layer(x, padding).transpose(0, 1)
    for converted in both_ways(from_torchtext, layer, settings):
        assert isinstance(converted, nn.TransformerEncoderLayer) and not converted.training
        with torch.profiler.profile() as profile:
            actual = converted(x.transpose(0, 1), src_key_padding_mask=padding)
        torch.testing.assert_close(actual[~padding], expected[~padding])
        fused = "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}
        assert fused or settings.get("heads") == 3  # PyTorch's module wants an even number
    torch.testing.assert_close(layer(x, padding).transpose(0, 1), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("left", [False, True])
def test_a_whole_encoder(settings, left):
    torch.manual_seed(0)
    model = shaken(nn.ModuleDict({"transformer": Encoder(**settings), "head": nn.Linear(WIDTH, 2)}))
    tokens = F.pad(torch.tensor([[0, 5, 6, 7, 2], [0, 9, 2, 1, 1], [1, 1, 1, 1, 1]]), (0, 2), value=1)
    tokens = tokens.flip(1) if left else tokens
    for converted in both_ways(from_torchtext_encoder, model, settings):
        actual = converted(tokens)
        assert actual.shape == (3, 7, WIDTH) and not actual[tokens == 1].any()
        torch.testing.assert_close(actual[tokens != 1], model["transformer"](tokens)[tokens != 1], atol=1e-4, rtol=1e-4)


def test_the_later_layout_with_pytorchs_own_layers():
    first = from_torchtext_encoder(shaken(Encoder()))
    later = Encoder()
    later.token_embedding, later.positional_embedding.embedding = first.words, first.positions
    later.embedding_layer_norm, later.layers = first.norm, first.encoder
    tokens = torch.tensor([[0, 5, 6, 2]])
    for converted in both_ways(from_torchtext_encoder, later, {}):
        torch.testing.assert_close(converted(tokens), first(tokens))


def test_errors_name_their_cause():
    state = Layer().state_dict()
    cases = {
        "num_heads": lambda: from_torchtext(state),
        "must divide": lambda: from_torchtext(state, 5),
        "lacks final_layer_norm.bias": lambda: from_torchtext({k: state[k] for k in list(state)[:-1]}, 4),
        "do not fit": lambda: from_torchtext(state | {"final_layer_norm.bias": torch.zeros(3)}, 4),
        "token_embedding": lambda: from_torchtext_encoder(state, 4),
        "got str": lambda: from_torchtext("layer.pt"),
    }
    for cause, call in cases.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_the_fused_layer_is_left_where_its_gelu_would_show(monkeypatch):
    """Here float64 stands for float32 on CUDA."""
    monkeypatch.setattr(torchtext, "_shows_tanh_gelu", lambda weight: weight.dtype == torch.float64)
    x, layer = torch.randn(2, 5, WIDTH), from_torchtext(shaken(Layer()))

    def is_fused(layer, x):
        with torch.profiler.profile() as profile:
            layer(x)
        return any(event.name == "aten::_transformer_encoder_layer_fwd" for event in profile.events())

    assert is_fused(layer, x) and not is_fused(layer.double(), x.double()) and is_fused(layer.float(), x)
    assert not is_fused(from_torchtext(shaken(Layer()).double()), x.double())
