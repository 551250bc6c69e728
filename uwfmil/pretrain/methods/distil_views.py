"""The views of distillation: a tile for the teacher, and the same tile, turned and exposed anew, for the student.

Neither which way up a tile lies nor how bright it is says anything of disease, so the student learns to ignore both.
It sees half of the colour tiles in grey, since a sweep may show it either.
"""

import numpy as np
from PIL import Image

from uwfmil.core.arrays import Array
from uwfmil.encoders.weights import TILE

ZOOM_CHANCE = 0.5  # the other tiles are exactly as a sweep would cut them
GREY_CHANCE = 0.5

# Each of these factors is drawn between its maximum and the inverse of that.
MAX_GAIN = 1.25
MAX_GAMMA = 1.15


def teacher_tile(pixels: Array, corner: tuple[int, int], max_zoom: float, rng: np.random.Generator) -> Array:
    """[channels, 224, 224] bytes: the crop at `corner`, or a field there up to `max_zoom` times as wide or narrow."""
    canvas_size = np.array(pixels.shape[1:])
    zoom = max_zoom ** rng.uniform(-1, 1) if rng.random() < ZOOM_CHANCE else 1
    side = min(round(TILE * zoom), *canvas_size)
    top, left = (np.array(corner) - (side - TILE) // 2).clip(0, canvas_size - side)
    field = pixels[:, top : top + side, left : left + side]
    planes = [Image.fromarray(plane).resize((TILE, TILE), Image.Resampling.BILINEAR) for plane in field]
    return np.stack([np.asarray(plane) for plane in planes])


def student_tile(tile: Array, grid_side: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The student's view, and for each of its patches the number that the same patch has in `tile`."""
    if len(tile) == 3 and rng.random() < GREY_CHANCE:
        grey = Image.fromarray(tile.transpose(1, 2, 0)).convert("L")
        tile = np.stack([np.asarray(grey)] * 3)

    gain = MAX_GAIN ** rng.uniform(-1, 1)
    gamma = MAX_GAMMA ** rng.uniform(-1, 1)
    levels = 255 * gain * np.linspace(0, 1, 256) ** gamma
    view = levels.round().clip(0, 255).astype(np.uint8)[tile]

    places = np.arange(grid_side**2).reshape(grid_side, grid_side)
    if rng.random() < 0.5:
        view = np.flip(view, axis=-1)
        places = np.flip(places, axis=-1)
    quarter_turns = int(rng.integers(4))
    return np.rot90(view, quarter_turns, axes=(1, 2)), np.rot90(places, quarter_turns).flatten()
