"""Cuts a canvas into a bag of tiles."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.imaging.canvas import BLACK
from uwfmil.imaging.settings import Tiles

# The names that a Layout's fields are stored under, in their order.
LAYOUT_ARRAYS = ("coords", "places", "black", "canvas")


class Layout(NamedTuple):
    """Where each tile of a bag lies on its canvas."""

    coords: Array  # [tiles, 2]: x and y of the top left corner, in pixels
    positions: Array  # [tiles, 2]: column and row in the grid of tiles
    black: Array  # [tiles]: the share of pixels that are frame
    canvas: Array  # [2]: width and height

    def to_arrays(self) -> dict[str, Array]:
        return dict(zip(LAYOUT_ARRAYS, self, strict=True))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Layout":
        return cls(*(arrays[name] for name in LAYOUT_ARRAYS))


def offsets(length: int, settings: Tiles) -> list[int]:
    """Where tiles start along one side of a canvas."""
    last_start = max(0, length - settings.size)
    if not settings.are_spread(length):
        return list(range(0, last_start + 1, settings.stride))
    count = math.ceil(last_start / settings.stride) + 1
    return np.linspace(0, last_start, count).round().astype(int).tolist()


def cut(pixels: Array, settings: Tiles) -> tuple[list[Array], Layout]:
    """The tiles of a [channels, height, width] canvas, row by row. They are views of `pixels`."""
    _, height, width = pixels.shape
    size = settings.size
    if min(height, width) < size:
        below = max(0, size - height)
        beside = max(0, size - width)
        pixels = np.pad(pixels, ((0, 0), (0, below), (0, beside)))

    tiles = []
    coords = []
    positions = []
    lefts = offsets(width, settings)
    for row, top in enumerate(offsets(height, settings)):
        for column, left in enumerate(lefts):
            tiles.append(pixels[:, top : top + size, left : left + size])
            coords.append((left, top))
            positions.append((column, row))

    lit = np.array([np.count_nonzero(tile.max(axis=0) > BLACK) for tile in tiles])
    black = 1 - lit / size**2
    max_black = max(settings.max_black, black.min())  # so that a bag is never empty
    kept = np.flatnonzero(black <= max_black)
    layout = Layout(
        coords=np.array(coords, np.int32)[kept],
        positions=np.array(positions, np.int32)[kept],
        black=black[kept].astype(np.float32),
        canvas=np.array([width, height], np.int32),
    )
    return [tiles[index] for index in kept], layout
