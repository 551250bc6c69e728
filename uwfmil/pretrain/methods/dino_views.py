"""DINO's views of one spot on a retina.

A sweep shows the encoder tiles at one scale, where a lesion's size is part of what it is. So views keep near that
scale, and a local view is a smaller field, not a zoom. A tile has no right way up, so views are turned and flipped.
Exposure varies between visits and is jittered. Hue and polarity tell blood from exudate, and are left alone.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from uwfmil.core.arrays import Array
from uwfmil.encoders.weights import TILE

LOCAL_SIDE = 96  # pixels, to the nearest patch
GLOBAL_SHIFT = 56  # pixels, so that the two global views always overlap

# Each of these factors is drawn between its maximum and the inverse of that.
MAX_ZOOM = 1.35
MAX_STRETCH = 1.15
MAX_GAIN = 1.35
MAX_CONTRAST = 1.3
MAX_GAMMA = 1.3
MAX_BLOCK_ASPECT = 3

BLUR_CHANCE = 0.3
BLUR_SIGMAS = (0.3, 1.2)
MIN_MASKED_SHARE = 0.1
MAX_MASKED_SHARE = 0.5


def local_side(patch_size: int) -> int:
    return round(LOCAL_SIDE / patch_size) * patch_size


def global_view(canvas: Tensor, corner: tuple[int, int], rng: np.random.Generator) -> Array:
    return _view(canvas, corner, TILE, GLOBAL_SHIFT, rng)


def local_view(canvas: Tensor, corner: tuple[int, int], side: int, rng: np.random.Generator) -> Array:
    return _view(canvas, corner, side, (TILE - side) / 2, rng)


def _random_factor(maximum: float, rng: np.random.Generator) -> float:
    return maximum ** rng.uniform(-1, 1)


def _view(canvas: Tensor, corner: tuple[int, int], side: int, shift: float, rng: np.random.Generator) -> Array:
    """[channels, side, side] bytes, centred within `shift` pixels of the middle of the crop at `corner`."""
    field = side * _random_factor(MAX_ZOOM, rng)
    stretch = _random_factor(MAX_STRETCH, rng)
    canvas_size = np.array(canvas.shape[1:])
    size = np.minimum([round(field * stretch), round(field / stretch)], canvas_size)  # height and width
    offset = (TILE - size) / 2 + rng.uniform(-shift, shift, 2)
    top, left = np.add(corner, offset).round().clip(0, canvas_size - size).astype(int).tolist()
    view = transforms.resized_crop(canvas, top, left, *size.tolist(), [side, side])

    view = transforms.to_dtype(view, torch.float32, scale=True)
    view = transforms.adjust_gamma(view, _random_factor(MAX_GAMMA, rng), _random_factor(MAX_GAIN, rng))
    view = transforms.adjust_contrast(view, _random_factor(MAX_CONTRAST, rng))
    if rng.random() < BLUR_CHANCE:
        view = transforms.gaussian_blur(view, [5, 5], [rng.uniform(*BLUR_SIGMAS)])
    if rng.random() < 0.5:
        view = transforms.horizontal_flip(view)
    view = transforms.to_dtype(view, torch.uint8, scale=True)
    quarter_turns = int(rng.integers(4))
    return np.rot90(view.numpy(), quarter_turns, axes=(1, 2))


def block_mask(side: int, rng: np.random.Generator) -> Array:
    """[side²]: which patches are hidden. They form rectangles, as a lone one could be copied from its neighbours."""
    mask = np.zeros((side, side), bool)
    wanted = max(1, round(rng.uniform(MIN_MASKED_SHARE, MAX_MASKED_SHARE) * side**2))
    while mask.sum() < wanted:
        remaining = wanted - mask.sum()
        area = rng.uniform(min(4, remaining), remaining)
        aspect = _random_factor(MAX_BLOCK_ASPECT, rng)
        height = min(max(1, round(math.sqrt(area * aspect))), side, remaining)
        width = min(max(1, int(area / height)), side)
        top = rng.integers(side - height + 1)
        left = rng.integers(side - width + 1)
        mask[top : top + height, left : left + width] = True
    return mask.ravel()
