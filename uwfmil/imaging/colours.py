"""A histogram of an image's colours, which says nothing of where they are."""

from pathlib import Path

import numpy as np
from PIL import Image

from uwfmil.core.arrays import Array
from uwfmil.imaging.pixels import Draft, open_picture
from uwfmil.imaging.settings import Decoding

BINS = 32
STEP = 0.02  # shares are rounded to this, so that a few small lesions of their own colour do not show
HISTOGRAM = 3 * BINS  # its length
MIN_SIDE = 750  # a larger JPEG is decoded at a reduced scale, which can move a share by one step


def colour_histogram(path: Path, settings: Decoding) -> Array:
    """Cumulative, so that a forest can split on any level."""
    image = open_picture(path, settings, Draft("RGB", MIN_SIDE)).image
    sample = image.resize((192, 192), Image.Resampling.NEAREST).convert("RGB")  # pixels, not averages of them
    counts = np.reshape(sample.histogram(), (3, BINS, -1)).sum(axis=2)  # [channels, bins]
    shares = counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True)
    without_tails = shares.clip(STEP, 1 - STEP)  # lesions lie there
    return np.round(without_tails / STEP).ravel()
