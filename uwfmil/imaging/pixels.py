"""The one decoder: any supported file to an upright 8-bit picture, grey or RGB. It goes by content, never by suffix."""

import hashlib
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.keys import hash_file
from uwfmil.imaging.reasons import Rejected, Why
from uwfmil.imaging.samples import (
    alpha_mask,
    check_size,
    depth_in_use,
    from_samples,
    on_black,
    too_large,
    without_hidden_colour,
)
from uwfmil.imaging.settings import Decoding

ORIENTATION = 274  # the EXIF tag
NON_DICOM_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp")
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
PNG_BIT_DEPTH = 24  # the offset of that byte in the file

# Our own limit is lower and gives a reason; Pillow's warning would only repeat it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Picture(NamedTuple):
    """A decoded image, upright."""

    image: Image.Image
    size: tuple[int, int]  # of the upright original; a fast decode gives a smaller image
    burned_in: bool | None = None  # whether patient details are in the pixels; None where the format cannot say


class Draft(NamedTuple):
    """All that is needed of a JPEG, which can then be decoded faster."""

    mode: str  # L for its luma alone, or RGB
    min_side: int


def open_picture(path: Path, settings: Decoding, draft: Draft | None = None) -> Picture:
    """With `draft`, a JPEG may come back in that mode, reduced to no less than that size."""
    # Faults of the file system are not faults of the image: they are raised, and the task is run again.
    start = _first_bytes(path)
    try:
        return _decode(path, start, settings, draft)
    except (Rejected, InputError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Rejected(Why.UNREADABLE, "not a JPEG, PNG, TIFF, BMP, WebP or DICOM image") from None
    except Image.DecompressionBombError:
        raise too_large() from None
    except Exception as error:  # decoders raise all kinds of errors on damaged input
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise Rejected(Why.UNREADABLE, "truncated or damaged") from None


def unreadable_source(error: OSError) -> WorkError:
    """Without the file's name, which can be a patient's, and would go into a log."""
    return WorkError(f"An image could not be opened ({error.strerror}); check that this machine can read the data.")


def changed_source() -> WorkError:
    return WorkError("An image changed while it was being read; run the command again once copying has ended.")


def try_decoders(paths: Iterable[str], settings: Decoding) -> None:
    """Opens one DICOM file, so that a missing decoder is named now and not by every task."""
    for path in paths:
        if not path.lower().endswith(NON_DICOM_SUFFIXES):
            with suppress(Rejected):
                open_picture(Path(path), settings)
            return


def is_dicom(path: Path) -> bool:
    return _format(_first_bytes(path)) == "DICOM"


def looks_like_image(path: Path) -> bool:
    """Whether it starts as a file of a format that can be read does."""
    return _format(_first_bytes(path)) is not None


def content_hash(path: Path) -> str:
    """What the cache knows an image by: the SHA-256 of its file, hashed again if its decoding has been corrected.

    So such a file does not find the wrong pixels or features of an older decoder, and all other files keep theirs.
    """
    sha256 = hash_file(path)
    correction = _decoding_correction(path)
    if correction is None:
        return sha256
    return hashlib.sha256(f"{sha256}{correction}".encode()).hexdigest()


def _decoding_correction(path: Path) -> str | None:
    """A name for the latest correction that bears on this file. The names are in keys, and must not change."""
    kind = _format(_first_bytes(path))
    if kind == "DICOM":
        from uwfmil.imaging.dicom import needs_corrections

        if needs_corrections(path):
            return "tags"
    elif kind == "TIFF":
        from uwfmil.imaging.tiff import tiff_extras

        has_several_pages, has_alpha = tiff_extras(path)
        if has_alpha:
            return "alpha"
        if has_several_pages:
            return ""
    elif kind == "PNG":
        with suppress(Exception), Image.open(path) as image:  # a damaged one is rejected when it is decoded
            if image.has_transparency_data:
                return "alpha"
    return None


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(132)


def _format(start: bytes) -> str | None:
    if start[128:] == b"DICM" or _is_bare_dicom(start):
        return "DICOM"
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "TIFF"
    if start.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if start.startswith(b"\x89PNG"):
        return "PNG"
    if start.startswith(b"BM") and start[6:10] == bytes(4):
        return "BMP"
    if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
        return "WEBP"
    return None


def _is_bare_dicom(start: bytes) -> bool:
    """With no preamble, a file starts with an early tag of group 2 or 8, then two letters or a short length."""
    is_early_tag = start[:2] in (b"\x02\0", b"\x08\0") and start[3:4] == b"\0"
    return is_early_tag and (start[4:6].isalpha() or start[5:8] == bytes(3))


def _decode(path: Path, start: bytes, settings: Decoding, draft: Draft | None) -> Picture:
    kind = _format(start)
    if kind == "DICOM":
        from uwfmil.imaging.dicom import read_dicom

        picture, burned_in = read_dicom(path, settings)
        return Picture(picture, picture.size, burned_in)
    if kind == "TIFF":
        from uwfmil.imaging.tiff import read_tiff

        return _upright(*read_tiff(path, settings))

    with Image.open(path, formats=PILLOW_FORMATS) as image:
        size = image.size
        check_size(*size)
        orientation = image.getexif().get(ORIENTATION, 1)
        if kind == "PNG" and start[PNG_BIT_DEPTH] == 16:
            return _upright(_read_16_bit_png(path, settings), orientation)
        if draft and settings.fast_decode:
            _decode_smaller(image, draft)
        image.load()
        return _upright(_grey_or_rgb(image), orientation, size)


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        return on_black(rgba.convert("RGB"), rgba.getchannel("A"))
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("RGB")


def _decode_smaller(image: Image.Image, draft: Draft) -> None:
    """Asks a JPEG for that mode, reduced by a factor that divides both sides: a partial last pixel would shift it."""
    width, height = image.size
    scale = 1
    for factor in (2, 4, 8):
        if min(width, height) >= factor * draft.min_side and width % factor == 0 and height % factor == 0:
            scale = factor
    image.draft(draft.mode, (width // scale, height // scale))


def _upright(image: Image.Image, orientation: int, size: tuple[int, int] | None = None) -> Picture:
    width, height = size or image.size
    image.info.clear()  # Pillow would rewrite the file's other tags too, and some files' are malformed
    image.getexif()[ORIENTATION] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    if 4 < orientation <= 8:  # a quarter turn
        return Picture(image, (height, width))
    return Picture(image, (width, height))


def _read_16_bit_png(path: Path, settings: Decoding) -> Image.Image:
    """Pillow would clip it."""
    import imagecodecs

    samples = imagecodecs.png_decode(path.read_bytes())  # a transparent colour arrives as alpha
    has_alpha = samples.ndim == 3 and samples.shape[2] in (2, 4)
    if not has_alpha:
        return from_samples(samples, depth_in_use(samples, settings))

    alpha = samples[..., -1]
    colours = samples[..., 0] if samples.shape[2] == 2 else samples[..., :3]
    colours = without_hidden_colour(colours, alpha)
    bits = depth_in_use(colours, settings)
    return on_black(from_samples(colours, bits), alpha_mask(alpha, bits))
