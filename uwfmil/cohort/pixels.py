"""The one decoder: any supported file to an upright 8-bit picture, grey or RGB."""

import logging
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.settings import Decoding

MAX_PIXELS = 80_000_000  # five times an Optos export
ORIENTATION = 274
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Rejected(Exception):
    """This image cannot be used. The reason is ours alone, so it holds nothing from the file."""


class SetAside(Rejected):
    """A sound image of another modality."""


class Picture(NamedTuple):
    image: Image.Image
    size: tuple[int, int]  # of the upright original, which a fast decode does not produce


def open_picture(path: Path, how: Decoding, grey_at: int | None = None) -> Picture:
    """With `grey_at`, a JPEG may come back as its luma alone, reduced to no less than that size."""
    # Faults of the file system are not faults of the image: they are raised, and the task is run again.
    with path.open("rb") as file:
        start = file.read(132)
    try:
        return _decode(path, start, how, grey_at)
    except (Rejected, InputError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Rejected("unreadable: not a JPEG, PNG, TIFF or DICOM image") from None
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception as error:  # decoders raise all kinds of errors on damaged input
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise Rejected("unreadable: truncated or damaged") from None


def unreadable_source(error: OSError) -> WorkError:
    """Without the file's name, which can be a patient's, and would go into a log."""
    return WorkError(f"An image could not be opened ({error.strerror}); check that this machine can read the data.")


def _decode(path: Path, start: bytes, how: Decoding, grey_at: int | None) -> Picture:
    if start[128:] == b"DICM":
        from uwfmil.cohort.dicom import read_dicom

        return _upright(read_dicom(path, how), 1)
    if start[:2] in (b"II", b"MM"):
        return _read_tiff(path, how)
    with Image.open(path, formats=("JPEG", "PNG")) as image:
        check_size(*image.size)
        size, orientation = image.size, image.getexif().get(ORIENTATION, 1)
        if image.format == "PNG" and start[24] == 16:
            return _upright(_read_deep_png(path, how), orientation)
        if grey_at and how.fast_decode:
            _draft(image, grey_at)
        image.load()
        flat = image if image.mode in ("L", "RGB") else image.convert("RGB")
        return _upright(flat, orientation, size)


def _draft(image: Image.Image, at_least: int) -> None:
    """Only by a factor that divides both sides: a partial last pixel would shift the picture."""
    width, height = image.size
    scale = next(
        s for s in (8, 4, 2, 1) if s == 1 or (min(width, height) >= s * at_least and width % s == height % s == 0)
    )
    image.draft("L", (width // scale, height // scale))


def _upright(image: Image.Image, orientation: int, size: tuple[int, int] | None = None) -> Picture:
    width, height = size or image.size
    if orientation not in UPRIGHT:
        return Picture(image, (width, height))
    return Picture(image.transpose(UPRIGHT[orientation]), (height, width) if orientation > 4 else (width, height))


def _too_large() -> Rejected:
    return Rejected(f"too large: over the limit of {MAX_PIXELS // 1_000_000} megapixels")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large()


def _read_deep_png(path: Path, how: Decoding) -> Image.Image:
    import imagecodecs

    samples = imagecodecs.png_decode(path.read_bytes())
    if samples.ndim == 3 and samples.shape[2] == 2:
        samples = samples[..., 0]  # in a PNG the second sample is always alpha
    return from_samples(samples, depth_in_use(samples, how))


def _read_tiff(path: Path, how: Decoding) -> Picture:
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength)
        if page.photometric.name not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "YCBCR"):
            raise Rejected(f"unsupported layout: {page.photometric.name} TIFF; export it as RGB or grey")
        samples = _tiff_samples(tiff.series[0].asarray() if _is_channel_stack(tiff) else page.asarray(), page)
        if page.photometric.name == "PALETTE":
            samples, bits = page.colormap.T[samples], 16
        elif page.bitspersample == 16:
            bits = depth_in_use(samples, how, page.tags.valueof("MaxSampleValue"))
        else:
            bits = page.bitspersample
        image = from_samples(samples, bits, invert=page.photometric.name == "MINISWHITE")
        return _upright(image, int(page.tags.valueof(ORIENTATION, 1)))


def _is_channel_stack(tiff: Any) -> bool:
    """Some exports store red and green as two pages. Longer stacks are not one picture."""
    series = tiff.series[0]
    if len(series.shape) == 2 and (tiff.imagej_metadata or {}).get("images", 1) > 1:
        raise Rejected("unreadable: truncated or damaged")  # tifffile would give the pages that are left
    if series.shape == series.keyframe.shape:
        return False
    if series.axes != "CYX" or series.shape[0] > 3:
        raise Rejected("unsupported layout: a TIFF of several images; export one image a file")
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


def depth_in_use(samples: Array, how: Decoding, declared: int | tuple[int, ...] | None = None) -> int:
    """How many of a file's 16 bits hold the picture."""
    if declared and (most := int(np.max(declared))) < 65535:
        return most.bit_length()
    if how.bit_depth:
        return how.bit_depth
    if 0 < np.atleast_3d(samples)[..., :3].max() < 4096:
        raise Rejected(
            "ambiguous layout: a 16-bit file whose values all fit in 12 bits; "
            "set bit_depth to 12, or to 16 if it really is that dark"
        )
    return 16


def from_samples(samples: Array, bits: int, *, invert: bool = False) -> Image.Image:
    """Unsigned samples of any depth. Two channels are the red and green lasers."""
    if samples.dtype.kind != "u":
        raise Rejected(f"unsupported layout: {samples.dtype} samples; export 8- or 16-bit unsigned ones")
    if samples.ndim == 3:
        samples = samples[..., :3]
    if bits != 8 or samples.dtype != np.uint8:
        if samples.max() >= 2**bits:
            raise Rejected(f"ambiguous layout: values that do not fit in {bits} bits; check bit_depth")
        samples = np.rint(samples * np.float32(255 / (2**bits - 1))).astype(np.uint8)
    if invert:
        samples = 255 - samples
    if samples.ndim == 3 and samples.shape[2] == 2:
        samples = np.dstack([samples, np.zeros_like(samples[..., 0])])
    return Image.fromarray(np.ascontiguousarray(samples))


# Our own limit is lower and gives a reason; Pillow's warning would only repeat it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# tifffile's complaints name the file, and a file's name can be a patient's.
logging.getLogger("tifffile").disabled = True
