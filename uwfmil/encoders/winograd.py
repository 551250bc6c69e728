"""A speed-up of frozen 3 × 3 convolutions in fp32 on a CPU, where torch's own already run at the CPU's full rate.

Winograd's F(4 × 4, 3 × 3) (Lavin and Gray, 2016) gets a 4 × 4 square of outputs from 36 products, where the direct
form takes 144. The plain form is `nn.Conv2d`, and the two agree to about one part in a million.

mil/winograd.py is the form that trains. This one transforms its weights once, and has no backward pass. The two
interpolate at different points, so they round differently: one's matrices in the other would change stored results.
"""

import math
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SQUARE = 4  # the side of a square of outputs
WINDOW = SQUARE + 2  # and of the inputs that it reads
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # with infinity. They round far less than the usual 0, ±1 and ±2
MIN_CHANNELS = 128  # with fewer, the transforms cost as much as the products save
MAX_CHANNELS = 512  # the transformed weights are four times the size, and must be read for every batch
MIN_SQUARES = 32  # in a batch, to pay for that reading


def _evaluation(terms: int) -> Tensor:
    """[6, terms]: from a polynomial's coefficients to its values at the points."""
    powers = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
    return torch.cat([powers, at_infinity])


def _along_both_axes(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous())


def is_plain_3x3(conv: nn.Conv2d) -> bool:
    """Whether Winograd's form can stand in for it."""
    is_dense = conv.stride == conv.dilation == (1, 1) and conv.groups == 1
    keeps_size = conv.kernel_size == (3, 3) and conv.padding == (1, 1) and conv.padding_mode == "zeros"
    return is_dense and keeps_size


def windows_of(padded: Tensor) -> Tensor:
    """From [images, height, width, channels] to the inputs that each square reads: [36, squares, channels]."""
    windows = padded.unfold(1, WINDOW, SQUARE).unfold(2, WINDOW, SQUARE)  # [images, rows, columns, channels, 6, 6]
    return windows.permute(4, 5, 0, 1, 2, 3).reshape(WINDOW**2, -1, padded.shape[-1])


class FrozenWinogradConv(nn.Module):
    """A frozen convolution that `suits`. It takes and gives maps whose channels are last in memory."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.plain = conv
        self.to_points = _along_both_axes(_evaluation(WINDOW).inverse().T).float()  # [36, 36]
        self.from_points = _along_both_axes(_evaluation(SQUARE).T).float()  # [16, 36]
        kernels = conv.weight.detach().permute(2, 3, 1, 0).reshape(9, -1)
        at_points = _along_both_axes(_evaluation(3)).float() @ kernels
        self.kernels = at_points.view(-1, conv.in_channels, conv.out_channels)  # [36, in, out]
        self.bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias.detach()

    @staticmethod
    def suits(conv: nn.Module) -> TypeGuard[nn.Conv2d]:
        if type(conv) is not nn.Conv2d:
            return False
        has_width = all(MIN_CHANNELS <= count <= MAX_CHANNELS for count in (conv.in_channels, conv.out_channels))
        return is_plain_3x3(conv) and has_width

    def forward(self, x: Tensor) -> Tensor:
        tiles, channels, height, width = x.shape
        rows = math.ceil(height / SQUARE)
        columns = math.ceil(width / SQUARE)
        is_being_exported = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_being_exported or x.requires_grad or tiles * rows * columns < MIN_SQUARES:
            return self.plain(x)

        below = rows * SQUARE + 1 - height
        right = columns * SQUARE + 1 - width
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, right, 1, below))
        windows = windows_of(padded).flatten(1)  # [36, squares * in]

        at_points = (self.to_points @ windows).view(WINDOW**2, -1, channels)
        products = torch.bmm(at_points, self.kernels)  # [36, squares, out]
        outputs = self.from_points @ products.flatten(1)  # [16, squares * out]

        outputs = outputs.view(SQUARE, SQUARE, tiles, rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
        maps = torch.add(outputs, self.bias, out=torch.empty(outputs.shape))  # which also puts the squares in place
        maps = maps.view(tiles, rows * SQUARE, columns * SQUARE, -1)[:, :height, :width]
        return maps.permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)


def use_frozen_winograd(network: nn.Module) -> None:
    """Replaces each convolution that suits it."""
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if FrozenWinogradConv.suits(child):
                setattr(parent, name, FrozenWinogradConv(child))
