"""The fast fp32 convolution gives what torch's own does."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import noise, pinned
from torch import nn

from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.winograd import FrozenWinogradConv, use_frozen_winograd


@pytest.mark.parametrize(("height", "width", "bias"), [(8, 8, True), (7, 7, False), (5, 14, True), (1, 13, True)])
@torch.no_grad()
def test_it_is_the_plain_convolution_to_a_few_parts_in_a_million(height, width, bias):
    torch.manual_seed(0)
    conv = nn.Conv2d(128, 136, 3, padding=1, bias=bias)
    x = torch.randn(8, 128, height, width).relu()
    found = FrozenWinogradConv(conv)(x)
    assert not torch.equal(found, conv(x))  # so it has not fallen back
    exact = conv.double()(x.double())
    assert (found - exact).norm() < 3e-6 * exact.norm()


@pytest.mark.parametrize(
    "other", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}]
)
def test_other_convolutions_are_left_alone(other):
    network = nn.Sequential(nn.Conv2d(128, 128, 3, **{"padding": 1} | other), nn.Conv2d(128, 128, 3, padding=1))
    use_frozen_winograd(network)
    assert [type(module) for module in network] == [nn.Conv2d, FrozenWinogradConv]


def test_gradients_reach_the_input_as_evidence_maps_need():
    conv = nn.Conv2d(128, 128, 3, padding=1).requires_grad_(False)
    x = torch.randn(8, 128, 8, 8, requires_grad=True)
    found, expected = (torch.autograd.grad(form(x).square().sum(), x)[0] for form in (FrozenWinogradConv(conv), conv))
    torch.testing.assert_close(found, expected)


def test_an_exported_graph_has_the_plain_convolution():
    fast = FrozenWinogradConv(nn.Conv2d(128, 128, 3, padding=1))
    assert "conv2d" in torch.export.export(fast, (torch.zeros(8, 128, 8, 8),)).graph_module.code


@torch.no_grad()
def test_a_resnets_features_are_timms_wherever_a_tile_lies_in_its_batch():
    torch.manual_seed(0)
    model = timm.create_model("resnet10t", zero_init_last=False).eval()
    save_file(model.state_dict(), "weights.safetensors")
    encoder = Encoder(pinned("timm:resnet10t", "weights.safetensors"), torch.device("cpu"), "fp32", "paper")
    assert sum(isinstance(module, FrozenWinogradConv) for module in encoder.network.module.modules()) == 3

    tiles = torch.from_numpy(noise(8, 1, 224, 224))
    features = encoder(tiles)["mean"]
    expected = model.forward_head(model.forward_features(encoder.normalised(tiles[:2])), pre_logits=True)
    assert (features[:2] - expected).norm() < 1e-5 * expected.norm()
    assert torch.equal(encoder(tiles.roll(3, 0))["mean"], features.roll(3, 0))
