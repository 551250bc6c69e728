"""Turns a decoder's raw samples into an 8-bit picture."""

import numpy as np
from PIL import Image

from uwfmil.core.arrays import Array
from uwfmil.imaging.reasons import Rejected, Why
from uwfmil.imaging.settings import Decoding

MAX_PIXELS = 80_000_000  # five times an Optos export


def too_large() -> Rejected:
    return Rejected(Why.TOO_LARGE, f"over the limit of {MAX_PIXELS // 1_000_000} megapixels")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise too_large()


def depth_in_use(samples: Array, settings: Decoding, declared_max: int | tuple[int, ...] | None = None) -> int:
    """How many of a file's 16 bits hold the picture. `declared_max` is its own word on its largest value."""
    if declared_max and np.max(declared_max) < 65535:
        return int(np.max(declared_max)).bit_length()
    if settings.bit_depth:
        return settings.bit_depth
    if 0 < samples.max() < 4096:
        raise Rejected(
            Why.AMBIGUOUS,
            "a 16-bit file whose values all fit in 12 bits",
            "set bit_depth to 12, or to 16 if it really is that dark",
        )
    return 16


def without_hidden_colour(samples: Array, alpha: Array) -> Array:
    """Zero wherever it is wholly transparent, so that what lies there has no say in the bit depth."""
    is_visible = alpha > 0
    if samples.ndim == 3:
        is_visible = is_visible[..., None]
    return samples * is_visible


def from_samples(samples: Array, bits: int, *, invert: bool = False) -> Image.Image:
    """Unsigned [height, width] or [height, width, channels] of any depth. Two channels are the red and green lasers."""
    if samples.dtype.kind != "u":
        raise Rejected(Why.UNSUPPORTED, f"{samples.dtype} samples", "export 8- or 16-bit unsigned ones")
    if samples.ndim == 3:
        samples = samples[..., :3]
    if bits != 8 or samples.dtype != np.uint8:
        if samples.max() >= 2**bits:
            raise Rejected(Why.AMBIGUOUS, f"values that do not fit in {bits} bits", "check bit_depth")
        scale = np.float32(255 / (2**bits - 1))
        samples = np.rint(samples * scale).astype(np.uint8)
    if invert:
        samples = 255 - samples
    if samples.ndim == 3 and samples.shape[2] == 2:
        blue = np.zeros_like(samples[..., 0])
        samples = np.dstack([samples, blue])
    return Image.fromarray(np.ascontiguousarray(samples))


def alpha_mask(alpha: Array, bits: int) -> Image.Image:
    """An 8-bit mask. Beside 12-bit colours in 16 bits, alpha can be on either scale."""
    if alpha.max() >= 2**bits:
        bits = 8 * alpha.itemsize
    return from_samples(alpha, bits)


def on_black(image: Image.Image, mask: Image.Image) -> Image.Image:
    """What is transparent becomes black frame, whatever colour lies under it."""
    return Image.composite(image, Image.new(image.mode, image.size), mask)
