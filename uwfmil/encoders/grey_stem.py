"""A speed-up of a frozen CNN's first convolution on a CPU, for a grey tile that it would be given three copies of.

One channel under the sum of the three kernels gives the same output for a third of the products.
"""

import copy

from torch import Tensor, nn

COLOURS = 3


class GreyStem(nn.Module):
    """A frozen convolution of three channels. It takes the short way when they are all views of one plane."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.plain = conv
        self.summed = copy.deepcopy(conv)
        self.summed.in_channels = 1
        self.summed.weight = nn.Parameter(conv.weight.detach().sum(dim=1, keepdim=True), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.stride(1) != 0:
            return self.plain(x)
        # One channel fits either memory layout. These strides make the output's channels last, as later layers want.
        grey = x[:, 0, :, :, None].permute(0, 3, 1, 2)
        return self.summed(grey)


def use_grey_stem(network: nn.Module) -> None:
    """Replaces each convolution that reads the three colours."""
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Conv2d and child.in_channels == COLOURS and child.groups == 1:
                setattr(parent, name, GreyStem(child))
