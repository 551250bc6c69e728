"""Turns an image file into the canvas that is cut into tiles, with the facts that checks need about it."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.imaging.field import BLACK, Box, Field, find_field
from uwfmil.imaging.pixels import Draft, open_picture
from uwfmil.imaging.reasons import Rejected, Why
from uwfmil.imaging.repeats import THUMBNAIL, signature_of
from uwfmil.imaging.resize import resize_grey
from uwfmil.imaging.settings import Images


class Canvas(NamedTuple):
    """An image at the size and in the colours that the settings ask for."""

    pixels: Array  # [channels, height, width], uint8
    signature: Array  # by which repeats are found
    facts: Json  # see `load_canvas`
    kept_field: Field | None = None  # where only a part is kept: the whole eye's centre and radius, and that part

    @property
    def is_shareable(self) -> bool:
        """False where a DICOM file says that details of the patient are burned into its pixels."""
        return not self.facts.get("burned_in")


def load_canvas(path: Path, settings: Images) -> Canvas:
    image, (width, height), burned_in = open_picture(path, settings, draft_for(settings))

    box = (0, 0, width, height)
    if settings.crop_to_retina:
        box = _retina_box(image)
        image = image.crop(box)

    size = _canvas_size(box, settings)
    if settings.colour == "grey" and settings.fast_decode:
        # Grey before the resize, which then has a third of the work.
        image = Image.fromarray(resize_grey(np.asarray(_grey(image)), *size))
    else:
        image = image.resize(size, Image.Resampling.BILINEAR)

    grey = _grey(image)
    thumbnail = np.asarray(grey.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX, reducing_gap=1))
    if thumbnail.max() <= BLACK or np.ptp(thumbnail) <= 2:
        raise _blank()

    pixels = _channels(image, grey, settings.colour)
    facts = {
        "width": width,  # of the original
        "height": height,
        "box": list(box),  # the part of the original that is on the canvas
        "black": float((thumbnail <= BLACK).mean()),  # the share that is frame
        "digest": hashlib.sha256(pixels.data).hexdigest()[:24],  # the same for exact copies in any format
    }
    if burned_in is not None:
        facts["burned_in"] = burned_in
    signature = signature_of(thumbnail, BLACK)
    if not settings.keeps_a_part:
        return Canvas(pixels, signature, facts)
    # Last, so that copies and repeats are known by the whole image, whichever part is kept.
    # The rest is black, like the frame. What is kept stays where it was, at the same scale.
    field = find_field(pixels, box)
    is_kept = _is_kept(field.distances(), settings)
    return Canvas(pixels * is_kept, signature, facts, field._replace(retina=field.retina & is_kept))


def _is_kept(distances: Array, settings: Images) -> Array:
    is_kept = distances >= settings.keep_beyond
    if settings.keep_within is not None:
        is_kept &= distances < settings.keep_within
    return is_kept


def draft_for(settings: Images) -> Draft | None:
    """How a JPEG is decoded. None where that is in full."""
    if not settings.fast_decode:
        return None
    # A crop is enlarged afterwards, so it needs every pixel of the original.
    if settings.size == "native" or settings.crop_to_retina:
        return None
    if settings.colour == "grey":
        return Draft("L", settings.size)
    if settings.fast_colour:
        # With pixels to spare, since a JPEG's colours are often stored at half its resolution.
        return Draft("RGB", settings.size * 3 // 2)
    return None


def _blank() -> Rejected:
    return Rejected(Why.BLANK, "black or one flat colour")


def _grey(image: Image.Image) -> Image.Image:
    if image.mode == "L":
        return image  # `convert` would copy it
    return image.convert("L")


def _canvas_size(box: Box, settings: Images) -> tuple[int, int]:
    left, top, right, bottom = box
    width = right - left
    height = bottom - top
    if settings.size == "native":
        return width, height
    if not settings.keep_aspect:
        return settings.size, settings.size
    scale = settings.size / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def _retina_box(image: Image.Image) -> Box:
    lit = np.asarray(_grey(image)) > BLACK
    if not lit.any():
        raise _blank()
    left, right = _lit_span(lit.sum(axis=0))
    top, bottom = _lit_span(lit.sum(axis=1))
    return left, top, right, bottom


def _lit_span(lit_counts: Array) -> tuple[int, int]:
    """The rows or columns that are over a tenth as full as the fullest, which ignores burned-in text."""
    full = np.flatnonzero(lit_counts > lit_counts.max() / 10)
    return int(full[0]), int(full[-1]) + 1


def _channels(image: Image.Image, grey: Image.Image, colour: str) -> Array:
    if colour == "grey":
        return np.asarray(grey)[None]
    planes = np.array(image.convert("RGB")).transpose(2, 0, 1)  # [3, height, width]
    if colour == "red-green":
        planes[2] = 0
    elif colour == "green":
        planes = planes[1:2]
    return np.ascontiguousarray(planes)
