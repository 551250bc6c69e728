"""TIFF pixels, in the layouts that exports use."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from uwfmil.core.arrays import Array
from uwfmil.imaging.reasons import Rejected, Why
from uwfmil.imaging.samples import check_size, depth_in_use, from_samples
from uwfmil.imaging.settings import Decoding

# tifffile's complaints name the file, and a file's name can be a patient's.
logging.getLogger("tifffile").disabled = True


def read_tiff(path: Path, how: Decoding) -> tuple[Image.Image, int]:
    """The picture, and its orientation."""
    with tifffile.TiffFile(path) as tiff:
        series = _picture_series(tiff)
        page = series.keyframe
        check_size(page.imagewidth, page.imagelength)
        if page.photometric.name not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "YCBCR"):
            raise Rejected(Why.UNSUPPORTED, f"{page.photometric.name} TIFF", "export it as RGB or grey")
        samples = _colour_samples(series.asarray() if series.size > page.size else page.asarray(), page)
        if page.photometric.name == "PALETTE":
            samples, bits = page.colormap.T[samples], 16
        elif page.bitspersample == 16:
            bits = depth_in_use(samples, how, page.tags.valueof("MaxSampleValue"))
        else:
            bits = page.bitspersample
        image = from_samples(samples, bits, invert=page.photometric.name == "MINISWHITE")
        return image, int(page.tags.valueof("Orientation", 1))


def _area(series: Any) -> int:
    return int(series.keyframe.imagewidth * series.keyframe.imagelength)


def _picture_series(tiff: Any) -> Any:
    """The largest, beside which only thumbnails and masks may lie. Some exports store red and green as two pages."""
    main, *others = sorted(tiff.series, key=lambda series: (-_area(series), series.keyframe.is_mask))
    if main.size == main.keyframe.size and (tiff.imagej_metadata or {}).get("images", 1) > 1:
        raise Rejected(Why.UNREADABLE, "truncated or damaged")  # tifffile would give the pages that are left
    rivals = [each for each in others if not each.keyframe.subfiletype & 0b101 and 4 * _area(each) > _area(main)]
    if rivals or (main.size > main.keyframe.size and (main.axes != "CYX" or main.shape[0] > 3)):
        raise Rejected(Why.UNSUPPORTED, "a TIFF of several images", "export one image a file")
    return main


def _has_alpha(page: Any) -> bool:
    return any(extra != 0 for extra in page.extrasamples)


def _colour_samples(samples: Array, page: Any) -> Array:
    if samples.ndim == 3 and page.axes != "YXS":
        samples = np.moveaxis(samples, 0, -1)
    if page.photometric.name == "YCBCR" and page.compression.name != "JPEG":
        return np.asarray(Image.merge("YCbCr", [Image.fromarray(samples[..., c]) for c in range(3)]).convert("RGB"))
    # A second sample is the green laser, unless it is marked as alpha, or is as flat as an opaque one.
    if samples.shape[2:] == (2,) and (_has_alpha(page) or samples[..., 1].min() == samples[..., 1].max() > 0):
        return samples[..., 0]
    return samples


def has_more_than_its_picture(path: Path) -> bool:
    with suppress(Exception), tifffile.TiffFile(path) as tiff:  # a damaged one is rejected when it is decoded
        first = tiff.pages.first
        return len(tiff.pages) > 1 or bool(first.subifds) or (first.samplesperpixel == 2 and _has_alpha(first))
    return False
