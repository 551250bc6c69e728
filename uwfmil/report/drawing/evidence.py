"""Evidence maps, drawn over the whole original image in its own colours, on one scale for all images."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image
from scipy.ndimage import gaussian_filter

from uwfmil.core.arrays import Array
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.evidence import EvidenceMap
from uwfmil.imaging.field import find_retina, without_lettering
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing.heatmaps import backdrop
from uwfmil.report.drawing.legends import Legend, with_legend
from uwfmil.report.drawing.style import short

# In the unit of an `EvidenceMap`. Less than QUIET is not tinted, and more than STRONG is tinted no further.
QUIET = 8
STRONG = 50
STRONG_AGAINST = 25  # evidence against is not gathered onto details, so it never runs as high
SPOT_BLUR = 1 / 120  # of the longer side: a spot then has about one size and strength, whatever the canvas's size
TINT = "cyan"  # no retina has either colour
TINT_AGAINST = "darkviolet"
OPACITY = 0.7
WITHHELD_BLUR = 1 / 40  # of the longer side: no letter can be read through it
MAX_BRIGHTENING = 3
RETINA_LEVEL = 0.5  # the brightness to which a dark retina's median is raised


class Photograph(NamedTuple):
    """The picture that a map is drawn over."""

    colours: Array  # [height, width, 3], from 0 to 1. All black where it is withheld
    retina: Array  # [height, width], False on the frame
    scale: float  # its pixels for each of the original's
    is_withheld: bool  # details of the patient are burned into it


def photograph(path: str, images: Images, size: int) -> Photograph:
    """The whole upright image, `size` pixels on its long side."""
    changes = {"size": size, "keep_aspect": True, "crop_to_retina": False, "colour": "rgb", "fast_colour": True}
    whole = images.uncut().model_copy(update=changes)
    canvas = load_canvas(Path(path), whole)
    scale = size / max(canvas.facts["width"], canvas.facts["height"])
    pixels = without_lettering(canvas.pixels)
    colours = pixels.transpose(1, 2, 0) / 255
    if not canvas.is_shareable:
        return Photograph(np.zeros_like(colours), backdrop(path, whole, size).retina, scale, is_withheld=True)

    retina = find_retina(pixels)
    median, brightest = np.maximum(np.quantile(colours.max(axis=2)[retina], [0.5, 0.99]), 1e-3)
    brightening = np.clip(min(RETINA_LEVEL / median, 1 / brightest), 1, MAX_BRIGHTENING)  # or a lesion would burn out
    return Photograph(np.minimum(colours * brightening, 1), retina, scale, is_withheld=False)


def tinted(under: Photograph, evidence: EvidenceMap | None) -> Array:
    """[height, width, 3], uint8."""
    colours = under.colours
    if evidence is not None:
        values = gaussian_filter(evidence.values, SPOT_BLUR * max(evidence.values.shape))
        for tint, amounts, strong in ((TINT_AGAINST, -values, STRONG_AGAINST), (TINT, values, STRONG)):
            strength = np.clip((amounts - QUIET) / (strong - QUIET), 0, 1)
            opacity = OPACITY * _placed(under, evidence, strength)[..., None]
            colours = (1 - opacity) * colours + opacity * np.array(to_rgb(tint))
    return np.rint(255 * colours).astype(np.uint8)


def _placed(under: Photograph, evidence: EvidenceMap, strength: Array) -> Array:
    """From the map's grid to the photograph's pixels, and zero on the frame."""
    strength = strength * evidence.retina
    left, top, right, bottom = (round(edge * under.scale) for edge in evidence.box)
    size = (max(1, right - left), max(1, bottom - top))
    whole = Image.new("F", under.retina.shape[::-1])
    whole.paste(Image.fromarray(strength.astype(np.float32)).resize(size, Image.Resampling.BILINEAR), (left, top))
    placed = np.asarray(whole)
    if under.is_withheld:
        placed = gaussian_filter(placed, WITHHELD_BLUR * max(placed.shape))
    return placed * under.retina


def evidence_picture(path: str, images: Images, evidence: EvidenceMap, subject: str, size: int) -> Array:
    """One image's map over its legend, as [height, width, 3]. `subject` is what the evidence is for."""
    picture = tinted(photograph(path, images, size), evidence)
    return with_legend(picture, legend_for(subject))


def legend_for(subject: str) -> Legend:
    return Legend(
        (TINT_AGAINST, "dimgrey", TINT), f"evidence for {short(subject)}", ("against", "little or none", "for")
    )
