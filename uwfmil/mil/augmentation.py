"""Random changes to training tiles. The host draws a few numbers for each, and the device does the work in batches."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uwfmil.core.arrays import Array
from uwfmil.encoders.settings import COLOUR_JITTER, LUMA, MAX_SHIFT, MAX_ZOOM

PIXELS_AT_ONCE = 2**22  # as floats, with their sampling grid, they take about 200 MB


def augmented(tiles: Tensor, rng: np.random.Generator, *, upright: bool, are_whole_images: bool) -> Tensor:
    """[tiles, channels, size, size] bytes, in and out. `upright` tiles are neither turned nor mirrored."""
    count, channels, size, _ = tiles.shape
    moves = _on_device(draw_moves(count, rng, upright), tiles.device)
    colours = _on_device(draw_colours(count, channels, rng), tiles.device)
    # Beyond an image's edge is black frame. Beyond a tile's is more retina, for which its own reflection stands in.
    beyond = "zeros" if are_whole_images else "reflection"
    at_once = max(1, PIXELS_AT_ONCE // size**2)
    pieces = zip(tiles.split(at_once), moves.split(at_once), colours.split(at_once), strict=True)
    return torch.cat([recoloured(moved(piece, move, beyond), colour) for piece, move, colour in pieces])


def draw_moves(count: int, rng: np.random.Generator, upright: bool) -> Array:
    """[tiles, 2, 3]: affine maps from a point of the result to its source, on a scale of −1 to 1."""
    angle = rng.uniform(-np.pi, np.pi, count)
    mirror = rng.choice([-1, 1], count)
    if upright:
        angle = np.zeros(count)
        mirror = np.ones(count)
    zoom = rng.uniform(1 - MAX_ZOOM, 1 + MAX_ZOOM, count)
    cos = np.cos(angle) / zoom
    sin = np.sin(angle) / zoom
    right, down = 2 * rng.uniform(-MAX_SHIFT, MAX_SHIFT, (2, count))
    return np.array([[mirror * cos, -mirror * sin, right], [sin, cos, down]]).transpose(2, 0, 1)


def draw_colours(count: int, channels: int, rng: np.random.Generator) -> Array:
    """[tiles, 2, channels, channels]: a matrix for each pixel's colour, and one for the tile's mean colour.

    Brightness, contrast and saturation are each linear, so the three together take one pass over the pixels.
    """
    brightness, contrast, saturation = rng.uniform(1 - COLOUR_JITTER, 1 + COLOUR_JITTER, (3, count, 1, 1))
    to_grey = np.tile(LUMA, (3, 1)) if channels == 3 else np.ones((1, 1))
    saturated = saturation * np.eye(channels) + (1 - saturation) * to_grey
    of_pixel = brightness * contrast * saturated
    of_mean = brightness * (1 - contrast) * to_grey
    return np.stack([of_pixel, of_mean], axis=1)


def moved(tiles: Tensor, moves: Tensor, beyond: str) -> Tensor:
    """From bytes to floats on the same scale."""
    size = tiles.shape[-1]
    centres = (2 * torch.arange(size, device=tiles.device) + 1) / size - 1
    # This is `affine_grid`, without the matrix product that makes it slow.
    by_column, by_row, shift = moves[:, None, None].unbind(dim=-1)  # each [tiles, 1, 1, 2]
    grid = by_column * centres[:, None] + (by_row * centres[:, None, None] + shift)  # [tiles, size, size, 2]
    return F.grid_sample(tiles.float(), grid, padding_mode=beyond, align_corners=False)


def recoloured(x: Tensor, colours: Tensor) -> Tensor:
    """From floats back to bytes."""
    pixels = x.flatten(2)  # [tiles, channels, pixels]
    of_pixel, of_mean = colours.unbind(dim=1)
    offset = of_mean @ pixels.mean(dim=2, keepdim=True) + 0.5  # the half makes the cast below round
    return torch.baddbmm(offset, of_pixel, pixels).clamp_(0, 255).to(torch.uint8).view(x.shape)


def _on_device(values: Array, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32)).to(device, non_blocking=True)
