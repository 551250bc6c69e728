"""The field: the part of an image that shows retina, with a centre and a radius.

The centre is the retina's centroid. The radius is that of a disc with the retina's area, in the original image's
proportions, so it suits a circle, a circle that is cut at top and bottom, and an ultra-widefield oval alike. Within a
share r of the radius lies about r squared of the retina, and a field that is no circle reaches beyond 1.
"""

import math
from typing import NamedTuple

import numpy as np

from uwfmil.core.arrays import Array

BLACK = 10  # this grey level or less is frame, not retina
LETTERING = 1 / 64  # of the longer side: what is lit and thinner than this is a speck or text on the frame
MIN_PIECE = 0.1  # of the retina: a smaller piece that stands apart may be a block of bold text

Box = tuple[int, int, int, int]  # left, top, right and bottom


class Field(NamedTuple):
    """Where the retina lies on a canvas."""

    retina: Array  # [height, width], False on the frame
    centre: tuple[float, float]  # x and y, in pixels from the canvas's top left corner
    radius: tuple[float, float]  # along x and y. They differ where the canvas is not in the original's proportions

    def distances(self) -> Array:
        """[height, width]: each pixel's distance from the centre, as a share of the radius."""
        height, width = self.retina.shape
        across = (np.arange(width) + 0.5 - self.centre[0]) / self.radius[0]
        down = (np.arange(height) + 0.5 - self.centre[1]) / self.radius[1]
        return np.hypot(across[None, :], down[:, None])


def find_field(pixels: Array, box: Box) -> Field:
    """`pixels` is a canvas, [channels, height, width]. `box` is the part of the original that it shows."""
    retina = find_retina(pixels)
    rows, columns = np.nonzero(retina)
    centre = (float(columns.mean()) + 0.5, float(rows.mean()) + 0.5)

    left, top, right, bottom = box
    height, width = retina.shape
    pixel_width = (right - left) / width  # in the original's pixels
    pixel_height = (bottom - top) / height
    radius = math.sqrt(len(rows) * pixel_width * pixel_height / math.pi)
    return Field(retina, centre, (radius / pixel_width, radius / pixel_height))


def find_retina(pixels: Array) -> Array:
    """[height, width], and never empty. A dark patch within the retina, such as a haemorrhage, is retina too."""
    from scipy import ndimage

    lit = pixels.max(axis=0) > BLACK
    retina = ndimage.grey_opening(lit, size=lettering_width(max(lit.shape)))
    if not retina.any():  # too dark, or too thin, to tell from the frame
        return np.ones_like(lit)
    return ndimage.binary_fill_holes(retina)


def without_lettering(pixels: Array) -> Array:
    """A canvas with its frame made black, for a picture that may be shared. An export can name the patient there."""
    from scipy import ndimage

    pieces, _ = ndimage.label(find_retina(pixels))  # the frame is number 0
    areas = np.bincount(pieces.ravel())
    areas[0] = 0
    is_kept = areas >= min(MIN_PIECE * areas.sum(), areas.max())
    return pixels * is_kept[pieces]


def lettering_width(longer_side: int) -> int:
    """In pixels. It is odd, so that nothing shifts."""
    return 2 * int(LETTERING * longer_side / 2) + 1
