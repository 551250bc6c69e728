"""Splits each tile's part of a score among its cells: a ViT's tokens, or the positions of a CNN's feature map."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from uwfmil.encoders.tracing import Tracer
from uwfmil.mil.maps.tiles import TileParts


class CellParts(NamedTuple):
    """What the cells and the pixels of some tiles do for a score."""

    grids: list[Tensor]  # for each feature map, its cells' parts: [tiles, rows, columns]
    unexplained: Tensor  # [tiles]: what no cell accounts for. It is zero where features are the cells' means or maxima
    gradient: Tensor  # the score's, [tiles, channels, size, size]

    def by_pixel(self) -> Tensor:
        """[tiles, size, size]: each part, spread over the pixels that it covers."""
        size = self.gradient.shape[-1]
        total = self.unexplained[:, None, None].expand(-1, size, size)
        for grid in self.grids:
            total = total + F.interpolate(grid[:, None], (size, size), mode="bilinear")[:, 0] * grid[0].numel()
        return total / size**2


def split_among_cells(tracer: Tracer, tiles: Tensor, of_tiles: TileParts) -> CellParts:
    """`tiles` is [tiles, channels, size, size], in bytes. It costs one forward pass and one backward pass."""
    pixels = tiles.float().requires_grad_()
    with torch.enable_grad():
        features, feature_maps = tracer.run(pixels.flip(tracer.flip))
    tensors = [feature_map.tensor for feature_map in feature_maps]

    # Slopes near 1 keep the gradients clear of fp16's smallest numbers.
    scale = of_tiles.slopes.abs().max().clamp(min=1e-20)
    slopes = of_tiles.slopes / scale
    # What the features of an average example would give. It is taken from the cells that each feature came from.
    average = slopes * features.detach() - of_tiles.parts / scale
    averages = torch.autograd.grad(features, tensors, average, retain_graph=True)
    gradient, *cell_slopes = torch.autograd.grad(features, [pixels, *tensors], slopes)

    grids = []
    for feature_map, cell_slope, cell_average in zip(feature_maps, cell_slopes, averages, strict=True):
        values = feature_map.as_grid(feature_map.tensor.detach())  # [tiles, channels, rows, columns]
        if feature_map.is_pooled:
            parts = feature_map.as_grid(cell_slope) * values - feature_map.as_grid(cell_average)
        else:
            # To first order, what would be lost if a token were the mean of its tile's.
            parts = feature_map.as_grid(cell_slope) * (values - values.mean(dim=(2, 3), keepdim=True))
        grids.append(scale * parts.flip(tracer.flip).sum(dim=1))
    unexplained = of_tiles.parts.sum(dim=1) - sum(grid.sum(dim=(1, 2)) for grid in grids)
    return CellParts(grids, unexplained, scale * gradient)
