"""A decoder's raw samples as an 8-bit picture."""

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


def depth_in_use(samples: Array, how: Decoding, declared: int | tuple[int, ...] | None = None) -> int:
    """How many of a file's 16 bits hold the picture."""
    if declared and (most := int(np.max(declared))) < 65535:
        return most.bit_length()
    if how.bit_depth:
        return how.bit_depth
    if 0 < np.atleast_3d(samples)[..., :3].max() < 4096:
        raise Rejected(
            Why.AMBIGUOUS,
            "a 16-bit file whose values all fit in 12 bits",
            "set bit_depth to 12, or to 16 if it really is that dark",
        )
    return 16


def from_samples(samples: Array, bits: int, *, invert: bool = False) -> Image.Image:
    """Unsigned samples of any depth. Two channels are the red and green lasers."""
    if samples.dtype.kind != "u":
        raise Rejected(Why.UNSUPPORTED, f"{samples.dtype} samples", "export 8- or 16-bit unsigned ones")
    if samples.ndim == 3:
        samples = samples[..., :3]
    if bits != 8 or samples.dtype != np.uint8:
        if samples.max() >= 2**bits:
            raise Rejected(Why.AMBIGUOUS, f"values that do not fit in {bits} bits", "check bit_depth")
        samples = np.rint(samples * np.float32(255 / (2**bits - 1))).astype(np.uint8)
    if invert:
        samples = 255 - samples
    if samples.ndim == 3 and samples.shape[2] == 2:
        samples = np.dstack([samples, np.zeros_like(samples[..., 0])])
    return Image.fromarray(np.ascontiguousarray(samples))
