"""Finds crops that hold enough retina."""

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.encoders.weights import TILE
from uwfmil.imaging.canvas import BLACK

DRAWS = 12  # tries for each crop that is wanted


def find_crops(pixels: Array, count: int, max_black: float, rng: np.random.Generator) -> list[tuple[int, int]]:
    """The top and left of each. Fewer than `count` where the image is nearly all black."""
    plane, corners = pixels[0] if len(pixels) == 1 else pixels.max(axis=0), []
    for y, x in rng.integers(0, np.array(plane.shape) - TILE + 1, (count * DRAWS, 2)).tolist():
        if np.count_nonzero(plane[y : y + TILE, x : x + TILE] <= BLACK) <= max_black * TILE**2:
            corners.append((y, x))
            if len(corners) == count:
                break
    return corners
