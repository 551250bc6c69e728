"""TIFF pixels, in the layouts that exports use."""

import logging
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
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength)
        if page.photometric.name not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "YCBCR"):
            raise Rejected(Why.UNSUPPORTED, f"{page.photometric.name} TIFF", "export it as RGB or grey")
        samples = _tiff_samples(tiff.series[0].asarray() if _is_channel_stack(tiff) else page.asarray(), page)
        if page.photometric.name == "PALETTE":
            samples, bits = page.colormap.T[samples], 16
        elif page.bitspersample == 16:
            bits = depth_in_use(samples, how, page.tags.valueof("MaxSampleValue"))
        else:
            bits = page.bitspersample
        image = from_samples(samples, bits, invert=page.photometric.name == "MINISWHITE")
        return image, int(page.tags.valueof("Orientation", 1))


def _is_channel_stack(tiff: Any) -> bool:
    """Some exports store red and green as two pages. Longer stacks are not one picture."""
    series = tiff.series[0]
    if len(series.shape) == 2 and (tiff.imagej_metadata or {}).get("images", 1) > 1:
        raise Rejected(Why.UNREADABLE, "truncated or damaged")  # tifffile would give the pages that are left
    if series.shape == series.keyframe.shape:
        return False
    if series.axes != "CYX" or series.shape[0] > 3:
        raise Rejected(Why.UNSUPPORTED, "a TIFF of several images", "export one image a file")
    return True


def _tiff_samples(samples: Array, page: Any) -> Array:
    axes, photometric = page.axes, page.photometric.name
    if samples.ndim == 3 and axes != "YXS":
        samples = np.moveaxis(samples, 0, -1)
    if photometric == "YCBCR" and page.compression.name != "JPEG":
        return np.asarray(Image.merge("YCbCr", [Image.fromarray(samples[..., c]) for c in range(3)]).convert("RGB"))
    if samples.ndim == 3 and samples.shape[2] == 2 and samples[..., 1].min() == samples[..., 1].max() > 0:
        return samples[..., 0]  # an opaque alpha channel, not the green laser
    return samples
