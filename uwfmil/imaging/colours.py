"""An image's colours, with nothing of where they are."""

from pathlib import Path

import numpy as np
from PIL import Image

from uwfmil.core.arrays import Array
from uwfmil.imaging.pixels import open_picture
from uwfmil.imaging.settings import Decoding

BINS = 32
STEP = 0.02  # shares are rounded to this, so that a few small lesions of their own colour do not show
HISTOGRAM = 3 * BINS


def colour_histogram(path: Path, how: Decoding) -> Array:
    """Cumulative, so that a forest can split on any level. It is of pixels, not of averages over them."""
    sample = open_picture(path, how).image.resize((192, 192), Image.Resampling.NEAREST).convert("RGB")
    counts = np.reshape(sample.histogram(), (3, BINS, -1)).sum(axis=2)
    shares = counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True)
    return np.round(shares.clip(STEP, 1 - STEP) / STEP).ravel()  # lesions lie in the tails
