"""Views of one place on a retina.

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

LOCAL_SIDE = 96  # to the nearest patch
GLOBAL_SHIFT = 56  # so that the two global views always overlap
MOST_ZOOM, MOST_STRETCH = 1.35, 1.15
MOST_GAIN, MOST_CONTRAST, MOST_GAMMA = 1.35, 1.3, 1.3
BLUR_CHANCE, BLUR_SIGMAS = 0.3, (0.3, 1.2)
MASKED_SHARES = (0.1, 0.5)


def local_side(patch: int) -> int:
    return round(LOCAL_SIDE / patch) * patch


def global_view(canvas: Tensor, corner: tuple[int, int], rng: np.random.Generator) -> Array:
    return _view(canvas, corner, TILE, GLOBAL_SHIFT, rng)


def local_view(canvas: Tensor, corner: tuple[int, int], side: int, rng: np.random.Generator) -> Array:
    return _view(canvas, corner, side, (TILE - side) / 2, rng)


def _factor(most: float, rng: np.random.Generator) -> float:
    return most ** rng.uniform(-1, 1)


def _view(canvas: Tensor, corner: tuple[int, int], side: int, shift: float, rng: np.random.Generator) -> Array:
    """Centred within `shift` of the middle of the crop at `corner`."""
    field, stretch, limits = side * _factor(MOST_ZOOM, rng), _factor(MOST_STRETCH, rng), np.array(canvas.shape[1:])
    sizes = np.minimum([round(field * stretch), round(field / stretch)], limits)
    starts = np.add(corner, (TILE - sizes) / 2 + rng.uniform(-shift, shift, 2)).round().clip(0, limits - sizes)
    view = transforms.resized_crop(canvas, *starts.astype(int).tolist(), *sizes.tolist(), [side, side])
    view = transforms.to_dtype(view, torch.float32, scale=True)
    view = transforms.adjust_gamma(view, _factor(MOST_GAMMA, rng), _factor(MOST_GAIN, rng))
    view = transforms.adjust_contrast(view, _factor(MOST_CONTRAST, rng))
    if rng.random() < BLUR_CHANCE:
        view = transforms.gaussian_blur(view, [5, 5], [rng.uniform(*BLUR_SIGMAS)])
    if rng.random() < 0.5:
        view = transforms.horizontal_flip(view)
    return np.rot90(transforms.to_dtype(view, torch.uint8, scale=True).numpy(), int(rng.integers(4)), axes=(1, 2))


def block_mask(side: int, rng: np.random.Generator) -> Array:
    """[side²]: rectangles of patches, since a lone patch can be copied from its neighbours."""
    mask, wanted = np.zeros((side, side), bool), max(1, round(rng.uniform(*MASKED_SHARES) * side**2))
    while (left := wanted - mask.sum()) > 0:
        area = rng.uniform(min(4, left), left)
        height = min(max(1, round(math.sqrt(area * _factor(3, rng)))), side, left)
        width = min(max(1, int(area / height)), side)
        top, start = rng.integers(side - height + 1), rng.integers(side - width + 1)
        mask[top : top + height, start : start + width] = True
    return mask.ravel()
