"""A canvas as the bytes of a shard's member, and back."""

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
OTHER_FORMATS = ("WEBP", "BMP", "PPM", "GIF", "JPEG2000", "AVIF")  # that a foreign shard may hold, and a cohort may not


def compressed(pixels: Array, settings: Sharding, first_format: bool = False) -> bytes:
    """From [channels, height, width]."""
    plane = pixels[0] if len(pixels) == 1 else np.ascontiguousarray(pixels.transpose(1, 2, 0))
    if settings.format == "png" and not first_format:
        # The Up filter is undone a row at a time, and the others a pixel at a time: twice the speed for 6% more bytes.
        # Run-length matching is several times faster than zlib's default, and no larger on photographs.
        return imagecodecs.png_encode(plane, filter=imagecodecs.PNG.FILTER.UP, strategy=imagecodecs.PNG.STRATEGY.RLE)
    buffer = io.BytesIO()
    options = {"compress_type": zlib.Z_RLE} if settings.format == "png" else {"quality": settings.quality}
    Image.fromarray(plane).save(buffer, settings.format.upper(), **options)
    return buffer.getvalue()


def decompressed(content: bytes) -> Array:
    """What `compressed` was given."""
    is_png = imagecodecs.png_check(content)
    plane = imagecodecs.png_decode(content) if is_png else np.asarray(Image.open(io.BytesIO(content)))
    return np.atleast_3d(plane).transpose(2, 0, 1)


def foreign_canvas(content: bytes, settings: Images) -> Array:
    """Through the decoder that every other image goes through, so that depth and orientation are read alike."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(_in_a_known_format(content))
        file.flush()
        return load_canvas(Path(file.name), settings).pixels


def _in_a_known_format(content: bytes) -> bytes:
    buffer = io.BytesIO()
    try:
        with Image.open(io.BytesIO(content), formats=OTHER_FORMATS) as image:
            plain = image.convert("I;16") if image.mode == "I" else image
            plain.save(buffer, "PNG", compress_level=0, exif=image.getexif())
    except Image.UnidentifiedImageError:
        return content
    except (OSError, ValueError, Image.DecompressionBombError):
        raise Rejected(Why.UNREADABLE, "truncated or damaged") from None
    return buffer.getvalue()
