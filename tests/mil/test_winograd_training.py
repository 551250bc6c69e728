"""Winograd's convolution against torch's own."""

import copy

import pytest
import torch
from torch import nn

from uwfmil.mil.winograd import TrainingWinogradConv, use_training_winograd


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(("shape", "bias"), [((5, 64, 32, 32), False), ((16, 72, 7, 10), True)])
def test_its_outputs_and_gradients_are_torchs(shape, bias, layout):
    torch.manual_seed(0)
    plain = nn.Conv2d(shape[1], 80, 3, padding=1, bias=bias).to(memory_format=layout)
    fast = copy.deepcopy(plain)
    use_training_winograd(fast)
    x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
    slope = torch.randn(shape[0], 80, *shape[2:]).contiguous(memory_format=layout)

    def results(conv):
        y = conv(x).relu_()  # in place, as networks do
        return y, *torch.autograd.grad(conv(x), [x, *conv.parameters()], slope)

    for found, expected in zip(results(fast), results(plain), strict=True):
        assert (found - expected).norm() < 2e-5 * expected.norm()
    assert not torch.equal(fast(x), plain(x))
    assert torch.equal(fast.eval()(x), plain(x))
    assert fast.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize(
    "change",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}, {"kernel_size": 5}],
)
def test_other_convolutions_are_left_alone(change):
    conv = nn.Conv2d(64, 64, **{"kernel_size": 3, "padding": 1, **change})
    use_training_winograd(conv)
    assert not isinstance(conv, TrainingWinogradConv)
