"""The one decoder: any supported file to an upright 8-bit picture, grey or RGB."""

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
from uwfmil.imaging.samples import check_size, depth_in_use, from_samples, too_large
from uwfmil.imaging.settings import Decoding

ORIENTATION = 274
PLAIN_SUFFIXES = (".jpg", ".jpeg", ".png")


class Picture(NamedTuple):
    image: Image.Image
    size: tuple[int, int]  # of the upright original, which a fast decode does not produce
    burned_in: bool | None = None  # None where the format cannot say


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
        raise Rejected(Why.UNREADABLE, "not a JPEG, PNG, TIFF or DICOM image") from None
    except Image.DecompressionBombError:
        raise too_large() from None
    except Exception as error:  # decoders raise all kinds of errors on damaged input
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise Rejected(Why.UNREADABLE, "truncated or damaged") from None


def unreadable_source(error: OSError) -> WorkError:
    """Without the file's name, which can be a patient's, and would go into a log."""
    return WorkError(f"An image could not be opened ({error.strerror}); check that this machine can read the data.")


def _decode(path: Path, start: bytes, how: Decoding, grey_at: int | None) -> Picture:
    if start[128:] == b"DICM":
        from uwfmil.imaging.dicom import read_dicom

        picture, burned_in = read_dicom(path, how)
        return Picture(picture, picture.size, burned_in)
    if start[:2] in (b"II", b"MM"):
        from uwfmil.imaging.tiff import read_tiff

        return _upright(*read_tiff(path, how))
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
    image.info.clear()  # Pillow would rewrite the file's other tags too, and some files' are malformed
    image.getexif()[ORIENTATION] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return Picture(image, (height, width) if 4 < orientation <= 8 else (width, height))


def _read_deep_png(path: Path, how: Decoding) -> Image.Image:
    import imagecodecs

    samples = imagecodecs.png_decode(path.read_bytes())
    if samples.ndim == 3 and samples.shape[2] == 2:
        samples = samples[..., 0]  # in a PNG the second sample is always alpha
    return from_samples(samples, depth_in_use(samples, how))


# Our own limit is lower and gives a reason; Pillow's warning would only repeat it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def try_decoders(paths: Iterable[str], how: Decoding) -> None:
    """Opens one DICOM file, so that a missing decoder is named now and not by every task."""
    others = (path for path in paths if not path.lower().endswith((*PLAIN_SUFFIXES, ".tif", ".tiff")))
    with suppress(Rejected, StopIteration):
        open_picture(Path(next(others)), how)


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def content_hash(path: Path) -> str:
    """What the cache knows an image by. A TIFF that was once decoded otherwise must not find those pixels there."""
    with path.open("rb") as file:
        sha256, is_tiff = hash_file(path), file.read(2) in (b"II", b"MM")
    if is_tiff:
        from uwfmil.imaging.tiff import has_more_than_its_picture

        return hashlib.sha256(sha256.encode()).hexdigest() if has_more_than_its_picture(path) else sha256
    return sha256
