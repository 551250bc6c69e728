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
from uwfmil.imaging.samples import (
    alpha_mask,
    check_size,
    depth_in_use,
    from_samples,
    on_black,
    without_hidden_colour,
)
from uwfmil.imaging.settings import Decoding

# tifffile's complaints name the file, and a file's name can be a patient's.
logging.getLogger("tifffile").disabled = True

PHOTOMETRICS = ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "YCBCR")
THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType


def read_tiff(path: Path, settings: Decoding) -> tuple[Image.Image, int]:
    """The picture, and its EXIF orientation."""
    with tifffile.TiffFile(path) as tiff:
        series = _picture_series(tiff)
        page = series.keyframe
        check_size(page.imagewidth, page.imagelength)
        if page.photometric.name not in PHOTOMETRICS:
            raise Rejected(Why.UNSUPPORTED, f"{page.photometric.name} TIFF", "export it as RGB or grey")
        has_several_pages = series.size > page.size
        samples = series.asarray() if has_several_pages else page.asarray()
        if samples.ndim == 3 and page.axes != "YXS":
            samples = np.moveaxis(samples, 0, -1)  # to [height, width, channels]
        return _picture(samples, page, settings), int(page.tags.valueof("Orientation", 1))


def _area(series: Any) -> int:
    return int(series.keyframe.imagewidth * series.keyframe.imagelength)


def _picture_series(tiff: Any) -> Any:
    """The largest, beside which only thumbnails and masks may lie. Some exports store red and green as two pages."""
    main, *others = sorted(tiff.series, key=lambda series: (-_area(series), series.keyframe.is_mask))
    has_several_pages = main.size > main.keyframe.size
    declared_pages = (tiff.imagej_metadata or {}).get("images", 1)
    if declared_pages > 1 and not has_several_pages:
        raise Rejected(Why.UNREADABLE, "truncated or damaged")  # tifffile would give the pages that are left

    unmarked = [series for series in others if not series.keyframe.subfiletype & THUMBNAIL_OR_MASK]
    has_second_picture = any(4 * _area(series) > _area(main) for series in unmarked)
    pages_are_channels = main.axes == "CYX" and main.shape[0] <= 3
    if has_second_picture or (has_several_pages and not pages_are_channels):
        raise Rejected(Why.UNSUPPORTED, "a TIFF of several images", "export one image a file")
    return main


def _picture(samples: Array, page: Any, settings: Decoding) -> Image.Image:
    colours = _colour_samples(samples, page)
    alpha_channel = _alpha_channel(page)
    if alpha_channel is not None:
        colours = without_hidden_colour(colours, samples[..., alpha_channel])

    bits = page.bitspersample
    if page.photometric.name == "PALETTE":
        image = from_samples(page.colormap.T[colours], 16)
    else:
        if bits == 16:
            bits = depth_in_use(colours, settings, page.tags.valueof("MaxSampleValue"))
        image = from_samples(colours, bits, invert=page.photometric.name == "MINISWHITE")

    is_premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples  # so already on black
    if alpha_channel is None or is_premultiplied:
        return image
    return on_black(image, alpha_mask(samples[..., alpha_channel], bits))


def _alpha_channel(page: Any) -> int | None:
    first_extra = page.samplesperpixel - len(page.extrasamples)
    for channel, meaning in enumerate(page.extrasamples, first_extra):
        if meaning != tifffile.EXTRASAMPLE.UNSPECIFIED:
            return channel
    return None


def _colour_samples(samples: Array, page: Any) -> Array:
    if samples.ndim == 2:
        return samples
    if page.photometric.name == "YCBCR" and page.compression.name != "JPEG":
        planes = [Image.fromarray(samples[..., channel]) for channel in range(3)]
        return np.asarray(Image.merge("YCbCr", planes).convert("RGB"))
    if samples.shape[2] == 2:
        # A second sample is the green laser, unless it is marked as alpha, or is as flat as an opaque one.
        second = samples[..., 1]
        if _alpha_channel(page) is not None or second.min() == second.max() > 0:
            return samples[..., 0]
    return samples[..., :3]


def tiff_extras(path: Path) -> tuple[bool, bool]:
    """Whether it has several pages, and whether its picture has alpha."""
    with suppress(Exception), tifffile.TiffFile(path) as tiff:  # a damaged one is rejected when it is decoded
        if len(tiff.pages) == 1 and not tiff.pages.first.subifds:
            return False, _alpha_channel(tiff.pages.first) is not None
        return True, any(_alpha_channel(series.keyframe) is not None for series in tiff.series)
    return False, False
