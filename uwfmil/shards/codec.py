"""Turns a canvas into the bytes of a tar member, and back."""

import io
import tempfile
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from uwfmil.core.arrays import Array
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.reasons import Rejected, Why
from uwfmil.imaging.settings import Images
from uwfmil.shards.settings import Sharding

SUFFIXES = {"png": "png", "jpeg": "jpg"}
# Another tool's shards may hold these, though a cohort may not.
FOREIGN_FORMATS = ("WEBP", "BMP", "PPM", "GIF", "JPEG2000", "AVIF")


def compress(pixels: Array, settings: Sharding, pillow_png: bool = False) -> bytes:
    """`pixels` is [channels, height, width]. `pillow_png` writes plain PNGs, which are slower to decode."""
    image = pixels[0]  # [height, width]
    if len(pixels) > 1:
        image = np.ascontiguousarray(pixels.transpose(1, 2, 0))  # [height, width, channels]

    if settings.format == "png" and not pillow_png:
        # The Up filter is undone a row at a time, and the others a pixel at a time: twice the speed for 6% more bytes.
        # Run-length matching is several times faster than zlib's default, and no larger on photographs.
        return imagecodecs.png_encode(image, filter=imagecodecs.PNG.FILTER.UP, strategy=imagecodecs.PNG.STRATEGY.RLE)

    buffer = io.BytesIO()
    if settings.format == "png":
        Image.fromarray(image).save(buffer, "PNG", compress_type=zlib.Z_RLE)
    else:
        Image.fromarray(image).save(buffer, "JPEG", quality=settings.quality)
    return buffer.getvalue()


def decompress(content: bytes) -> Array:
    """The [channels, height, width] pixels of a member that `compress` wrote."""
    if imagecodecs.png_check(content):
        image = imagecodecs.png_decode(content)
    else:
        image = np.asarray(Image.open(io.BytesIO(content)))
    return np.atleast_3d(image).transpose(2, 0, 1)


def foreign_canvas(content: bytes, settings: Images) -> Array:
    """The [channels, height, width] pixels of another tool's member.

    It goes through the decoder of a cohort's images, so that bit depth and orientation are read in the same way.
    """
    with tempfile.NamedTemporaryFile() as file:
        file.write(_in_a_cohort_format(content))
        file.flush()
        return load_canvas(Path(file.name), settings).pixels


def _in_a_cohort_format(content: bytes) -> bytes:
    """Rewrites any of FOREIGN_FORMATS as a PNG, and leaves the rest alone."""
    buffer = io.BytesIO()
    try:
        with Image.open(io.BytesIO(content), formats=FOREIGN_FORMATS) as image:
            storable = image.convert("I;16") if image.mode == "I" else image
            storable.save(buffer, "PNG", compress_level=0, exif=image.getexif())
    except Image.UnidentifiedImageError:
        return content
    except (OSError, ValueError, Image.DecompressionBombError):
        raise Rejected(Why.UNREADABLE, "truncated or damaged") from None
    return buffer.getvalue()
