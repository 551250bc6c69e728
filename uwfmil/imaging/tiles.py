"""Cuts a canvas into a bag of tiles."""

import math
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.imaging.canvas import BLACK
from uwfmil.imaging.settings import Tiles


class Layout(NamedTuple):
    coords: Array  # [tiles, 2]: x and y of the top left corner on the canvas
    places: Array  # [tiles, 2]: column and row in the grid
    black: Array  # [tiles]: the share of pixels that are frame
    canvas: Array  # [2]: width and height


def offsets(length: int, how: Tiles) -> list[int]:
    room, stride = max(0, length - how.size), round(how.size * (1 - how.overlap))
    if how.cover:  # as many as it takes, spread evenly from edge to edge
        return np.linspace(0, room, math.ceil(room / stride) + 1).round().astype(int).tolist()
    return list(range(0, room + 1, stride))


def cut(pixels: Array, how: Tiles) -> tuple[list[Array], Layout]:
    """Row by row. The tiles are views of `pixels`."""
    _, height, width = pixels.shape
    if min(height, width) < how.size:
        pixels = np.pad(pixels, ((0, 0), (0, max(0, how.size - height)), (0, max(0, how.size - width))))
    grid = np.array(
        [(x, y, c, r) for r, y in enumerate(offsets(height, how)) for c, x in enumerate(offsets(width, how))]
    )
    tiles = [pixels[:, y : y + how.size, x : x + how.size] for x, y, _, _ in grid]
    lit = np.array([np.count_nonzero(tile.max(axis=0) > BLACK) for tile in tiles])
    black = 1 - lit / how.size**2
    kept = np.flatnonzero(black <= max(how.max_black, black.min()))  # a bag is never empty
    grid = grid[kept].astype(np.int32)
    layout = Layout(grid[:, :2], grid[:, 2:], black[kept].astype(np.float32), np.array([width, height], np.int32))
    return [tiles[index] for index in kept], layout
