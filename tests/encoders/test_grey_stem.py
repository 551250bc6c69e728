"""A grey tile's short way through a CNN's first layer gives what three copies of it do."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import noise, pinned
from torch import nn

from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.grey_stem import GreyStem


def stem_and_conv():
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 8, 7, stride=2, padding=3).requires_grad_(False)
    return GreyStem(conv), conv


def test_outputs_and_gradients_are_those_of_the_plain_convolution():
    stem, conv = stem_and_conv()
    grey = torch.randn(2, 1, 32, 32, requires_grad=True)
    found, expected = (form(grey.expand(-1, 3, -1, -1)) for form in (stem, conv))
    torch.testing.assert_close(found, expected)
    assert found.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), grey) for each in (found, expected)))


def test_colour_takes_the_plain_convolution():
    stem, conv = stem_and_conv()
    colour = torch.randn(2, 3, 32, 32)
    assert torch.equal(stem(colour), conv(colour))


@pytest.mark.parametrize(
    ("normalise", "channels", "is_summed"), [("paper", 1, True), ("paper", 3, False), ("encoder", 1, False)]
)
@torch.no_grad()
def test_an_encoder_sums_the_kernels_only_for_channels_that_are_the_same(normalise, channels, is_summed):
    torch.manual_seed(0)
    model = timm.create_model("resnet10t", zero_init_last=False).eval()
    save_file(model.state_dict(), "weights.safetensors")
    encoder = Encoder(pinned("timm:resnet10t", "weights.safetensors"), torch.device("cpu"), "fp32", normalise)
    calls = []
    for module in encoder.network.module.modules():
        if isinstance(module, GreyStem):
            module.summed.register_forward_hook(lambda *_: calls.append(True))

    tiles = torch.from_numpy(noise(2, channels, 224, 224))
    features = encoder(tiles)["mean"]
    expected = model.forward_head(model.forward_features(encoder.normalised(tiles).contiguous()), pre_logits=True)
    assert (features - expected).norm() < 1e-5 * expected.norm()
    assert bool(calls) == is_summed
