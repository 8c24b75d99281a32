"""In inference torch's transformer modules take fast paths, which compute something else than the usual ones."""

import pytest
import torch
from oracle import check_scenario, compare, steps, strict
from torch import nn

PADDING = torch.tensor([[0, 0, 1], [1, 1, 1]]).bool()  # the second sequence is all padding
FUTURE = torch.ones(3, 3).triu(1).bool()


@pytest.mark.parametrize(
    "options",
    [
        {"key_padding_mask": PADDING, "need_weights": False},
        {"key_padding_mask": PADDING, "attn_mask": FUTURE, "average_attn_weights": False},
        {},
    ],
)
def test_attention_has_the_nan_and_the_layout_of_its_fast_path(options):
    def scenario(wrap):
        attention, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)

        def flattened(x):
            result, weights = attention(x, x, x, **options)
            return result.view(6, 8), weights

        with torch.no_grad():
            return wrap(flattened)(x)

    (forward,) = check_scenario(scenario, "direct")
    assert "aten._native_multi_head_attention.default" not in steps(forward)


@pytest.mark.parametrize(
    ("entry", "norm_first", "activation", "dynamic"),
    [("direct", False, "relu", False), ("direct", True, "gelu", True), ("dynamo", True, "gelu", False)],
)
def test_a_layer_takes_a_float_mask_for_a_boolean_one(entry, norm_first, activation, dynamic):
    def scenario(wrap):
        layer = nn.TransformerEncoderLayer(8, 2, 8, activation=activation, batch_first=True, norm_first=norm_first)
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=0.5)
        run, x = wrap(layer.eval()), torch.randn(2, 3, 8)
        with torch.no_grad():
            return run(x, FUTURE * 0.5), run(x, src_key_padding_mask=PADDING)

    for forward in check_scenario(scenario, entry, dynamic=dynamic):
        assert "aten._transformer_encoder_layer_fwd.default" not in steps(forward)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_layer_under_autocast(norm_first):
    def scenario(wrap):
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=norm_first).eval()
        with torch.no_grad(), torch.autocast("cpu"):
            return wrap(layer)(torch.randn(2, 3, 8))

    check_scenario(scenario, "direct", rtol=2e-2, atol=2e-2)


def test_a_frozen_layer_beside_trained_ones():
    def scenario(wrap):
        frozen = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval().requires_grad_(False)
        model = nn.Sequential(frozen, nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True), nn.Linear(8, 1))
        wrap(model)(torch.randn(2, 3, 8)).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    check_scenario(scenario, "direct")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("mask_check", [True, False])
def test_an_encoder_drops_its_padding_in_inference(has_norm, mask_check):
    def scenario(wrap):
        norm = nn.Sequential(nn.GroupNorm(1, 3), nn.Linear(8, 5))  # it mixes positions
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        model = nn.TransformerEncoder(layer, 1, norm if has_norm else None, mask_check=mask_check)
        encoder, x = wrap(model.eval()), torch.randn(2, 3, 8)
        masks = torch.tensor([[[0, 0, 1], [0, 1, 1]], [[0, 0, 1], [0, 1, 0]]]).bool()
        with torch.no_grad():
            results = [encoder(x, src_key_padding_mask=mask) for mask in masks]
            results.append(encoder(x.masked_fill(masks[0, ..., None], torch.nan), src_key_padding_mask=masks[0]))
            with torch.device("cpu"):  # a function mode, under which it keeps its padding
                return results, encoder(x, src_key_padding_mask=masks[0])

    check_scenario(scenario, "direct")


@pytest.mark.filterwarnings("ignore")
def test_the_fast_path_of_attention_is_guarded(monkeypatch):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding, compiled = torch.randn(2, 3, 8), torch.arange(3) > torch.tensor([[1], [2]]), strict(encoder)
    for is_enabled in True, False:
        monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", is_enabled)
        with torch.no_grad():
            compare(*(run(x, src_key_padding_mask=padding) for run in (encoder, compiled)))
