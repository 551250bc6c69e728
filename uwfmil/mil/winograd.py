"""A faster way to train 3 × 3 convolutions on a CPU in fp32, where torch's own kernels take every product.

Winograd's F(4 × 4, 3 × 3) gets a 4 × 4 square of outputs from 36 products for each pair of channels, and not 144
(Lavin and Gray, arXiv:1509.09308). cuDNN has such kernels of its own, so a GPU needs none of this.

The 6 × 6 window under each square, and each 3 × 3 filter, become 36 coefficients. The convolution is then one matrix
product for each coefficient, and the 36 results become the square. Every step is linear, so the backward pass takes
the same steps transposed.

encoders/winograd.py is the form for frozen weights, and says why the two keep their own matrices.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uwfmil.encoders.winograd import SQUARE, WINDOW, is_plain_3x3, windows_of

MIN_CHANNELS = 64  # with fewer, the transforms cost more than the products save
MIN_SQUARES = 32  # in a batch. With fewer, transforming the filters does
SQUARES_AT_ONCE = 256  # so that their coefficients stay in the processor's cache


def _in_two_dimensions(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix).float()


# The paper's Bᵀ, G and Aᵀ.
FROM_WINDOW = _in_two_dimensions(  # [36 coefficients, 36 pixels]
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
FROM_FILTER = _in_two_dimensions(  # [36 coefficients, 9 weights]
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
TO_SQUARE = _in_two_dimensions(  # [16 pixels, 36 coefficients]
    [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -2, 0],
        [0, 1, 1, 4, 4, 0],
        [0, 1, -1, 8, -8, 1],
    ]
)


class TrainingWinogradConv(nn.Conv2d):
    """It takes the fast way only while it trains, so a model predicts and is exported as any other."""

    def forward(self, x: Tensor) -> Tensor:
        images, _, height, width = x.shape
        if not self.training or images * (height // SQUARE) * (width // SQUARE) < MIN_SQUARES:
            return super().forward(x)
        if height % SQUARE or width % SQUARE:
            x = F.pad(x, (0, -width % SQUARE, 0, -height % SQUARE))
        y = _Convolution.apply(x, self.weight)
        if y.shape[2:] != (height, width):
            y = y[..., :height, :width].contiguous(memory_format=torch.channels_last)
        if self.bias is not None:
            y = y + self.bias[:, None, None]
        return y


def use_training_winograd(network: nn.Module) -> None:
    """Changes in place each of its convolutions that gains. Their weights and their names stay."""
    for module in network.modules():
        if type(module) is nn.Conv2d and _gains(module):
            module.__class__ = TrainingWinogradConv


def _gains(conv: nn.Conv2d) -> bool:
    return is_plain_3x3(conv) and min(conv.in_channels, conv.out_channels) >= MIN_CHANNELS


class _Convolution(torch.autograd.Function):
    """Of maps that whole squares fill. Autograd would find the same gradients, with many more copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        images, _, height, width = x.shape
        ctx.images_at_once = max(1, SQUARES_AT_ONCE * SQUARE**2 // (height * width))
        filters = _transformed(FROM_FILTER, weight.permute(2, 3, 0, 1).flatten(0, 1))  # [36, outputs, inputs]
        y = torch.empty(images, len(weight), height, width, memory_format=torch.channels_last)
        each_windows = []
        for x_piece, y_piece in zip(_pieces(x, ctx.images_at_once), _pieces(y, ctx.images_at_once), strict=True):
            windows = _transformed(FROM_WINDOW, _windows(x_piece))  # [36, squares, inputs]
            squares = _transformed(TO_SQUARE, windows @ filters.mT)  # [16, squares, outputs]
            _squares(y_piece).copy_(squares.view_as(_squares(y_piece)))
            each_windows.append(windows)
        ctx.save_for_backward(filters, *each_windows)
        return y

    @staticmethod
    def backward(ctx: Any, y_gradient: Tensor) -> tuple[Tensor, Tensor]:
        filters, *each_windows = ctx.saved_tensors
        images, outputs, height, width = y_gradient.shape
        x_gradient = torch.empty(images, filters.shape[-1], height, width, memory_format=torch.channels_last)
        filters_gradient = torch.empty_like(filters)
        pieces = zip(_pieces(x_gradient, ctx.images_at_once), _pieces(y_gradient, ctx.images_at_once), strict=True)
        for number, (x_piece, y_piece) in enumerate(pieces):
            squares_gradient = _squares(y_piece).reshape(SQUARE**2, -1, outputs)
            products_gradient = _transformed(TO_SQUARE.T, squares_gradient)  # [36, squares, outputs]
            # The first piece overwrites the sum, which spares a pass to fill it with zeros.
            filters_gradient.baddbmm_(products_gradient.mT, each_windows[number], beta=min(number, 1))
            windows_gradient = _transformed(FROM_WINDOW.T, products_gradient @ filters)
            x_piece.copy_(_sum_of_windows(windows_gradient, x_piece.shape))
        weight_gradient = _transformed(FROM_FILTER.T, filters_gradient).unflatten(0, (3, 3))
        return x_gradient, weight_gradient.permute(2, 3, 0, 1)


def _transformed(matrix: Tensor, values: Tensor) -> Tensor:
    """The matrix times the first of three axes."""
    return (matrix @ values.flatten(1)).unflatten(1, values.shape[1:])


def _pieces(maps: Tensor, images_at_once: int) -> tuple[Tensor, ...]:
    """Views of [images, channels, height, width], each [images, height, width, channels]."""
    return maps.permute(0, 2, 3, 1).split(images_at_once)


def _squares(piece: Tensor) -> Tensor:
    """A view of it: [4, 4, images, rows of squares, columns of squares, channels]."""
    return piece.unflatten(2, (-1, SQUARE)).unflatten(1, (-1, SQUARE)).permute(2, 4, 0, 1, 3, 5)


def _windows(piece: Tensor) -> Tensor:
    """The pixels that each square reads: [36, squares, channels]."""
    return windows_of(F.pad(piece, (0, 0, 1, 1, 1, 1)))


def _sum_of_windows(windows: Tensor, shape: torch.Size) -> Tensor:
    """The transpose of `_windows`. Each window reaches two pixels into the squares below it and to its right."""
    images, height, width, channels = shape
    windows = windows.view(WINDOW, WINDOW, images, height // SQUARE, width // SQUARE, channels)
    padded = windows.new_zeros(images, height + SQUARE, width + SQUARE, channels)
    squares = _squares(padded)
    squares[:, :, :, :-1, :-1].copy_(windows[:SQUARE, :SQUARE])
    squares[:2, :, :, 1:, :-1].add_(windows[SQUARE:, :SQUARE])
    squares[:, :2, :, :-1, 1:].add_(windows[:SQUARE, SQUARE:])
    squares[:2, :2, :, 1:, 1:].add_(windows[SQUARE:, SQUARE:])
    return padded[:, 1 : height + 1, 1 : width + 1]
