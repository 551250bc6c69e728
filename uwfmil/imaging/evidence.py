"""An evidence map: where in one image a model finds reason for a higher score.

A model's score is first split among the encoder's cells (see `mil/maps/`). A cell is far wider than a small lesion, so
`sharpen` moves each cell's evidence onto the nearby details that raise the score. It moves evidence and adds none.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from uwfmil.core.arrays import Array
from uwfmil.imaging.canvas import Box, Canvas
from uwfmil.imaging.field import find_field

REVISION = 1  # raise it when maps change, and reports will not reuse those that they kept

# Lengths are in the pixels that the encoder is given.
STEP = 4  # between the points of a map
RIM = 6  # the retina's edge is the sharpest detail of any image, and is left out with the frame
# These are the standard deviations of Gaussian blurs.
DETAIL = 8  # a detail is what this blur removes
SPOT = 4  # joins the pixels of one detail
CELL = 16  # evens out neighbouring cells, whose parts are large and of opposite signs
REACH = 32  # how far a cell's evidence is moved


class NotMapped(Exception):
    """A map that a report asked for could not be made. The message says why, and names no file."""


class EvidenceMap(NamedTuple):
    """One image's evidence, on a coarse grid over its canvas.

    A value is the rise in the score if the whole canvas held as much evidence as that point. Its unit is the standard
    deviation of the model's score on held-out examples, so one scale suits all the images.
    """

    values: Array  # [rows, columns], and zero on the frame
    unmoved: Array  # the same, as the cells had it before `sharpen` moved it
    distances: Array  # [rows, columns]: from the field's centre, as a share of its radius. NaN on the frame
    box: Box  # the part of the upright original that the grid covers

    @property
    def retina(self) -> Array:
        return ~np.isnan(self.distances)

    def peak(self) -> tuple[int, int]:
        """The x and y of the strongest evidence, in the original's pixels from its top left corner."""
        rows, columns = self.values.shape
        row, column = np.unravel_index(np.where(self.retina, self.values, -np.inf).argmax(), (rows, columns))
        left, top, right, bottom = self.box
        x = left + (column + 0.5) * (right - left) / columns
        y = top + (row + 0.5) * (bottom - top) / rows
        return int(x), int(y)

    def by_ring(self, edges: tuple[float, ...]) -> Array:
        """[3, rings]: each ring's share of the retina, its evidence for the score, and its evidence against.

        `edges` are the radii between rings. Moving evidence draws it a little inwards, so it is counted where it was.
        """
        ring = np.digitize(self.distances[self.retina], edges)
        evidence = self.unmoved[self.retina] / self.unmoved.size
        weights = (np.full(len(ring), 1 / len(ring)), np.maximum(evidence, 0), np.maximum(-evidence, 0))
        return np.array([np.bincount(ring, each, minlength=len(edges) + 1) for each in weights])


def strongest(maps: Sequence[EvidenceMap]) -> int:
    """Which of an example's maps has the highest peak."""
    return int(np.argmax([each.values[each.retina].max() for each in maps]))


def sharpen(canvas: Canvas, cells: Array, gradient: Array, zoom: float) -> EvidenceMap:
    """`cells` is the cells' evidence at each pixel, [height, width]. `gradient` is the score's, like the pixels.

    `zoom` is how many of the canvas's pixels make one of the encoder's.
    """
    from scipy.ndimage import gaussian_filter, minimum_filter

    left, top, right, bottom = canvas.facts["box"]
    box = (left, top, right, bottom)
    field = canvas.kept_field or find_field(canvas.pixels, box)
    shape = (max(1, round(cells.shape[0] / (STEP * zoom))), max(1, round(cells.shape[1] / (STEP * zoom))))

    within_rim = minimum_filter(field.retina, size=2 * round(RIM * zoom) + 1, mode="nearest")
    retina = _reduced(within_rim, shape) > 0.5
    if not retina.any():  # it is all rim
        retina = _reduced(field.retina, shape) > 0

    # To first order, how far the score would fall if each detail were smoothed away.
    effect = (gradient * _details(canvas.pixels, field.retina, shape)).sum(axis=0)
    effect = gaussian_filter(_reduced(effect, shape) * retina, SPOT / STEP)

    evidence = _blurred_within(retina, _reduced(cells, shape), CELL / STEP) * retina
    values = np.minimum(evidence, 0) + _moved(np.maximum(evidence, 0), np.maximum(effect, 0), retina)
    distances = np.where(retina, _reduced(field.distances(), shape), np.nan)
    return EvidenceMap(values.astype(np.float32), evidence.astype(np.float32), distances.astype(np.float32), box)


def _reduced(values: Array, shape: tuple[int, int]) -> Array:
    """The mean in each cell of a grid of that shape."""
    picture = Image.fromarray(values.astype(np.float32))
    return np.asarray(picture.resize(shape[::-1], Image.Resampling.BOX), np.float64)


def _blurred_within(retina: Array, values: Array, blur: float) -> Array:
    """A blur of the retina alone, which the frame does not darken."""
    from scipy.ndimage import gaussian_filter

    weights = retina.astype(np.float64)
    return gaussian_filter(values * weights, blur) / np.maximum(gaussian_filter(weights, blur), 1e-9)


def _details(pixels: Array, retina: Array, shape: tuple[int, int]) -> Array:
    """What a blur takes from the pixels. The blur is made on a grid of that shape, which is many times quicker."""
    is_all_retina = _reduced(retina, shape) > 0.99
    details = []
    for channel in pixels:
        blurred = _blurred_within(is_all_retina, _reduced(channel, shape), DETAIL / STEP)
        enlarged = Image.fromarray(blurred.astype(np.float32)).resize(channel.shape[::-1], Image.Resampling.BILINEAR)
        details.append((channel - np.asarray(enlarged)) * retina)
    return np.array(details)


def _moved(evidence: Array, pull: Array, retina: Array) -> Array:
    """Shares each point's evidence among the retina within reach of it, in proportion to `pull`. The total is kept."""
    from scipy.ndimage import gaussian_filter

    def within_reach(values: Array) -> Array:
        return gaussian_filter(values, REACH / STEP, mode="constant")

    least = 1e-6 * (pull.max() or 1)  # where nothing pulls, it is shared evenly
    pull = (pull + least) * retina
    per_pull = np.divide(evidence, within_reach(pull), out=np.zeros_like(evidence), where=retina)
    return pull * within_reach(per_pull)
