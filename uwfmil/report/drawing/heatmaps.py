"""The tiles' attention, drawn over an image in its own proportions.

The black frame's pixels are not tinted, and tiles that are nearly all frame are left out.
How much a head gives to the frame is a figure of the shortcut audit.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.ndimage import grey_closing, grey_opening

from uwfmil.cohort.cohort import UsableImage
from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.imaging.canvas import BLACK, load_canvas
from uwfmil.imaging.field import without_lettering
from uwfmil.imaging.pixels import content_hash
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing.legends import Legend, colour_map, with_legend
from uwfmil.report.results.attention import FRAME_TILE

DOUBLINGS = 3  # the fixed scale runs from an eighth of a uniform share to eight times it
OPACITY = 0.5
RETINA_LEVEL = 0.55  # the brightness at which the retina's median is drawn


class TileValues(NamedTuple):
    """A number for each tile of one image, and where the tiles lie."""

    values: Array  # [tiles]
    coords: Array  # [tiles, 2]: x and y of the top left corner on the canvas
    tile_size: int
    canvas: Array  # [2]: width and height


class Backdrop(NamedTuple):
    """The picture that a heatmap is drawn over. It is grey, so that colour means the tiles' values alone."""

    grey: Array  # [height, width], uint8
    retina: Array  # [height, width], False on the frame


class View(NamedTuple):
    """A colour scale for the tiles' values."""

    scaled: Callable[[Array], Array]  # the values of an image's retinal tiles, to the range 0 to 1
    legend: Legend


def _min_max(weights: Array) -> Array:
    span = np.ptp(weights)
    if span == 0:
        return np.full(len(weights), 0.5)
    return (weights - weights.min()) / span


def _against_uniform(weights: Array) -> Array:
    mean = weights.mean() or 1
    doublings = np.log2(np.maximum(weights / mean, 1e-9))
    return np.clip(0.5 + doublings / (2 * DOUBLINGS), 0, 1)


MIN_MAX = View(_min_max, Legend("viridis", "attention within the image", ("least", "", "most")))
FIXED = View(_against_uniform, Legend("coolwarm", "attention against a uniform share", ("1/8", "uniform", "8×")))


def heatmap_picture(path: str, images: Images, tiles: TileValues, size: int) -> Array:
    """One image's two views of attention side by side, each over its legend, as [height, width, 3]."""
    under = backdrop(path, images, size)
    return np.hstack([with_legend(overlay(under, tiles, view), view.legend) for view in (MIN_MAX, FIXED)])


def backdrop(path: str, images: Images, size: int = 384) -> Backdrop:
    """The part of the image that the canvas shows, `size` pixels on its long side."""
    small = images.model_copy(update={"size": size, "keep_aspect": True, "colour": "grey"})
    canvas = load_canvas(Path(path), small)
    grey = without_lettering(canvas.pixels)[0]
    lit = grey > BLACK
    if canvas.is_shareable:
        # Opening removes specks and lettering on the frame.
        return Backdrop(grey, grey_opening(lit, size=_odd(size / 64)))
    # Details of the patient are burned in. The picture is withheld, and its outline is too coarse to hold a letter.
    outline = grey_opening(grey_closing(lit, size=_odd(size / 20)), size=_odd(size / 8))
    return Backdrop(np.zeros_like(grey), outline)


def _odd(width: float) -> int:
    return 2 * int(width / 2) + 1


def overlay(under: Backdrop, tiles: TileValues, view: View) -> Array:
    """[height, width, 3], uint8."""
    retinal = _retinal_tiles(tiles, under.retina)
    heat = painted(retinal._replace(values=view.scaled(retinal.values)), under.grey.shape)
    is_tinted = under.retina & ~np.isnan(heat)

    picture = _evenly_lit(under.grey)[..., None].repeat(3, axis=2)
    colours = colour_map(view.legend)(heat[is_tinted])[:, :3]
    picture[is_tinted] = (1 - OPACITY) * picture[is_tinted] + OPACITY * colours
    return (255 * picture).astype(np.uint8)


def _retinal_tiles(tiles: TileValues, retina: Array) -> TileValues:
    """Without the tiles that are nearly all frame. If that is all of them, those with the most retina stay."""
    frame_shares = np.ones(len(tiles.values))
    for index, region in enumerate(_regions(tiles, retina.shape)):
        if retina[region].size:
            frame_shares[index] = 1 - retina[region].mean()
    kept = (frame_shares < FRAME_TILE) | (frame_shares == frame_shares.min())
    return tiles._replace(values=tiles.values[kept], coords=tiles.coords[kept])


def _regions(tiles: TileValues, shape: tuple[int, ...]) -> list[tuple[slice, slice]]:
    """The rows and columns that each tile covers in a picture of that shape."""
    height, width = shape
    scale = np.array([width, height]) / tiles.canvas
    regions = []
    for corner in tiles.coords:
        left, top = np.rint(corner * scale).astype(int)
        right, bottom = np.rint((corner + tiles.tile_size) * scale).astype(int)
        regions.append((slice(top, bottom), slice(left, right)))
    return regions


def painted(tiles: TileValues, shape: tuple[int, ...]) -> Array:
    """Each pixel's mean over the tiles that hold it, and NaN where none does."""
    total = np.zeros(shape)
    count = np.zeros(shape)
    for value, region in zip(tiles.values, _regions(tiles, shape), strict=True):
        total[region] += value
        count[region] += 1
    return np.where(count > 0, total / np.maximum(count, 1), np.nan)


def _evenly_lit(grey: Array) -> Array:
    """From 0 to 1, scaled by the retina's median. By its maximum, an eye with bright lesions would be drawn darker."""
    lit = grey[grey > BLACK]
    if not lit.size:
        return np.zeros(grey.shape)
    return np.clip(grey * (RETINA_LEVEL / np.median(lit)), 0, 1)


def unchanged_path(image: UsableImage) -> str:
    path = image.file.path
    if content_hash(Path(path)) != image.facts["sha256"]:
        raise InputError("An image has been replaced since it was tested; run the sweep again.")
    return path
