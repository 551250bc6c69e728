"""An image file to the canvas that is cut into tiles, and the facts that checks need about it."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.imaging.pixels import open_picture
from uwfmil.imaging.reasons import Rejected, Why
from uwfmil.imaging.repeats import THUMBNAIL, signature_of
from uwfmil.imaging.resize import resize_grey
from uwfmil.imaging.settings import Images

BLACK = 10  # this grey level or less is frame, not retina


class Canvas(NamedTuple):
    pixels: Array  # [channels, height, width], uint8
    signature: Array
    facts: Json  # width and height of the original; box, the part of it on the canvas; black; digest

    @property
    def is_shareable(self) -> bool:
        """False where a DICOM file says that details of the patient are burned into its pixels."""
        return not self.facts.get("burned_in")


def load_canvas(path: Path, how: Images) -> Canvas:
    # A crop is enlarged afterwards, so it needs every pixel of the original.
    reducible = how.colour == "grey" and how.size != "native" and not how.crop_to_retina
    image, size, burned_in = open_picture(path, how, int(how.size) if reducible else None)
    box = _retina_box(image) if how.crop_to_retina else (0, 0, *size)
    if how.crop_to_retina:
        image = image.crop(box)
    target = _canvas_size(box[2] - box[0], box[3] - box[1], how)
    if how.colour == "grey" and how.fast_decode:
        # Grey before the resize, which then has a third of the work.
        image = Image.fromarray(resize_grey(np.asarray(image if image.mode == "L" else image.convert("L")), *target))
    else:
        image = image.resize(target, Image.Resampling.BILINEAR)
    grey = image if image.mode == "L" else image.convert("L")
    thumbnail = np.asarray(grey.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX, reducing_gap=1))
    if thumbnail.max() <= BLACK or np.ptp(thumbnail) <= 2:
        raise Rejected(Why.BLANK, "black or one flat colour")
    pixels = _channels(image, grey, how.colour)
    facts = {
        "width": size[0],
        "height": size[1],
        "box": list(box),
        "black": float((thumbnail <= BLACK).mean()),
        "digest": hashlib.sha256(pixels.data).hexdigest()[:24],
    }
    marked = {} if burned_in is None else {"burned_in": burned_in}
    return Canvas(pixels, signature_of(thumbnail, BLACK), facts | marked)


def _canvas_size(width: int, height: int, how: Images) -> tuple[int, int]:
    if how.size == "native":
        return width, height
    if not how.keep_aspect:
        return how.size, how.size
    scale = how.size / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def _retina_box(image: Image.Image) -> tuple[int, int, int, int]:
    """The rows and columns that are over a tenth as full as the fullest, which ignores burned-in text."""
    lit = np.asarray(image.convert("L")) > BLACK
    if not lit.any():
        raise Rejected(Why.BLANK, "black or one flat colour")
    columns, rows = (np.flatnonzero(full > full.max() / 10) for full in (lit.sum(axis=0), lit.sum(axis=1)))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def _channels(image: Image.Image, grey: Image.Image, colour: str) -> Array:
    if colour == "grey":
        return np.asarray(grey)[None]
    planes = np.array(image.convert("RGB")).transpose(2, 0, 1)
    if colour == "red-green":
        planes[2] = 0
    return np.ascontiguousarray(planes[1:2] if colour == "green" else planes)
